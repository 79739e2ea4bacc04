PYTHON ?= python3
VENV ?= .venv
BOUNDS_VENV ?= .venv-bounds
BIN := $(VENV)/bin

.PHONY: demo test test-models test-bounds bench lint format
.PRECIOUS: $(VENV)/%.installed

demo: $(VENV)/demo.installed
	$(BIN)/python examples/denoise.py $(if $(PICTURE),"$(PICTURE)")

test: lint
	$(BIN)/pytest -q -n 2 tests/device
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-models: $(VENV)/test.installed
	$(BIN)/pytest -q -m models

# The oldest frameworks cannot share an environment with the newest, so they get their own.
test-bounds:
	$(MAKE) VENV=$(BOUNDS_VENV) $(BOUNDS_VENV)/bounds.installed
	$(BOUNDS_VENV)/bin/pytest -q tests/bounds

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ONLY)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/test.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: $(wildcard requirements/*.txt fe_slicing/kernels/c/*) pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install -q -r requirements/$*.txt -e .
	$(if $(filter test bench,$*),$(BIN)/python -m pip install -q --no-deps -r requirements/peers.txt)
	touch $@
