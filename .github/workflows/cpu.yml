name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        vllm: ["0.35", "0.36"]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for vLLM's CUDA libraries and the test models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install what runs the Arm kernels, since .ci/run would need root for that
        run: sudo apt-get update && sudo apt-get install --yes g++-aarch64-linux-gnu qemu-user
      - run: .ci/run
        env:
          VLLM: ${{ matrix.vllm }}
          LONG_TESTS: "1"
