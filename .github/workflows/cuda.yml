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
    strategy:
      fail-fast: false
      max-parallel: 1  # Two runners may share a GPU, and gpu-check measures speed.
      matrix:
        vllm: ["0.35", "0.36"]
    env:
      VLLM: ${{ matrix.vllm }}
    steps:
      - uses: actions/checkout@v7
      - run: make test
        env:
          VOLLEY_BACKEND: cuda
      - run: make gpu-check
