# All but the emulated and GPU tests need only Python, so that they also run on Windows.
VENV ?= .venv
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := $(VENV)/Scripts
else
PYTHON ?= python3
BIN := $(VENV)/bin
endif
PY := "$(BIN)/python"
INSTALL = $(PY) -m pip install -q --no-compile
DONE = $(PY) -c "open('$@', 'w').close()"
CUDA ?= 13
WORKERS ?= 8
GPU_TESTS = $(PY) -m pytest -q --device cuda -m gpu

.PHONY: demo test lint pytest test-arm test-nehalem docs bench
.PHONY: test-gpu sanitize-gpu bench-gpu

demo: $(VENV)/base
	$(PY) examples/demo.py

test: lint pytest

lint: $(VENV)/test
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	"$(BIN)/lint-imports" --no-cache

pytest: $(VENV)/test
	$(PY) -m pytest -q -n 2 --dist worksteal $(ARGS)

test-arm test-nehalem: test-%: $(VENV)/test
	PYTHON=$(BIN)/python .ci/emulate $* tests/backends/test_parity.py $(ARGS)

docs: $(VENV)/docs
	$(PY) .ci/site/pages.py build/pages
	$(PY) -m sphinx -q --fail-on-warning --fresh-env --conf-dir .ci/site build/pages build/site

bench: $(VENV)/test
	$(PY) -m benchmarks $(ARGS)

test-gpu: $(VENV)/gpu
	JAX_PLATFORMS=cpu $(GPU_TESTS) -n $(WORKERS) --dist worksteal $(ARGS)

sanitize-gpu: sanitize-memcheck sanitize-racecheck sanitize-synccheck sanitize-initcheck

sanitize-%: $(VENV)/gpu
	JAX_PLATFORMS=cpu compute-sanitizer --tool $* --error-exitcode 1 \
		$(GPU_TESTS) --no-memory-pool tests/backends/test_cuda_kernels.py

bench-gpu: $(VENV)/gpu
	$(PY) -m benchmarks.gpu $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) -e .
	$(DONE)

$(VENV)/test $(VENV)/docs: $(VENV)/%: $(VENV)/base
	$(INSTALL) -e ".[$*]"
	$(DONE)

$(VENV)/gpu: $(VENV)/test
	$(INSTALL) -e ".[cuda$(CUDA)]" "jax[cuda$(CUDA)]"
	$(DONE)
