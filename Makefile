PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*)

.PHONY: demo test test-simulated test-cross lint bench chart paper gpu-check gpu-sweep gpu-rehearsal clean simulator simulator-libraries

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

# All the GPU tests on one card, then those of streams and devices on two, in each schedule.
# Launches are counted in processes of their own: after some other tests the profiler sees nothing.
# One test takes 17 GB of the card, which costs nothing while it is untouched.
SIMULATED := SIM_GB=24 PYTHON=$(BIN)/python tests/simulator/run.sh pytest -q -rfEs -n 2 --dist worksteal -m gpu
STREAM_TESTS := tests/simulator tests/gpu tests/kernels/test_gpu.py tests/kernels/test_staging.py
test-simulated: $(VENV)/.installed-dev
	SIM_MODE=lazy SIM_DEVICES=1 $(SIMULATED) -k launch_count $(ARGS)
	SIM_MODE=lazy SIM_DEVICES=1 $(SIMULATED) -k "not launch_count" $(ARGS)
	SIM_MODE=lazy SIM_DEVICES=2 $(SIMULATED) $(STREAM_TESTS) -k "not launch_count" $(ARGS)
	SIM_MODE=eager SIM_DEVICES=2 $(SIMULATED) $(STREAM_TESTS) -k "not launch_count" $(ARGS)

# The CPU kernel for Arm, for Windows and with Clang. It names the compilers and emulators it lacks.
test-cross: $(VENV)/.installed-dev
	$(BIN)/pytest -q tests/cross/check_platforms.py $(ARGS)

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

# Offline: these two use the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

gpu-sweep:
	$(PYTHON) scripts/gpu_sweep.py

gpu-rehearsal: $(VENV)/.installed-dev
	PYTHON=$(BIN)/python tests/simulator/run.sh python scripts/gpu_check.py $(ARGS)
	PYTHON=$(BIN)/python tests/simulator/run.sh python scripts/gpu_sweep.py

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
