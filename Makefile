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
CPP := $(wildcard kernels/cpu/*.h kernels/cpu/*.cpp)
FOLDERS := frontend tokenizer_manager scheduler detokenizer kernels
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
EDITABLE := --config-settings=build-dir=build/cmake --editable
# -S skips the hook that would find samebit in the checkout.
WITHOUT_EDITABLE_INSTALL = PYTHONPATH=../../$(wildcard .venv/lib/python*/site-packages) ../../$(BIN)/python -S
COMPILATION := tests/gpu/test_triton_compilation.py

.PHONY: serve test test-slow test-triton test-integration test-deploy test-older-tritons test-sanitized
.PHONY: test-bundle test-gpu gpu-bundle soak lint fmt check bench bench-parts bench-gpu clean

serve: .venv/installed
	@exec $(BIN)/launch_server --model-path "$(MODEL)" --port $(PORT) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow" --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(FLAGS)

test-slow: test-triton test-bundle test-integration test-deploy

# On the newest Triton: the kernels under its interpreter, and compiled for real GPUs.
test-triton: .venv/installed-dev
	$(BIN)/pytest -m triton $(FLAGS)
	$(BIN)/pytest $(COMPILATION) $(FLAGS)

# It also has the interpreter's turn at the exactness suite.
test-bundle: .venv/installed-dev
	$(BIN)/pytest tests/gpu/test_bundle.py $(FLAGS)

# Real models, the other instruction sets, real clients, and the further seeds of the property tests.
test-integration: .venv/installed-clients
	$(BIN)/pytest -m "slow and not triton" -k "not interpreter" --ignore tests/gpu --ignore tests/deploy $(FLAGS)

test-deploy: .venv/installed-dev build/cluster
	$(BIN)/pytest tests/deploy $(FLAGS)

# The oldest Triton that is supported, and the one that comes with $(TORCH). The newest is in .venv.
test-older-tritons: .venv/installed-dev build/triton-3.6 build/triton-3.7
	PYTHONPATH="$(CURDIR)/build/triton-3.6" $(BIN)/pytest $(COMPILATION) $(FLAGS)
	PYTHONPATH="$(CURDIR)/build/triton-3.7" $(BIN)/pytest $(COMPILATION) -k bfloat16 $(FLAGS)

# Python itself is not built with ASan, so its library is loaded first, with the C++ one whose exceptions it follows.
test-sanitized: build/sanitized/installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest --kernels-from build/sanitized/samebit/kernels --capture=sys -m "not triton" \
		tests/kernels/test_cpu_kernels.py tests/kernels/test_sampling.py tests/scheduler/models/test_models.py $(FLAGS)

soak: .venv/installed-dev
	$(BIN)/pytest -s tests/e2e/test_soak.py --soak-requests 10000

test-gpu: $(SET_UP)
	$(BIN)/python -m pytest --gpu tests/gpu/test_triton_*.py tests/kernels/test_sampling.py tests/scheduler/updates/test_reloading.py \
		tests/scheduler/test_parallel.py tests/e2e/test_exactness.py $(FLAGS)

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

check: lint test test-slow test-sanitized test-older-tritons

bench: .venv/installed
	$(BIN)/samebit bench --launch "--model-path '$(MODEL)' --max-total-tokens 16384 --disable-speculation" $(FLAGS)

bench-parts: .venv/installed-dev
	$(BIN)/python benchmarks/kernel_speed.py
	$(BIN)/python benchmarks/speculation.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/updates.py

bench-gpu: $(SET_UP)
	$(BIN)/python benchmarks/gpu_speed.py $(FLAGS)
	$(BIN)/python benchmarks/gpu_profile.py $(FLAGS)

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
	$(INSTALL) $(EDITABLE) ".[dev]"
	touch .venv/installed $@

build/sanitized/installed: .venv/installed-dev
	$(INSTALL) --config-settings=cmake.define.SAMEBIT_SANITIZE=ON --config-settings=install.strip=false \
		--no-deps --upgrade --target $(@D) .
	touch $@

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
