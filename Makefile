MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 30000
PYTHON ?= python3
TORCH ?= torch==2.13.0

BIN := .venv/bin
# With BIN= the GPU targets use an environment that already has samebit, and install nothing.
SET_UP := $(if $(filter .venv/bin,$(BIN)),.venv/installed-dev)
CPP := $(wildcard kernels/cpu/*.h kernels/cpu/*.cpp)
FOLDERS := frontend tokenizer_manager scheduler detokenizer kernels
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
EDITABLE := --config-settings=build-dir=build/cmake --editable
WITH_EMULATION := --config-settings=cmake.define.SAMEBIT_EMULATE_AVX512=ON

.PHONY: serve test test-slow test-oldest-triton test-gpu lint fmt check bench bench-parts bench-gpu clean

serve: .venv/installed
	@exec $(BIN)/launch_server --model-path "$(MODEL)" --port $(PORT) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow" $(FLAGS)

test-slow: .venv/installed-clients
	$(BIN)/pytest -m slow $(FLAGS)

test-oldest-triton: .venv/installed-dev build/triton-3.6
	PYTHONPATH="$(CURDIR)/build/triton-3.6" $(BIN)/pytest tests/test_triton_*.py tests/test_sampling.py -k triton $(FLAGS)

test-gpu: $(SET_UP)
	$(BIN)/python -m pytest --gpu $(FLAGS)

# mypy can't follow the wheel's folder mapping, so it reads a tree of links laid out like the wheel.
lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	rm -rf build/typed && mkdir -p build/typed/samebit
	cd build/typed/samebit && ln -s ../../../samebit/*.py ../../../samebit/_python ../../../samebit/_bench $(addprefix ../../../,$(FOLDERS)) .
	cd build/typed && ln -s ../../benchmarks/*.py .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy samebit *.py

fmt: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

check: lint test test-slow test-oldest-triton

bench: .venv/installed
	$(BIN)/samebit bench --launch "--model-path '$(MODEL)' --max-total-tokens 16384 --disable-speculation" $(FLAGS)

bench-parts: .venv/installed
	$(BIN)/python benchmarks/kernel_speed.py
	$(BIN)/python benchmarks/speculation.py
	$(BIN)/python benchmarks/scaling.py

bench-gpu: $(SET_UP)
	$(BIN)/python benchmarks/gpu_speed.py $(FLAGS)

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
	$(INSTALL) $(WITH_EMULATION) $(EDITABLE) ".[dev]"
	touch .venv/installed $@

build/triton-3.6: | .venv/created
	$(INSTALL) --no-deps --target $@ "triton==3.6.*"

.venv/installed-clients: .venv/installed-dev
	$(INSTALL) $(WITH_EMULATION) $(EDITABLE) ".[clients]"
	touch $@
