PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without these, vLLM probes an outside address and reports usage.
export VLLM_HOST_IP := 127.0.0.1
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo test lint setup

demo: setup
	@$(BIN)/python examples/demo.py

test: setup
	VOLLEY_BACKEND=cpu $(BIN)/pytest tests/ut
	VOLLEY_BACKEND=cpu $(BIN)/pytest tests/kernels
	$(BIN)/pytest tests/e2e

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(VENV)/.installed

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Compiled bytecode cuts an engine's start-up from minutes to seconds.
$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*/*.*) | $(BIN)/uv
	@echo "Installing vLLM and building the kernels in $(VENV). The first time takes a few minutes."
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--reinstall-package vllm-volley --editable '.[host,dev]'
	@touch $@
