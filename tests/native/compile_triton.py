"""Compiles the Triton kernel for a GPU that need not be there: `compile_triton.py ARCH FOLDER`.

ARCH is NVIDIA's number, such as 90, or AMD's name, such as gfx942.
"""

import sys
from itertools import product
from pathlib import Path

from triton.backends.compiler import GPUTarget

from tadema_kernels.backends.triton import WARPS, compile_kernel, compile_tick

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

arch, folder = sys.argv[1:]
if arch.isdigit():
    target, outputs = GPUTarget("cuda", int(arch), 32), ("ptx", "cubin")
else:
    target, outputs = GPUTarget("hip", arch, 64), ("amdgcn", "hsaco")
kernels = {"tick": compile_tick(2, target)}
for variant, (rule, averages, pairs) in VARIANTS.items():
    kinds = sum(1 << 5 * shadow + param for shadow, param in pairs)
    kernels[variant] = compile_kernel(rule, averages, kinds, WARPS, target)
for name, kernel in kernels.items():
    text, binary = outputs
    Path(folder, f"{name}.{text}").write_text(kernel.asm[text])
    Path(folder, f"{name}.{binary}").write_bytes(kernel.asm[binary])
