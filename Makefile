PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/ready
SGLANG := build/sglang
FORK := build/compat/sglang-kt
SGLANG_TESTS := tests/engines/sglang/served
TWO_PROCESSES := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# Importing vLLM takes more than twice as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick test-sglang test-compat test-sglang-kt coverage bench lint

demo: $(READY)
	$(BIN)/python tools/demo.py

test: lint
	@command -v chromium chromium-browser google-chrome >/dev/null || .ci/install-chromium
	$(BIN)/pytest $(TWO_PROCESSES)

quick: lint
	$(BIN)/pytest $(TWO_PROCESSES) -m "not engine and not slow"

test-sglang: $(SGLANG)/ready
	$(SGLANG)/bin/mypy --config-file tools/mypy-sglang.toml
	$(SGLANG)/bin/pytest $(TWO_PROCESSES) $(SGLANG_TESTS)

test-compat: test-sglang-kt
	$(BIN)/python tools/seams.py
	$(BIN)/python tools/compat.py

# nanprobe is built and installed here as a user would, since the fork needs its start-up file.
# The interpreter of its Triton fails with a later NumPy.
test-sglang-kt: $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FORK)
	$(BIN)/uv pip install --quiet --python $(FORK)/bin/python sglang-kt==0.7.2 'numpy<2.4'
	$(BIN)/uv pip install --quiet --python $(FORK)/bin/python --reinstall-package nanprobe . \
		cloudpickle hypothesis pytest-timeout pytest-xdist
	$(FORK)/bin/pytest $(SGLANG_TESTS)/test_ktransformers.py $(SGLANG_TESTS)/test_kernels.py
	rm -rf $(FORK)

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

# kt-kernel brings its own copies of SGLang's kernels, so only its own package is linked.
$(SGLANG)/ready: pyproject.toml tools/requirements-sglang.txt | $(READY)
	@echo "Installing SGLang into $(SGLANG), about 10 GB."
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(SGLANG)
	$(BIN)/uv pip install --quiet --python $(SGLANG)/bin/python --no-deps \
		-r tools/requirements-sglang.txt -e .
	$(BIN)/uv pip install --quiet --python $(SGLANG)/bin/python --no-deps --target $(SGLANG)/kt \
		kt-kernel==0.7.2
	ln -s $(CURDIR)/$(SGLANG)/kt/kt_kernel* $(SGLANG)/lib/python*/site-packages
	touch $@

$(READY): pyproject.toml tools/pyproject.toml tools/requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	@echo "Installing vLLM and the development tools into $(VENV), about 9 GB."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint tools/requirements.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r tools/requirements.txt -e . -e tools
	touch $@
