name: CUDA

# Never on pull requests: the runner is self-hosted, and would run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - run: make test
        env:
          VOLLEY_BACKEND: cuda
      - run: make gpu-check
