"""How far one update moves the average, and which bits round it. Mirrors csrc/rate.h."""

import math
import struct
from array import array
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .scalars import Scalar, checked_number, where

WORD = 0xFFFFFFFF
MAX_SHADOWS = 16
_LAYOUT = struct.Struct("=qqQqQqddd")
_HOST_LAYOUT = struct.Struct("=qq56xd")
_SCALAR_TYPES = {torch.float64: 0, torch.float32: 1, torch.int64: 2, torch.int32: 3}
# The default schedule is worth sparing the Python calls of `scalars`.
_ON_HOST: Any = (max, math.exp)
_ON_TENSORS: Any = (torch.clamp_min, torch.exp)


def checked_tanh(decay: Any, tau: Any, warmup: Any) -> tuple[float, float, float]:
    return (
        checked_number("decay", decay, 0, 1),
        checked_number("tau", tau, 0, above=True),
        checked_number("warmup", warmup, 0),
    )


def tanh_weight(t: Scalar, decay: float, tau: float, warmup: float) -> Scalar:
    """1 - a * tanh(t / tau), as a sum of positive terms so that nothing cancels."""
    on_host = type(t) is int or not isinstance(t, Tensor)
    at_least, exp = _ON_HOST if on_host else _ON_TENSORS
    floor = at_least(warmup / (1 + warmup + t), 1 - decay)
    e = exp(-2 * t / tau)
    return floor + (1 - floor) * (2 * e / (1 + e))


def scramble(x: Scalar) -> Scalar:
    """A bijection on 32-bit words, held in an int or an int64 tensor."""
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def readable(scalar: Tensor | None, device: torch.device) -> Tensor | None:
    """The same values, where and as a kernel on `device` can read them."""
    if scalar is None:
        return None
    dtype = scalar.dtype if scalar.dtype in _SCALAR_TYPES else torch.float64
    # A copy to the host must have arrived before the CPU kernel reads it.
    return scalar.to(device, dtype, non_blocking=device.type == "cuda")


def address(scalar: Tensor | None) -> tuple[int, int]:
    """The fields of a DeviceScalar."""
    return (0, 0) if scalar is None else (scalar.data_ptr(), _SCALAR_TYPES[scalar.dtype])


@dataclass(slots=True)
class Rate:
    """The weight 1 - decay comes from `tanh` if given, else from `decay`, else from `weight`.

    Where a tensor has several shadows, `weight` is a tuple, or `decay` a vector, with one each.
    """

    weight: Any = 0.0
    seed: int = 0
    step: int = 0
    decay: Tensor | None = None
    device_step: Tensor | None = None  # takes the place of `step`
    tanh: tuple[float, float, float] | None = None  # evaluated at `device_step`

    @property
    def skips(self) -> bool:
        """Whether the host knows that nothing will be written."""
        return self.weight == 0 and self.decay is None and self.tanh is None

    @property
    def weights(self) -> tuple[float, ...]:
        return self.weight if isinstance(self.weight, tuple) else (self.weight,)

    def on(self, device: torch.device) -> "Rate":
        """The same rate, with its tensors where a kernel on `device` can read them."""
        if self.decay is None and self.device_step is None:
            return self
        decay, step = readable(self.decay, device), readable(self.device_step, device)
        return replace(self, decay=decay, device_step=step)

    def for_shadow(self, k: int) -> "Rate":
        decay = None if self.decay is None else self.decay.reshape(-1)[k]
        return replace(self, weight=self.weight and self.weights[k], decay=decay)

    def pack(self) -> bytes:
        seed, step = self.seed & WORD, self.step & WORD
        if type(self.weight) is float and self.decay is None and self.device_step is None:
            return _HOST_LAYOUT.pack(seed, step, self.weight)
        scalars = (*address(self.decay), *address(self.device_step), *(self.tanh or (0, 0, 0)))
        return _LAYOUT.pack(seed, step, *scalars) + array("d", self.weights).tobytes()

    def resolve(self) -> tuple[Scalar, Scalar]:
        """The weight, which is 0 for a bad device value, and the key of the rounding noise."""
        weight: Scalar = self.weight
        step: Scalar = self.step
        if self.decay is not None:
            decay = self.decay.double()
            weight = where((decay >= 0) & (decay <= 1), 1 - decay, 0)
        if self.device_step is not None:
            t = self.device_step.double()
            if self.tanh is not None:
                weight = where(t >= 1, tanh_weight(t, *self.tanh), 0)
            weight = where((t >= 0) & (t < 2.0**63), weight + torch.zeros_like(t), 0)
            step = t.long()
        return weight, scramble(scramble(self.seed & WORD) ^ step & WORD)


COPY = Rate(weight=1.0)
SKIP = Rate()
