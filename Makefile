PYTHON ?= python3
# Many tests sleep while a server works, so it takes six workers to keep two cores busy.
JOBS ?= 6
SLOW_JOBS ?= $(JOBS)
BIN := .venv/bin
# Without cached bytecode, each worker would compile every test again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-postgres lint bench

run: .venv/run-installed
	@exec $(BIN)/whywait up $(ARGS)

test: .venv/dev-installed
	$(BIN)/pytest -n $(JOBS) -m "not slow" $(ARGS)

test-slow: .venv/dev-installed
	$(BIN)/pytest -n $(SLOW_JOBS) -m slow $(ARGS)

test-postgres: .venv/dev-installed
	$(BIN)/python -m tests.support.postgres $(BIN)/pytest -n $(JOBS) -m both_databases $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m django makemigrations --check --dry-run --settings tests.settings

bench: .venv/dev-installed
	$(BIN)/python -m tests.benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
