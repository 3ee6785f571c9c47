PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo demo-lab test lint benchmark study

# A demo that was interrupted goes on, and a finished one shows its results again.
demo: $(VENV)/with-base
	$(BIN)/python examples/demo.py

demo-lab: $(VENV)/with-base
	$(BIN)/outrider study studies/quick.toml --out runs/quick

test: $(VENV)/with-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

benchmark: $(VENV)/with-benchmark
	$(BIN)/python benchmarks/compare.py $(ARGS)

study: $(VENV)/with-base
	$(BIN)/outrider study studies/collapse.toml --out runs/collapse

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e '.$(if $(filter base,$*),,[$*])'
	touch $@
