PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready
TWO_PROCESSES := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# Importing vLLM takes more than twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick test-compat coverage bench lint

demo: $(READY)
	$(BIN)/python tools/demo.py

test: lint
	@command -v chromium chromium-browser google-chrome >/dev/null || .ci/install-chromium
	$(BIN)/pytest $(TWO_PROCESSES)

quick: lint
	$(BIN)/pytest $(TWO_PROCESSES) -m "not engine and not slow"

test-compat: $(READY)
	$(BIN)/python tools/seams.py
	$(BIN)/python tools/compat.py

coverage: $(READY)
	$(BIN)/coverage erase
	RIG_COVERAGE=$(CURDIR)/pyproject.toml $(BIN)/pytest $(TWO_PROCESSES) -m engine
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

bench: $(READY)
	PYTHONPATH=tools $(BIN)/python -m bench $(GROUPS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(READY): pyproject.toml tools/pyproject.toml tools/requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	@echo "Installing vLLM and the development tools into $(VENV), about 9 GB."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint tools/requirements.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r tools/requirements.txt -e . -e tools
	touch $@
