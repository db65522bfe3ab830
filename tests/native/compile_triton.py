"""Compiles the Triton kernel for a GPU that need not be there: `compile_triton.py ARCH FOLDER`.

It goes through the back end's own `launch`, so the kernel is specialised just as on a card.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tadema_kernels import triton_backend
from tadema_kernels.launchers import Rows
from tadema_kernels.rate import WORD, Rate
from tadema_kernels.step import DeviceStep

FLOAT_KINDS = [5 * shadow + param for shadow in range(4) for param in range(4)]
BYTES = 24
TABLE, GROUPS, ONES = torch.zeros(8, dtype=torch.int64), torch.zeros(8).double(), torch.ones(2)
# The kinds, the number of averages, the rule's number, and whether there is a scaler.
VARIANTS = {
    "fp32": ([6], 1, 0, False),
    "bf16": ([12], 3, 0, False),
    "all": ([*FLOAT_KINDS, BYTES], 1, 0, False),
    "sgd": ([6], 0, 1, False),
    "rmsprop": ([0, 8], 1, 2, False),
    "adam": ([6, 7, BYTES], 1, 3, True),
}
# Triton would specialise on a 1, a multiple of 16, an integer's width and a tensor's alignment.
# None may compile anew: that would stall training, and a graph's capture must find its kernel.
CALLS = [
    (1, Rate(0.5, seed=1, step=1), ONES),
    (16, Rate((0.1, 0.2, 0.3), seed=WORD, step=16), ONES[1:]),
    (3, Rate(decay=ONES[1], device_step=TABLE[0], tanh=(1.0, 2.0, 0.0)), ONES),
]

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
)
kernel, compiled = triton_backend.tadema_update, []
run = kernel.run
kernel.run = lambda *args, warmup, **options: compiled.append(run(*args, warmup=True, **options))

for variant, (kinds, averages, rule, scaled) in VARIANTS.items():
    compiled.clear()
    for size, rate, counts in CALLS:
        rows = Rows(0, b"", size, averages, size, 0, sum(1 << kind for kind in kinds))
        scaler = counts[0] if scaled else None
        step = DeviceStep(rule, GROUPS, counts, scaler, scaler) if rule else None
        triton_backend.launch(TABLE, rows, rate, step)
    assert len(set(map(id, compiled))) == 1, f"{variant} was compiled again"
    Path(sys.argv[2], f"{variant}.ptx").write_text(compiled[0].asm["ptx"])
    Path(sys.argv[2], f"{variant}.cubin").write_bytes(compiled[0].asm["cubin"])
