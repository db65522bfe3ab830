#!/usr/bin/env bash
# Runs a command on the simulated GPU, after building whatever is out of date:
#     tests/simulator/run.sh pytest -m gpu
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export SIM_CHECKOUT=${here%/tests/simulator}
export SIM_BUILD=${SIM_BUILD:-$SIM_CHECKOUT/build/simulator}
python=$(command -v "${PYTHON:-$SIM_CHECKOUT/.venv/bin/python}" || command -v "${PYTHON:-python3}")
python=$(realpath --no-symlinks "$python")

# A static runtime cannot be intercepted, and compressed PTX cannot be read.
export NVCC_APPEND_FLAGS="--cudart=shared --no-compress"
mkdir -p "$SIM_BUILD/cache"
LD_PRELOAD='' MAKEFLAGS='' SIM_PYTHON=$python \
  flock "$SIM_BUILD" make --silent --jobs=2 -C "$SIM_CHECKOUT" simulator >&2

export PATH=${python%/*}:$PATH OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
export PYTHONPATH=$here/python${SIM_PRODUCT:+:$SIM_PRODUCT}${PYTHONPATH:+:$PYTHONPATH}
export PYTEST_PLUGINS=simgpu_pytest
# Caches of its own, because Triton links its launcher against the stand-in.
export TRITON_LIBCUDA_PATH=$SIM_BUILD TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$SIM_BUILD/cache/triton}
export TORCHINDUCTOR_CACHE_DIR=$SIM_BUILD/cache/inductor PYTORCH_KERNEL_CACHE_PATH=$SIM_BUILD/cache
LD_PRELOAD=$SIM_BUILD/libcuda.so.1 exec "$@"
