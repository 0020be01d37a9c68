MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 30000
PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= 3

# The tests start hundreds of processes, which should not each compile samebit anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
# With BIN= the GPU targets use an environment that already has samebit, and install nothing.
SET_UP := $(if $(filter .venv/bin,$(BIN)),.venv/installed-dev)
CPP := $(wildcard kernels/cpu/*.h kernels/cpu/*.cpp kernels/cpu/bindings/*.h)
FOLDERS := frontend tokenizer_manager scheduler detokenizer kernels
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
EDITABLE := --config-settings=build-dir=build/cmake --editable
# -S skips the hook that would find samebit in the checkout.
WITHOUT_EDITABLE_INSTALL = PYTHONPATH=../../$(wildcard .venv/lib/python*/site-packages) ../../$(BIN)/python -S
FRAMEWORKS := build/inspect-ai/installed build/verifiers/installed
COMPILATION := tests/gpu/test_triton_compilation.py
GPU_TESTS = $(shell $(BIN)/python tests/bundle/run.py --list)
BITS := tests/kernels/test_arithmetic.py tests/kernels/test_golden.py
ON_ONE_BUILD := frequencies or golden_values or tiny_model and portable or one_thread and fastest
BUILD_KERNELS = $(INSTALL) --no-deps --upgrade --target $(@D) .
DEFINE := --config-settings=cmake.define.
PYTHON_VERSION = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_python_version())")
ARM_PYTHON = qemu-aarch64 -L /usr/aarch64-linux-gnu -E PYTHONPATH=build/arm/kernels:build/arm/packages \
	-cpu $(1) build/arm/python/bin/python -P
NEW_ARM := max,sve=off,pauth=off
ARM_CHOOSES = -c "from samebit.kernels.cpu.backend import runnable_builds; assert runnable_builds() == '$(1)'.split()"

.PHONY: serve test test-slow test-triton test-integration test-deploy test-older-tritons test-sanitized
.PHONY: test-triton-interpreted test-triton-compiled test-clang test-arm test-numpy test-models test-image
.PHONY: test-bundle test-gpu gpu-bundle soak lint fmt check bench bench-parts bench-gpu clean

serve: .venv/installed
	@exec $(BIN)/launch_server --model-path "$(MODEL)" --port $(PORT) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow" --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(FLAGS)

test-slow: test-triton test-bundle test-integration test-deploy

# On the newest Triton: the kernels under its interpreter, and compiled for real GPUs.
test-triton: test-triton-interpreted test-triton-compiled

test-triton-interpreted: .venv/installed-dev
	$(BIN)/pytest -m triton $(GPU_TESTS) $(FLAGS)

test-triton-compiled: .venv/installed-dev
	$(BIN)/pytest $(COMPILATION) $(FLAGS)

# It also has the interpreter's turn at the exactness suite.
test-bundle: .venv/installed-dev
	$(BIN)/pytest tests/gpu/test_bundle.py $(FLAGS)

# Real models, real clients, and the further seeds of the property tests.
test-integration: .venv/installed-clients $(FRAMEWORKS)
	$(BIN)/pytest -m "slow and not triton and not published" -k "not interpreter" --ignore tests/gpu --ignore tests/deploy $(FLAGS)

# Published weights of the newer families. They are a download of 6 GB, so CI leaves this out.
test-models: .venv/installed-dev
	$(BIN)/pytest -s -m published tests/models tests/training $(FLAGS)

test-deploy: .venv/installed-dev build/cluster
	$(BIN)/pytest tests/deploy --ignore tests/deploy/test_image.py $(FLAGS)

# A real build of the image. It compiles the kernels once more than test-deploy does, so CI leaves this out.
test-image: .venv/installed-dev
	$(BIN)/pytest tests/deploy/test_image.py $(FLAGS)

# The oldest Triton that is supported, and the one that comes with $(TORCH). The newest is in .venv.
test-older-tritons: .venv/installed-dev build/triton-3.6 build/triton-3.7
	PYTHONPATH="$(CURDIR)/build/triton-3.6" $(BIN)/pytest $(COMPILATION) -k real_shape $(FLAGS)
	PYTHONPATH="$(CURDIR)/build/triton-3.7" $(BIN)/pytest $(COMPILATION) -k "bfloat16 and (Llama or Qwen3-30B)" $(FLAGS)

# Unoptimized, and with ASan and UBSan.
# Python itself is not built with ASan, so its library is loaded first, with the C++ one whose exceptions it follows.
test-sanitized: build/sanitized/installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest --kernels-from build/sanitized/samebit/kernels --capture=sys -m "not slow" \
		-k "not fit_their_distribution and not long_tail" tests/kernels tests/models/test_models.py $(FLAGS)

test-clang: build/clang/installed
	$(BIN)/pytest --kernels-from build/clang/samebit/kernels $(BITS) \
		-k "not (reference- or one_thread or real_model and portable)" $(FLAGS)

# Under emulation: an older CPU must not be given BFMLAL, and a newer one runs every build.
test-arm: build/arm/kernels/installed build/arm/packages/installed
	cp -r samebit build/arm/kernels && cp -r $(FOLDERS) build/arm/kernels/samebit
	$(call ARM_PYTHON,cortex-a72) $(call ARM_CHOOSES,neon portable)
	$(call ARM_PYTHON,$(NEW_ARM)) $(call ARM_CHOOSES,neon-bf16 neon portable)
	$(call ARM_PYTHON,$(NEW_ARM)) -m pytest --noconftest -m "not slow" $(BITS) $(FLAGS)

# The golden bits with NumPy's SIMD loops switched off, and on the oldest NumPy that is supported.
test-numpy: .venv/installed-dev build/numpy-1.26
	NPY_DISABLE_CPU_FEATURES="$$($(BIN)/python -c 'import numpy; print(*numpy._core._multiarray_umath.__cpu_dispatch__)')" \
		$(BIN)/pytest --noconftest $(BITS) -k "$(ON_ONE_BUILD)" $(FLAGS)
	PYTHONPATH=build/numpy-1.26 $(BIN)/pytest --noconftest $(BITS) -k "$(ON_ONE_BUILD)" $(FLAGS)

soak: .venv/installed-dev
	$(BIN)/pytest -s tests/e2e/test_soak.py --soak-requests 10000

test-gpu: $(SET_UP)
	$(BIN)/python -m pytest --gpu $(GPU_TESTS) $(FLAGS)

gpu-bundle:
	$(PYTHON) tests/bundle/build.py dist

# mypy and import-linter can't follow the wheel's folder mapping, so they read a copy that is laid out like the wheel.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	rm -rf build/typed && mkdir -p build/typed
	cp -r samebit benchmarks/*.py examples/*.py build/typed
	cp -r $(FOLDERS) build/typed/samebit && touch build/typed/samebit/kernels/__init__.py
	cp pyproject.toml build/typed
	cd build/typed && $(WITHOUT_EDITABLE_INSTALL) ../../$(BIN)/lint-imports --no-cache --no-logo
	cd build/typed && ../../$(BIN)/mypy --cache-dir ../mypy samebit *.py

fmt: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

check: lint test test-slow test-sanitized test-clang test-arm test-numpy test-older-tritons

bench: .venv/installed
	$(BIN)/samebit bench --launch "--model-path '$(MODEL)' --max-total-tokens 16384 --disable-speculation" $(FLAGS)

bench-parts: .venv/installed-dev
	$(BIN)/python benchmarks/kernel_speed.py
	$(BIN)/python benchmarks/speculation.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/gpu_step.py
	$(BIN)/python benchmarks/updates.py
	$(BIN)/python benchmarks/loading.py
	$(BIN)/python benchmarks/isolation.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/recurrent.py
	$(BIN)/python benchmarks/adapters.py
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/manager_limit.py

bench-gpu: $(SET_UP)
	$(BIN)/python benchmarks/gpu_speed.py $(FLAGS)
	$(BIN)/python benchmarks/gpu_profile.py $(FLAGS)
	$(BIN)/python benchmarks/gpu_tiles.py $(FLAGS)

clean:
	rm -rf .venv build dist

.venv/created:
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)"
	touch $@

.venv/installed: .venv/created pyproject.toml CMakeLists.txt $(CPP)
	@echo "Installing samebit and compiling its kernels; the first time takes a few minutes."
	$(INSTALL) $(EDITABLE) .
	touch $@

.venv/installed-dev: .venv/created pyproject.toml CMakeLists.txt $(CPP)
	$(INSTALL) --no-compile $(EDITABLE) ".[dev]"
	touch .venv/installed $@

build/sanitized/installed: .venv/installed-dev
	$(BUILD_KERNELS) $(DEFINE)SAMEBIT_SANITIZE=ON --config-settings=install.strip=false
	touch $@

build/clang/installed: .venv/installed-dev
	$(BUILD_KERNELS) $(DEFINE)CMAKE_CXX_COMPILER=clang++
	touch $@

build/arm/kernels/installed: .venv/installed-dev | build/arm/python
	SETUPTOOLS_EXT_SUFFIX=.cpython-$(subst .,,$(PYTHON_VERSION))-aarch64-linux-gnu.so $(BUILD_KERNELS) \
		$(DEFINE)CMAKE_SYSTEM_NAME=Linux $(DEFINE)CMAKE_SYSTEM_PROCESSOR=aarch64 \
		$(DEFINE)CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ $(DEFINE)CMAKE_CROSSCOMPILING_EMULATOR=env \
		$(DEFINE)Python_INCLUDE_DIR="$(CURDIR)/build/arm/python/include/python$(PYTHON_VERSION)"
	touch $@

build/arm/python: | .venv/created
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --platform linux-aarch64 --channel conda-forge \
		python=$(PYTHON_VERSION)

# The tests that run there import neither torch nor transformers.
build/arm/packages/installed: pyproject.toml | .venv/created
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('$<', 'rb'))['project']['dependencies'], sep='\n')" \
		| grep -Ev '^(torch|transformers)' | $(INSTALL) --upgrade --no-warn-conflicts --target $(@D) --only-binary :all: \
		$(addprefix --platform manylinux,2014_aarch64 _2_28_aarch64 _2_31_aarch64) --requirement /dev/stdin pytest pytest-asyncio pytest-timeout
	touch $@

build/numpy-1.26: | .venv/created
	$(INSTALL) --no-deps --target $@ numpy==1.26.0 ml-dtypes==0.5.0

# Debian's Prometheus cannot find pods, and conda-forge's has no promtool.
build/cluster:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --channel conda-forge \
		kustomize kubernetes-server kubernetes-client etcd prometheus

build/triton-%: | .venv/created
	$(INSTALL) --no-deps --target $@ "triton==$*.*"

# By name, so that pip takes the samebit that is installed, and builds nothing.
.venv/installed-clients: .venv/installed-dev
	$(INSTALL) --no-compile "samebit[clients]"
	touch $@

# Each has an environment of its own, without torch, since they disagree on openai's version.
build/inspect-ai/installed: REQUIREMENTS := "inspect-ai~=0.3.299" "openai~=3.4"
build/verifiers/installed: REQUIREMENTS := "verifiers~=0.4.0" "renderers~=0.1.12"
$(FRAMEWORKS): Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile $(REQUIREMENTS)
	touch $@
