# mypy: ignore-errors
# Triton reads annotations as instructions to its compiler, so the kernels carry only its own.
"""How far one update moves each average: csrc/rate.h in Triton."""

import triton
import triton.language as tl

from ...rate import DITHER_BELOW
from .element import dither_at, opaque, scramble

SKIP, AVERAGE, COPY = map(tl.constexpr, range(3))
_DITHER_BELOW = tl.constexpr(DITHER_BELOW)


@triton.jit
def as_pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def read_scalar(address, code, i):
    """DeviceScalar::read."""
    code = opaque(code.to(tl.int32))
    if code == 0:
        value = tl.load(as_pointer(address, tl.float64) + i)
    elif code == 1:
        value = tl.load(as_pointer(address, tl.float32) + i).to(tl.float64)
    elif code == 2:
        value = tl.load(as_pointer(address, tl.int64) + i).to(tl.float64)
    else:
        value = tl.load(as_pointer(address, tl.int32) + i).to(tl.float64)
    return value


@triton.jit
def _double(bits):
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _tanh_weight(t, ceiling, tau, warmup):
    floor = tl.maximum(1 - ceiling, warmup / (1 + warmup + t))
    e = tl.exp(-2 * t / tau)
    return floor + (1 - floor) * (2 * e / (1 + e))


@triton.jit
def resolve(rate, weights, AVERAGES: tl.constexpr):
    """The rounding noise's key, and each shadow's mode and dither, fp32 factor and fp64 factor.

    Where the rate comes from is decided at run time. A CUDA graph takes it from the device, and
    must find its kernel already compiled by a warm-up that took it from the host.
    """
    seeds, step, decay, decay_type, device_step, step_type, ceiling, tau, warmup = rate
    t = step.to(tl.float64)
    if device_step != 0:
        t = read_scalar(device_step, step_type, 0)
    count = t.to(tl.int64).to(tl.uint32)
    key = scramble(scramble(seeds.to(tl.uint32)) ^ count)
    dither = dither_at((seeds.to(tl.int64) >> 32).to(tl.uint32) + count)
    scheduled = tl.full((), 0, tl.float64)
    if (tau != 0) & (t >= 1):
        scheduled = _tanh_weight(t, _double(ceiling), _double(tau), _double(warmup))

    modes, floats, doubles = (), (), ()
    for k in tl.static_range(AVERAGES):
        weight = _double(weights[k])
        if decay != 0:
            d = read_scalar(decay, decay_type, k)
            weight = tl.where(d >= 0, 1 - d, 0.0)
        weight = tl.where(tau != 0, scheduled, weight)
        writes = (weight > 0) & (weight <= 1) & (t >= 0) & (t < 2.0**63)
        mode = tl.where(weight == 1, COPY, AVERAGE)
        mode |= tl.where(weight < _DITHER_BELOW, dither << 2, 0)  # to save a register
        factor = tl.where(weight > 0.5, weight - 1, weight)
        modes += (opaque(tl.where(writes, mode, SKIP)),)
        floats += (opaque(factor.to(tl.float32)),)
        doubles += (factor,)
    return opaque(key), modes, floats, doubles


@triton.jit
def mode_and_dither(word):
    return word & 3, (word >> 2).to(tl.float32) * 2.0**-23


@triton.jit
def pick(values, k, COUNT: tl.constexpr):
    """values[k], for a `k` that is not known when compiling."""
    value = values[0]
    for other in tl.static_range(1, COUNT):
        value = tl.where(k == other, values[other], value)
    return value
