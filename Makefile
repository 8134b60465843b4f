PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo soak bench docs

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal

demo: .venv/installed
	$(BIN)/inprocess run --nproc 4 examples/char_lm.py --faults

soak: .venv/installed
	$(BIN)/python -m tests.soak $(ARGS)

bench: .venv/installed
	$(BIN)/python -m tests.benchmarks.restart
	$(BIN)/python -m tests.benchmarks.sections

docs: .venv/installed
	$(BIN)/python -m tests.test_docs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
