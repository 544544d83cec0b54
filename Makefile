PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
BIN := $(VENV)/bin

.PHONY: demo test test-vllm quick lint

demo: $(VENV)/.demo
	$(BIN)/minference-like demo

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

test-vllm: $(VLLM_VENV)/.vllm
	PYTHONDONTWRITEBYTECODE= $(VLLM_VENV)/bin/pytest -q -n 2 --dist worksteal tests/in_vllm $(ARGS)

quick: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# vLLM pins its own torch and Transformers. Of its 9 GB, only the modules that the tests import get compiled.
$(VLLM_VENV)/.vllm: pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python -m pip install --quiet --no-compile -e ".[vllm]" pytest pytest-xdist
	touch $@

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@
