name: Ascend

# Never on pull requests: the runner is self-hosted, and would run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  npu:
    # The runner's own environment has the stack of docs/hardware/ascend-install.md, with set_env.sh sourced.
    # That includes vLLM 0.35: `make` installs no vLLM here, and the backend refuses any other.
    runs-on: [self-hosted, linux, ascend]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - run: make test
        env:
          VOLLEY_BACKEND: ascend
