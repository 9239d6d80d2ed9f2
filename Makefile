PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: setup run test test-slow check export lab

setup: .venv/installed

.venv/installed: settings.ini setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: setup  ## Train the default model on the demo data, and evaluate it
	$(BIN)/papermill nbs/train.ipynb
	$(BIN)/papermill nbs/evaluate.ipynb

lab: setup  ## Open the tour in JupyterLab
	$(BIN)/jupyter lab nbs/index.ipynb

export: setup  ## Format the notebooks, and write the package from them
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev-export

check: setup  ## Lint and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: check  ## Lint, types, the notebooks' examples, then pytest (which checks the export too)
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m "not slow"

test-slow: setup  ## The tests that kill processes or launch torchrun
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow
