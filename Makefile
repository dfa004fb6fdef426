# Each target installs what it needs into .venv, and builds in build/.
#
#   make run      a short benchmark, on the GPU if there is one
#   make test     all tests; test-cpp, test-install and test-python are its parts
#   make lint     formatting, actionlint, ruff, mypy and clang-tidy
#   make format   rewrites the sources as lint wants them
#   make wheel    a manylinux_2_28 wheel for PYTHON in dist/, built by compilers that micromamba installs
#   make sdist    the source distribution, in dist/
#   make clean    removes .venv and build/
#
# Six checks are not part of `make test`:
#
#   make test-hip          kernels compiled for AMD cards by hipRTC, which micromamba installs unless ROCM_PATH is set
#   make test-tensorflow   the TensorFlow operator and the Keras layer
#   make test-sanitizers   the host code's C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
#   make test-fuzz         libFuzzer on problem lines, the planners and tuning files, for FUZZ_SECONDS each
#   make test-aarch64      the CPU kernels' tests, cross-compiled for AArch64 and run by qemu-user
#   make test-packages     the wheel, the sdist and a git URL, each installed into an empty environment and run

SHELL := bash
.SHELLFLAGS := -o pipefail -c

export PYTHON ?= python3
VENV := .venv
BUILD := build
JOBS ?= $(shell nproc)

# The build looks for CMake and Ninja on the path.
export PATH := $(abspath $(VENV))/bin:$(PATH)
BIN := $(VENV)/bin
TIDY := $(BIN)/clang-tidy --quiet
PIP_INSTALL := $(BIN)/python -m pip install --quiet

# Installs packages of conda-forge into a folder.
define conda_install
@command -v micromamba >/dev/null || { echo "This needs micromamba, to install $(2)." >&2; exit 1; }
micromamba create --yes --quiet --prefix $(abspath $(1)) --override-channels --channel conda-forge $(2)
endef

CPP_FILES = $(shell find $(wildcard include src adapters tests bench examples) -regex '.*\.\(h\|c\|cpp\|cu\|cuh\)')

.PHONY: run test test-cpp test-python lint lint-format lint-python lint-cpp lint-kernels format clean package test-build
.PHONY: test-install test-hip test-sanitizers test-fuzz test-aarch64 test-packages wheel sdist lint-workflows
# The steps share one environment and one build folder. Each uses all cores by itself.
.NOTPARALLEL:

run: package
	$(BIN)/chanwise bench --quick

test: test-cpp test-install test-python

# Runs a command of GoogleTest. The emulator compiles kernels as it goes, hence the shards. The two paths lead to the
# wheels' NVRTC 13 and, for Volta, 12. Skipped tests are counted at the end, and without a GPU are too many to list.
define run_shards
nvidia="$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/nvidia"; \
export GTEST_TOTAL_SHARDS=$(JOBS) CUDA_HOME="$$nvidia/cu13" \
  LD_LIBRARY_PATH="$$nvidia/cuda_nvrtc/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}"; \
seq 0 $$(($(JOBS) - 1)) | xargs -P $(JOBS) -I{} env GTEST_SHARD_INDEX={} $(1) --gtest_brief=1 | \
  grep -v -e ': Skipped$$' -e '^needs a GPU$$' -e '^$$'
endef

# Builds the C++ tests in a folder of their own, with these options for CMake.
define build_tests
$(BIN)/cmake -S . -B $(1) -G Ninja --log-level=WARNING -DCHANWISE_TESTS=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1 $(2)
$(BIN)/cmake --build $(1) --parallel $(JOBS) --target chanwise_tests
endef

OLDEST_NVRTC := $(abspath $(BUILD))/oldest-nvrtc/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
test-cpp: test-build $(OLDEST_NVRTC)
	$(call run_shards,CHANWISE_TEST_OLDEST_NVRTC=$(OLDEST_NVRTC) $(BUILD)/tests/chanwise_tests)

# That release has no wheel for AArch64, where its test is skipped.
$(OLDEST_NVRTC): | $(VENV)/created
	$(PIP_INSTALL) --target $(BUILD)/oldest-nvrtc "nvidia-cuda-nvrtc-cu12==12.0.76; platform_machine == 'x86_64'"

test-install: $(VENV)/has-test package
	scripts/system-packages.sh --tests
	scripts/test-install.sh $(BUILD)

ROCM := $(or $(ROCM_PATH),$(abspath $(BUILD))/rocm)
test-hip: $(ROCM)/lib/libhiprtc.so $(VENV)/has-test test-build
	$(call run_shards,ROCM_PATH=$(ROCM) $(BUILD)/tests/chanwise_tests --gtest_filter='*Hiprtc*')
	ROCM_PATH=$(ROCM) $(BIN)/pytest tests/python/runtime/test_hip.py

$(abspath $(BUILD))/rocm/lib/libhiprtc.so:
	$(call conda_install,$(ROCM),hip-runtime-amd=6.3.3)

TOOLCHAIN ?= $(BUILD)/manylinux
CONDA_PLATFORM := $(subst x86_64,64,linux-$(shell uname -m))
wheel: $(VENV)/has-build $(VENV)/has-dist $(TOOLCHAIN)/created
	rm -f dist/*.whl
	scripts/build-wheel.sh $(TOOLCHAIN) $(BUILD)/wheel

$(TOOLCHAIN)/created:
	$(call conda_install,$(TOOLCHAIN)/gcc,gxx_$(CONDA_PLATFORM)=13 sysroot_$(CONDA_PLATFORM)=2.28)
	$(call conda_install,$(TOOLCHAIN)/oldest,--no-deps libstdcxx-ng=8)
	@touch $@

sdist: $(VENV)/has-build $(VENV)/has-dist
	rm -f dist/*.tar.gz
	$(BIN)/python -m build --sdist --no-isolation

test-packages: wheel sdist
	scripts/test-packages.sh dist/*.whl dist/*.tar.gz "git+file://$(CURDIR)"

# Inline checks, and watching scopes, would make the unrolled kernels very slow to compile.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope \
  --param=asan-instrumentation-with-call-threshold=0
# AddressSanitizer cannot follow the emulator's fibers, and NVRTC leaks when it is unloaded.
UNSANITIZED := Emulat*:KernelBudget*:Compiler.*
test-sanitizers: $(VENV)/has-build
	scripts/system-packages.sh --tests
	$(call build_tests,$(BUILD)/sanitizers,-DCMAKE_CXX_FLAGS='$(SANITIZE)')
	$(call run_shards,$(BUILD)/sanitizers/tests/chanwise_tests --gtest_filter='-$(UNSANITIZED)')

# Each corpus starts from valid texts, and stays in the build folder for the next run.
FUZZ := $(BUILD)/fuzz
FUZZ_SECONDS ?= 300
export FUZZ_CXX ?= clang++-19
test-fuzz: package
	scripts/system-packages.sh --fuzz
	$(BIN)/cmake -S . -B $(FUZZ) -G Ninja --log-level=ERROR -DCHANWISE_FUZZ=ON -DCMAKE_CXX_COMPILER=$(FUZZ_CXX) \
	  -DCMAKE_CXX_FLAGS_RELEASE='-O1 -gline-tables-only -w'
	$(BIN)/cmake --build $(FUZZ) --parallel $(JOBS)
	$(BIN)/python tests/fuzz/seed.py $(FUZZ)
	cd $(FUZZ) && for name in problems tuning; do \
	  ./fuzz_$$name -max_total_time=$(FUZZ_SECONDS) -timeout=10 -max_len=600 $$name || exit; done

AARCH64 := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
AARCH64_GTEST := $(abspath $(BUILD))/aarch64-googletest
test-aarch64: $(VENV)/has-build
	scripts/system-packages.sh --aarch64
	$(BIN)/cmake -S /usr/src/googletest -B $(AARCH64_GTEST) -G Ninja --log-level=WARNING $(AARCH64) \
	  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc --install-prefix $(AARCH64_GTEST)/installed
	$(BIN)/cmake --build $(AARCH64_GTEST) --parallel $(JOBS) --target install
	$(call build_tests,$(BUILD)/aarch64,$(AARCH64) -DGTest_ROOT=$(AARCH64_GTEST)/installed)
	$(call run_shards,qemu-aarch64 -L /usr/aarch64-linux-gnu $(BUILD)/aarch64/tests/chanwise_tests --gtest_filter='Cpu*')

test-python: $(VENV)/has-test package
	$(BIN)/pytest --numprocesses $(JOBS) --maxprocesses 4 --dist loadfile tests/python

# TensorFlow gets a folder of its own, as it holds back NumPy.
.PHONY: test-tensorflow
test-tensorflow: $(BUILD)/tensorflow/installed $(VENV)/has-test package
	PYTHONPATH=$(abspath $(BUILD))/tensorflow $(BIN)/pytest tests/tensorflow

$(BUILD)/tensorflow/installed: pyproject.toml | $(VENV)/created
	rm -rf $(@D)
	$(PIP_INSTALL) --no-compile --target $(@D) --group tensorflow
	@touch $@

# The quickest come first.
lint: lint-format lint-workflows lint-python lint-cpp lint-kernels

lint-format: $(VENV)/has-lint
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

ACTIONLINT ?= $(BUILD)/actionlint/bin/actionlint
lint-workflows: $(ACTIONLINT)
	$(ACTIONLINT) .github/workflows/*.yml

$(BUILD)/actionlint/bin/actionlint:
	$(call conda_install,$(BUILD)/actionlint,actionlint)

# mypy reads PyTorch's types, hence the test group.
lint-python: $(VENV)/has-lint $(VENV)/has-test package
	$(BIN)/mypy

# The test group brings the headers that tests and examples include. The folder is only configured, for a command that
# compiles each file by itself.
lint-cpp: $(VENV)/has-lint $(VENV)/has-test package
	scripts/system-packages.sh --tests
	$(BIN)/cmake -S . -B $(BUILD)/lint -G Ninja --log-level=WARNING -DCHANWISE_PYTHON=ON -DCHANWISE_TESTS=ON \
	  -DCHANWISE_UNITY=OFF -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python
	@echo "clang-tidy"
	@printf '%s\n' $(filter %.cpp,$(CPP_FILES)) | xargs -P $(JOBS) -n 1 $(TIDY) -p $(BUILD)/lint
	@echo "An instruction set's object file may export its table, and no code"
	@nm --extern-only --defined-only --demangle $$(find $(BUILD)/CMakeFiles -name 'unity_0_*.o') | (! grep ' [TW] ')

# Kernels are tidied as host code, the way that the emulator compiles them.
lint-kernels: $(VENV)/has-lint test-build
	rm -rf $(BUILD)/kernel_samples
	$(BUILD)/chanwise_write_kernels $(BUILD)/kernel_samples
	printf '%s\n' $(BUILD)/kernel_samples/*.cpp | xargs -P $(JOBS) -I{} \
	  $(TIDY) {} -- -std=c++20 -include emulator/dialect.h -Itests/emulator/include -Isrc -Itests

format: $(VENV)/has-lint
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP_FILES)

clean:
	rm -rf $(VENV) $(BUILD)

# An editable install, with both NVRTCs, as either may be the one that the driver needs. Without isolation the headers
# keep their paths, so a second build is incremental.
package: $(VENV)/has-build
	@echo "Building chanwise; the first time takes a few minutes."
	$(PIP_INSTALL) --no-build-isolation --config-settings build-dir=$(BUILD) --editable '.[cuda,cuda12]'

# In the package's own build folder, so that the library is compiled once.
test-build: package
	scripts/system-packages.sh --tests
	$(BIN)/cmake -S . -B $(BUILD) -DCHANWISE_TESTS=ON --log-level=WARNING
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS)

# Installs one of the dependency groups of pyproject.toml.
$(VENV)/has-%: pyproject.toml $(VENV)/created
	$(PIP_INSTALL) --group $*
	@touch $@

$(VENV)/created:
	scripts/system-packages.sh
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) 'pip>=25.1'
	@touch $@
