PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests mostly wait for workers, so more processes than a small machine has cores pay off.
JOBS ?= 4
# The tests start hundreds of processes, and each would compile the same files again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-fast test lint docs reference versions stacks chaos bench headline

demo: $(VENV)/.core
	$(BIN)/python -m celery_sagas.demo

test-fast: JOBS = auto
test-fast: ONLY = --fast

test-fast test: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder $(ONLY) $(ARGS)

stacks: $(VENV)/.dev
	$(BIN)/python -m tests.stacks $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -m chaos $(ARGS)

bench: $(VENV)/.dev .venv-dbos/.installed
	$(BIN)/python -m benchmarks $(ARGS)

headline: $(VENV)/.dev
	$(BIN)/python -m benchmarks --headline $(ARGS)

.venv-dbos/.installed: benchmarks/requirements-dbos.txt
	$(PYTHON) -m venv .venv-dbos
	.venv-dbos/bin/python -m pip install --quiet --requirement $<
	touch $@

lint: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict celery_sagas
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

reference: $(VENV)/.dev
	$(BIN)/python docs/make_reference.py

OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15

versions:
	PIP_CONSTRAINT=tests/oldest.txt $(MAKE) .venv-oldest/.dev VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON)
	$(MAKE) test VENV=.venv-oldest
	$(MAKE) test VENV=.venv-newest PYTHON=$(NEWEST_PYTHON)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	cp tests/support/lazy_gc.pth "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
	touch $@
