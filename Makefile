# Every target sets up what it needs in .venv. Choose the interpreter with: make test PYTHON=python3.13
PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin

.PHONY: demo test lint soak bench

demo: .venv/.bide
	@$(BIN)/bide demo

test: lint
	$(BIN)/python -m tests.programs
	@# Tests start many processes, which may be forbidden to cache bytecode themselves.
	$(BIN)/python -m compileall -q bide tests benchmarks
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bide needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.bide: pyproject.toml | $(BIN)/pip
	@echo "Installing bide and its dependencies into .venv"
	@# 25.1 is the first pip that reads dependency groups.
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable '.[all]'
	@touch $@

.venv/.dev: .venv/.bide
	$(BIN)/python -m pip install --quiet --editable '.[all]' --group dev
	@touch $@
