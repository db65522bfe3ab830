# mypy: ignore-errors
# Triton reads annotations as instructions to its compiler, so the kernels carry only its own.
"""tadema_kernels/tick.py in Triton."""

import triton
import triton.language as tl

from .rate import as_pointer, read_scalar


@triton.jit
def tadema_tick(result, skip, skip_type, clocks, COUNT: tl.constexpr):
    goes, step = skip == 0, tl.full((), 0, tl.float64)
    if skip != 0:
        goes = read_scalar(skip, skip_type, 0) == 0
    for k in tl.static_range(COUNT):
        clock = as_pointer(clocks[k], tl.float64)
        added = tl.load(clock)
        decay = tl.load(clock + 3 + (added - tl.load(clock + 1)).to(tl.int64))
        tl.debug_barrier()  # every thread has read the count
        tl.store(as_pointer(result, tl.float64) + k, tl.where(goes, decay, 1.0))
        tl.store(clock, added + goes.to(tl.float64))
        step = tl.maximum(step, added + goes.to(tl.float64) + tl.load(clock + 2))
    tl.store(as_pointer(result, tl.float64) + COUNT, step)
