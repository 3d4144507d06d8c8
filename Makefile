PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-full test-gpu lint bench

demo: .venv/ready
	$(BIN)/shoal demo

test: .venv/ready
	$(BIN)/pytest

test-full: .venv/ready
	.ci/install-full $(BIN)/python
	$(BIN)/pytest -m ""

# It uses the Python that is at hand, with its own build of PyTorch, and downloads nothing.
test-gpu:
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m pytest tests/test_gpu.py
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m pytest -m strategies --strategies "*gpu*"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/shoal bench

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
