PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Someone is watching the demo, so its install shows progress.
QUIET := $(if $(filter demo,$(MAKECMDGOALS)),,--quiet)

# Without these, vLLM probes an outside address and reports usage.
export VLLM_HOST_IP := 127.0.0.1
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo drafter gpu-check test lint setup

demo: drafter
	@$(BIN)/python examples/demo.py --parallel-drafter $(DRAFTER)

# The shipped delta, merged into its base model.
DRAFTER := build/SmolLM2-135M-PARD
drafter: setup
	@test -f $(DRAFTER)/config.json || { echo "Making the parallel drafter in $(DRAFTER)."; \
		HF_HUB_VERBOSITY=error TRANSFORMERS_VERBOSITY=error $(BIN)/python -W ignore \
		-m vllm_volley.adapt.checkpoint drafters/SmolLM2-135M-PARD $(DRAFTER); }

# Longest first, since two run at a time.
SUITES := singlecard ascend spec_decode multicard kernels ut planning
PATHS_spec_decode := tests/e2e/singlecard/spec_decode
PATHS_ascend := tests/ascend --ignore tests/ascend/e2e
PATHS_multicard := tests/e2e/multicard
PATHS_singlecard := tests/e2e --ignore $(PATHS_spec_decode) --ignore $(PATHS_multicard)
PATHS_kernels := tests/kernels
PATHS_planning := tests/planning
PATHS_ut := tests/ut
test-ascend test-kernels test-planning test-ut: export VOLLEY_BACKEND := cpu

test: setup
ifeq ($(VOLLEY_BACKEND),ascend)
	$(BIN)/pytest tests/ascend/e2e
else ifeq ($(VOLLEY_BACKEND),cuda)
	$(MAKE) $(SUITES:%=test-%)
else
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 --keep-going --output-sync $(SUITES:%=test-%)
endif

test-%: setup
	$(BIN)/pytest $(PATHS_$*)

# It installs nothing, since a GPU's machine may have no network.
RESULTS ?= build/gpu-check.txt
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py --results $(RESULTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: $(VENV)/.installed

ifeq ($(VOLLEY_BACKEND),ascend)
# On the machine's own stack, as docs/ascend-install.md sets it up.
$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*/*.*)
	$(PYTHON) -m venv --system-site-packages $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[ascend,dev]'
	@touch $@
else
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Compiled bytecode cuts an engine's start-up from minutes to seconds.
$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*/*.*) | $(BIN)/uv
	@echo "Installing vLLM and building the kernels in $(VENV). The first time takes a few minutes."
	$(BIN)/uv pip install $(QUIET) --python $(BIN)/python --compile-bytecode \
		--reinstall-package vllm-volley --editable '.[host,adapt,parquet,plot,dev]'
	@# A reference for tests. Its requirements would downgrade transformers.
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps speculators==0.9.0
	@touch $@
endif
