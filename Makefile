# Every target sets up what it needs in .venv, and rebuilds the extension when csrc/ has changed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

.PHONY: run test lint docs bench tables gpu-check gpu-rehearsal kernel-counts test-sm90 test-avx512-emulated test-arm test-sanitized test-floors test-tools

run: $(VENV)/.built
	$(BIN)/ucl-fast run $(ARGS)

# Two processes of one thread each: most tests are too small for a second thread.
test: $(VENV)/.built
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --benchmark-disable $(ARGS)

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site, in build/site. A broken link or a malformed docstring fails it.
docs: $(VENV)/.built
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(VENV)/.peers
	$(BIN)/pytest benchmarks/ --benchmark-only $(ARGS)

# Rewrites the tables under docs/benchmarks/ from the figures in benchmarks/figures/.
tables: $(VENV)/.built
	$(BIN)/python benchmarks/make_tables.py

# The GPU tests, a tile sweep and the GPU benchmarks; the figures go to gpu-check.md.
gpu-check: $(VENV)/.peers
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

# The same stages with no GPU, on the PTX executor and on few rows.
gpu-rehearsal: $(VENV)/.built
	$(BIN)/python benchmarks/gpu_check.py --rehearse $(ARGS)

# Each Triton kernel's bytes, instructions and programs, beside two cards' rooflines.
kernel-counts: $(VENV)/.built
	PYTHONPATH=tests $(BIN)/python benchmarks/kernel_counts.py $(ARGS)

# The Triton tests as compiled for an H100, with warps and programs in reverse order.
test-sm90: $(VENV)/.built
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --benchmark-disable -k triton \
	--ptx-card 90 --ptx-order reverse $(ARGS)

# The 16-lane kernels on a processor with only AVX2. The usual build comes back at the next target.
test-avx512-emulated: $(VENV)/.built
	rm $(VENV)/.built
	$(BIN)/pip install --quiet --no-deps -e . -Ccmake.define.UCL_EMULATE_AVX512=ON
	$(BIN)/pytest -k avx512

# The kernels' tests on an emulated Arm processor, with the threads that macOS uses. It needs Debian
# 12's g++-aarch64-linux-gnu, qemu-user, mmdebstrap and cmake.
# Emulation is about 300 times slower, so all tests take about an hour. ARGS="-k WORDS" picks some.
ARM := $(abspath build/arm)
ARM_PACKAGES := scikit-learn pillow safetensors lazy-loader nanobind pytest pytest-benchmark
test-arm: $(ARM)/.ready
	cmake -S . -B $(ARM)/cmake -DCMAKE_BUILD_TYPE=Release -DUCL_OWN_THREADS=ON \
	-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ "-DCMAKE_CXX_FLAGS=-idirafter $(ARM)/root/usr/include" \
	-DPython_EXECUTABLE=$(ARM)/python -DPython_INCLUDE_DIR=$(ARM)/root/usr/include/python3.11 \
	-Dnanobind_DIR=$(ARM)/site/nanobind/cmake
	cmake --build $(ARM)/cmake --parallel 2
	cmake --install $(ARM)/cmake --prefix $(ARM)/site
	QEMU_CPU=neoverse-n1 OMP_NUM_THREADS=1 PYTHONPATH=$(ARM)/site $(ARM)/python -m pytest \
	--benchmark-disable tests/ops -k "neon or sparse" $(ARGS)

# torch 2.10 is the last whose Arm wheel on PyPI needs no CUDA libraries. It is only the reference here.
$(ARM)/.ready: | $(BIN)/pip
	rm -rf $(ARM)
	mkdir -p $(ARM)
	mmdebstrap --variant=extract --architectures=arm64 --include=python3,libpython3-dev,libstdc++6 \
	bookworm $(ARM)/root
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(ARM)/site --python-version 3.11 \
	--python-platform aarch64-manylinux_2_28 torch==2.10.0 $(ARM_PACKAGES)
	printf '#!/bin/sh\nexec qemu-aarch64 -L %s %s/usr/bin/python3.11 "$$@"\n' $(ARM)/root $(ARM)/root > $(ARM)/python
	chmod +x $(ARM)/python
	touch $@

# The extension's tests under AddressSanitizer and UBSan; needs GCC. The first finding ends the run.
# libstdc++ is loaded early so that the sanitizer can see exceptions, and Python itself leaks.
test-sanitized: $(VENV)/.built
	rm $(VENV)/.built
	$(BIN)/pip install --quiet --no-deps -e . -Ccmake.define.UCL_SANITIZE=ON -Ccmake.build-type=None
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest --capture=sys \
	-k "portable or avx or test_the_extension or python_threads" $(ARGS)

# The tests on the oldest versions that pyproject.toml allows, in an environment of their own.
test-floors: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/floors
	$(BIN)/uv pip install --quiet --python build/floors --resolution lowest-direct '.[test]'
	OMP_NUM_THREADS=1 build/floors/bin/python -m pytest -n 2 --dist loadfile --benchmark-disable \
	-k "not triton" $(ARGS)

# Tests a round trip through the real Label Studio and FiftyOne, each in an environment of its own.
# It needs Chromium on PATH, and mongod too where FiftyOne's wheel brings none.
LABEL_STUDIO ?= build/label-studio
FIFTYONE ?= build/fiftyone
test-tools: $(VENV)/.built $(LABEL_STUDIO)/bin/label-studio $(FIFTYONE)/bin/fiftyone
	UCL_FAST_LABEL_STUDIO=$(abspath $(LABEL_STUDIO)) UCL_FAST_FIFTYONE=$(abspath $(FIFTYONE)) \
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m tools tests/workspace/exchange/test_real_tools.py $(ARGS)

$(LABEL_STUDIO)/bin/label-studio:
	$(PYTHON) -m venv $(LABEL_STUDIO)
	$(LABEL_STUDIO)/bin/pip install --quiet 'label-studio==1.23.*'

$(FIFTYONE)/bin/fiftyone:
	$(PYTHON) -m venv $(FIFTYONE)
	$(FIFTYONE)/bin/pip install --quiet 'fiftyone==1.22.*'

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(SOURCES) | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, with torch, takes a few minutes."
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.built
	$(BIN)/pip install --quiet -e '.[bench]'
	touch $@
