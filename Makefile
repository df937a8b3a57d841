PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests mostly wait for workers, so one process more than a small machine has cores pays off.
JOBS ?= 3

.PHONY: demo test lint chaos bench

demo: $(VENV)/.core
	$(BIN)/python -m celery_sagas.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -m chaos $(ARGS)

bench: $(VENV)/.dev .venv-dbos/.installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv-dbos/.installed: benchmarks/requirements-dbos.txt
	$(PYTHON) -m venv .venv-dbos
	.venv-dbos/bin/python -m pip install --quiet --requirement $<
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict celery_sagas
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
