PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: demo test test-simulated lint bench chart paper gpu-check clean simulator simulator-libraries

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 $(ARGS)

# Everything that needs a GPU, then the stream tests on two cards in each of the two schedules.
# One test takes 17 GB of the card, which costs nothing while it is untouched.
SIMULATED_PYTEST = SIM_GB=24 PYTHON=$(BIN)/python tests/simulator/run.sh pytest -q -rfEs -n 2 $(ARGS)
STREAM_TESTS := -m "gpu and not slow" tests/simulator tests/kernels/test_gpu.py tests/kernels/test_staging.py
test-simulated: $(VENV)/.installed-dev
	SIM_MODE=lazy SIM_DEVICES=1 $(SIMULATED_PYTEST) -m gpu
	SIM_MODE=lazy SIM_DEVICES=2 $(SIMULATED_PYTEST) $(STREAM_TESTS)
	SIM_MODE=eager SIM_DEVICES=2 $(SIMULATED_PYTEST) $(STREAM_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/* $(shell find tests -name '*.cpp' -o -name '*.h')

bench: $(VENV)/.installed-dev
	mkdir -p build
	$(BIN)/pytest benchmarks -q --benchmark-json build/benchmarks.json $(ARGS)

# The README's chart, from the last `make bench`.
chart: $(VENV)/.installed-dev
	$(BIN)/python scripts/plot_benchmarks.py build/benchmarks.json

paper: $(VENV)/.installed-paper
	$(BIN)/python -m benchmarks.paper $(ARGS)

# Offline: it uses the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

# tests/simulator/run.sh builds these before each command, and sets the variables.
SIMULATED_CUDA := $(SIM_BUILD)/extensions/tadema_kernels/_cuda.abi3.so
simulator: simulator-libraries $(SIMULATED_CUDA)

simulator-libraries:
	$(MAKE) -C tests/simulator

$(SIMULATED_CUDA): setup.py $(wildcard csrc/*.cu csrc/*.h)
	TADEMA_CUDA_ARCHS=90 $(SIM_PYTHON) tests/simulator/build_extensions.py $(SIM_BUILD)/extensions

clean:
	rm -rf build dist *.egg-info tadema_kernels/*.so $(VENV)/.installed-*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
