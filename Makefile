PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard native/*.c native/*.h native/*.py)

# Each environment of the matrix has its packages in tests/matrix/environments.
MATRIX := early-2024 current pytest-8 python-3.14 free-threaded
PLUGIN_TESTS := tests/pytest_plugin --deselect tests/pytest_plugin/test_modes.py::test_it_loads_beside_other_recorders
TESTS.early-2024 := tests/matrix tests/instrumentation/test_clock.py $(PLUGIN_TESTS)
TESTS.current := tests/matrix
TESTS.pytest-8 := $(PLUGIN_TESTS)
# The deselected test is slow and independent of the interpreter; `make test` runs it.
TESTS.python-3.14 := tests/matrix tests/capture tests/record tests/replay tests/session tests/instrumentation \
  --deselect tests/replay/test_runs.py::test_no_truncation_or_flipped_bit_ever_passes
TESTS.free-threaded := tests/native/test_free_threading.py
PYTHON.python-3.14 := 3.14+gil
PYTHON.free-threaded := 3.14t

.PHONY: demo test test-matrix lint bench clean
.SECONDARY:

demo: $(VENV)/.core
	$(BIN)/python examples/shop/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-matrix: $(MATRIX:%=test-matrix-%)

# A file's tests share their servers and processes, so they stay in one worker.
test-matrix-%: .matrix/%/.installed
	.matrix/$*/bin/python -m pytest -n 2 --dist loadfile $(TESTS.$*) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benches $(ARGS)

clean:
	rm -rf $(VENV) .matrix build dist src/*.egg-info src/shadowcap/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# httpbin pins a greenlet that gevent cannot use, and needs none. Its other dependencies are in the extra.
$(VENV)/.test: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	$(BIN)/python -m pip install --quiet --no-deps httpbin
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

.matrix/%/.installed: tests/matrix/environments/%.txt $(BUILD_INPUTS) | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(or $(PYTHON.$*),$(BIN)/python) $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --editable . --requirements $<
	touch $@

$(VENV)/.%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
