"""Compiles the Triton kernel for a GPU that need not be there: `compile_triton.py ARCH FOLDER`."""

import sys
from itertools import product
from pathlib import Path

from triton.backends.compiler import GPUTarget

from tadema_kernels.backends.triton import WARPS, compile_kernel

FP64, FP32, BF16, FP16, BYTE = range(5)
# The rule's number, the number of averages, and each kind's shadow and parameter dtypes.
VARIANTS = {
    "fp32": (0, 1, [(FP32, FP32), (BYTE, BYTE)]),
    "bf16": (0, 3, [(BF16, BF16)]),
    "mixed": (0, 1, [(FP32, BF16), (BF16, FP32)]),
    "all": (0, 1, [*product(range(BYTE), repeat=2), (BYTE, BYTE)]),
    "sgd": (1, 0, [(FP32, FP32)]),
    "rmsprop": (2, 1, [(FP32, FP16)]),
    "fp64": (3, 1, [(FP64, FP64)]),
    "adam": (3, 1, [(FP32, FP32), (FP32, BF16), (BYTE, BYTE)]),
}

target = GPUTarget("cuda", int(sys.argv[1]), 32)
for variant, (rule, averages, pairs) in VARIANTS.items():
    kinds = sum(1 << 5 * shadow + param for shadow, param in pairs)
    compiled = compile_kernel(rule, averages, kinds, WARPS, target)
    Path(sys.argv[2], f"{variant}.ptx").write_text(compiled.asm["ptx"])
    Path(sys.argv[2], f"{variant}.cubin").write_bytes(compiled.asm["cubin"])
