PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Builds share this folder, so the core is compiled once.
BUILD := --no-build-isolation -Cbuild-dir=build/core
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow installed lint sanitize

demo: $(VENV)/built
	$(BIN)/ulprit demo

test: $(VENV)/built $(VENV)/tools
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/built $(VENV)/tools
	$(PYTEST) -m slow

installed: $(VENV)/built
	PATH="$(abspath $(BIN)):$$PATH" bash .ci/installed $(BIN)/python $(BUILD)

lint: $(VENV)/built $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: $(VENV)/built $(VENV)/tools
	bash .ci/sanitize $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/built: pyproject.toml CMakeLists.txt constraints-dev.txt $(wildcard native/*/*) | $(BIN)/python
	$(BIN)/python -m pip install -q scikit-build-core cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install -q -c constraints-dev.txt $(BUILD) -e '.[torch]'
	touch $@

$(VENV)/tools: requirements-dev.txt constraints-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints-dev.txt -r requirements-dev.txt
	touch $@
