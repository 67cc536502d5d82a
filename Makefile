# Every target sets up what it needs in .venv, and rebuilds the extension when csrc/ has changed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

.PHONY: run test lint bench gpu-check test-avx512-emulated

run: $(VENV)/.built
	$(BIN)/ucl-fast run $(ARGS)

test: $(VENV)/.built
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.peers
	$(BIN)/pytest benchmarks/ --benchmark-only $(ARGS)

# The GPU tests, a tile sweep and the GPU benchmarks; the figures go to gpu-check.md.
gpu-check: $(VENV)/.peers
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# The 16-lane kernels on a processor with only AVX2. The usual build comes back at the next target.
test-avx512-emulated: $(VENV)/.built
	rm $(VENV)/.built
	$(BIN)/pip install --quiet --no-deps -e . -Ccmake.define.UCL_EMULATE_AVX512=ON
	$(BIN)/pytest -k avx512

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(SOURCES) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, with torch, takes a few minutes."
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.built
	$(BIN)/pip install --quiet -e '.[bench]'
	touch $@
