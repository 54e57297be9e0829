# Every target sets up what it needs in .venv. Choose the interpreter with: make test PYTHON=python3.13
PYTHON ?= python3
JOBS ?= 3
BIN := .venv/bin

.PHONY: demo test test-lowest test-latest lint limits soak bench

demo: .venv/.bide
	@$(BIN)/bide demo

# Tests start many processes, which may be forbidden to cache bytecode themselves.
define suite
	$(1)/python -m tests.programs
	$(1)/python -m compileall -q bide tests benchmarks
	$(1)/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)
endef

test: lint
	$(call suite,$(BIN))

# Each of these two makes its environment anew, with PYTHON, inside .venv.
test-lowest: RESOLUTION := lowest-direct
test-latest: RESOLUTION := highest
test-lowest test-latest: .venv/.dev
	$(BIN)/uv venv --quiet --clear --python "$$(command -v $(PYTHON))" .venv/$@
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python .venv/$@ --resolution $(RESOLUTION) \
		--editable '.[all]' --group dev
	$(call suite,.venv/$@/bin)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

limits: .venv/.dev
	$(BIN)/python -m tests.test_limits $(ARGS)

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
