PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv/peers/bin
TWO_AT_A_TIME := -n 2 --dist loadfile

.PHONY: demo test test-full test-gpu lint docs bench compare

demo: .venv/ready
	$(BIN)/shoal demo

test: .venv/ready
	$(BIN)/pytest $(TWO_AT_A_TIME)

test-full: .venv/ready
	.ci/install-full $(BIN)/python
	$(BIN)/pytest $(TWO_AT_A_TIME) -m ""

# It uses the Python that is at hand, with its own build of PyTorch, and downloads nothing.
test-gpu:
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m pytest tests/test_gpu.py
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m pytest -m strategies --strategies "*gpu*"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python docs/make_api.py

bench: .venv/ready
	$(BIN)/shoal bench

# TensorFlow and JAX get an environment of their own.
compare: .venv/ready
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(PYTHON) -m venv .venv/peers
	$(PEERS)/pip install --quiet tensorflow jax optax
	$(BIN)/shoal bench --suite steps --suite all_reduce --suite calls \
		--tensorflow $(PEERS)/python --jax $(PEERS)/python --chart docs/speed.svg

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
