#!/usr/bin/env bash
# Installs NVIDIA's compiler from PyPI into a folder, and prints the CUDA_HOME to use.
set -euo pipefail
python3 -m pip install --quiet --target "$1" "cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.0.*" >&2
ln -sfn lib "$1/nvidia/cu13/lib64" # where nvcc looks for the runtime
ln -sf libcudart.so.13 "$1/nvidia/cu13/lib/libcudart.so" # the simulator's build links it
echo "$1/nvidia/cu13"
