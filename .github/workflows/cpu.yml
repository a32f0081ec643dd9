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
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        goal: [lint, test]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM's CUDA libraries and the test models
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install what runs the Arm kernels
        if: matrix.goal == 'test'
        run: sudo apt-get update && sudo apt-get install --yes g++-aarch64-linux-gnu qemu-user
      - run: make ${{ matrix.goal }}
        env:
          LONG_TESTS: "1"
