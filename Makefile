PYTHON ?= python3
VLLM ?= 0.36
VENV ?= .venv
BIN := $(VENV)/bin
# Someone is watching the demo, so its install shows progress.
QUIET := $(if $(filter demo,$(MAKECMDGOALS)),,--quiet)

# Without these, vLLM probes an outside address and reports usage.
export VLLM_HOST_IP := 127.0.0.1
export VLLM_NO_USAGE_STATS := 1
# What was built or downloaded for the same inputs is used again from here.
export VOLLEY_BUILD_CACHE ?= $(CURDIR)/build/cache
# Without bytecode on disk, each process that a test starts compiles torch and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo drafter gpu-check test test-oldest test-all lint setup setup-oldest

demo: drafter
	@$(BIN)/python examples/demo.py --parallel-drafter $(DRAFTER)

# The shipped delta, merged into its base model.
DRAFTER := build/SmolLM2-135M-PARD
drafter: setup
	@test -f $(DRAFTER)/config.json || { echo "Making the parallel drafter in $(DRAFTER)."; \
		HF_HUB_VERBOSITY=error TRANSFORMERS_VERBOSITY=error $(BIN)/python -W ignore \
		-m vllm_volley.adapt.checkpoint drafters/SmolLM2-135M-PARD $(DRAFTER); }

# Longest first, since two run at a time.
SUITES := singlecard spec_decode multicard kernels planning ut
PATHS_spec_decode := tests/e2e/singlecard/spec_decode
PATHS_multicard := tests/e2e/multicard
PATHS_singlecard := tests/e2e --ignore $(PATHS_spec_decode) --ignore $(PATHS_multicard)
PATHS_kernels := tests/kernels
PATHS_planning := tests/planning
PATHS_ut := tests/ut
# These run on the oldest vLLM that Volley supports, which is also Ascend's.
OLDEST := 0.35
PATHS_ascend := tests/ascend --ignore tests/ascend/e2e --ignore tests/ascend/on_vllm_ascend
PATHS_release := tests/ut/test_contract.py tests/ut/test_host_kernels.py tests/e2e/test_install.py \
	tests/e2e/singlecard/test_request_limits.py::test_a_prompt_that_no_step_could_hold_is_refused_instead_of_waiting_for_ever \
	$(PATHS_spec_decode)/test_parallel_drafting.py::test_each_kind_is_mostly_accepted_under_the_defaults_while_k_changes \
	$(PATHS_spec_decode)/test_heads.py::test_a_good_head_keeps_the_text_while_k_changes_and_matches_rejections_acceptance
oldest-ascend test-kernels test-planning test-ut: export VOLLEY_BACKEND := cpu
TWO_AT_A_TIME := --jobs 2 --keep-going --output-sync --assume-old setup-oldest OMP_NUM_THREADS=1

test: setup
ifeq ($(VOLLEY_BACKEND),ascend)
	$(BIN)/pytest tests/ascend/e2e
else ifeq ($(VOLLEY_BACKEND),vllm-ascend)
	$(BIN)/pytest tests/ascend/on_vllm_ascend
else ifeq ($(VOLLEY_BACKEND),cuda)
	$(MAKE) $(SUITES:%=test-%)
else
	$(MAKE) $(TWO_AT_A_TIME) $(SUITES:%=test-%)
endif

test-oldest: setup-oldest
	$(MAKE) $(TWO_AT_A_TIME) oldest-ascend oldest-release

test-all: setup setup-oldest
	$(MAKE) $(TWO_AT_A_TIME) oldest-ascend $(SUITES:%=test-%) oldest-release

test-%: setup
	$(BIN)/pytest $(PATHS_$*)

oldest-%: setup-oldest
	.venv-$(OLDEST)/bin/pytest $(PATHS_$*)

# It installs nothing, since a GPU's machine may have no network.
RESULTS ?= build/gpu-check.txt
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py --results $(RESULTS) \
		$(if $(PARTS),--parts $(PARTS))

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

setup: $(VENV)/.installed

setup-oldest:
	$(MAKE) setup VLLM=$(OLDEST) VENV=.venv-$(OLDEST)

ifneq ($(filter %ascend,$(VOLLEY_BACKEND)),)
# On the machine's own stack, as docs/hardware/ascend-install.md sets it up.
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
		--reinstall-package vllm-volley --editable '.[host,adapt,parquet,plot,dev]' 'vllm==$(VLLM).*'
	@# A reference for tests. Its requirements would downgrade transformers.
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps speculators==0.9.0
	@touch $@
endif
