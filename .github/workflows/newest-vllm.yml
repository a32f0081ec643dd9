name: Newest vLLM

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      VOLLEY_ALLOW_UNTESTED_VLLM: "1"
      VLLM_HOST_IP: 127.0.0.1
      VLLM_NO_USAGE_STATS: "1"
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for vLLM's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the newest vLLM, release candidates included
        id: install
        env:
          PIP_NO_CACHE_DIR: "1"
          UPSTREAM: ${{ github.server_url }}/vllm-project/vllm
        run: |
          tag=$(git -c versionsort.suffix=rc ls-remote --refs --tags --sort=v:refname "$UPSTREAM" |
            grep -oP 'refs/tags/\Kv\d+(\.\d+)+(rc\d+)?$' | tail -n 1)
          if [[ $tag == *rc* ]]; then
            # Candidates are tagged, but not on PyPI. The `empty` build compiles no kernels.
            git clone --depth 1 --branch "$tag" "$UPSTREAM" "$RUNNER_TEMP/vllm"
            pip install --requirement "$RUNNER_TEMP/vllm/requirements/cuda.txt"
            VLLM_TARGET_DEVICE=empty pip install "$RUNNER_TEMP/vllm"
          else
            pip install "vllm==${tag#v}"
          fi
          pip install --editable '.[dev]'
      - name: Check all that Volley relies on in vLLM (docs/contributing/vllm.md)
        run: python -m tools.contract
      - name: Compare Volley's versions of vLLM's kernels with the originals
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: pytest tests/ut/test_host_kernels.py
      - name: Speculate with a tiny engine
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: pytest tests/e2e/singlecard/spec_decode/test_proposer.py::test_other_settings_give_the_same_text
