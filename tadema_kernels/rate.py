"""How far one update moves the average, and which bits round it. Mirrors csrc/rate.h."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .scalars import Math, Scalar, checked_number, math_for, where

WORD = 0xFFFFFFFF
MAX_SHADOWS = 16
DITHER_BELOW = 1 / 16  # the weights at which an fp32 sum needs a dither
HAVE_FLOAT64 = frozenset({"cpu", "cuda"})  # for any other device, the host works on single numbers
_LAYOUTS = [struct.Struct(f"=IIq56x{count}d") for count in range(MAX_SHADOWS + 1)]
_DEVICE_FIELDS = struct.Struct("=QqQqddd")  # what the 56 bytes hold
_SCALAR_TYPES = {torch.float64: 0, torch.float32: 1, torch.int64: 2, torch.int32: 3}


@dataclass(frozen=True)
class TanhSettings:
    decay: float = 0.999
    tau: float = 100
    warmup: float = 9

    def _checked(self) -> tuple[float, ...]:
        return (
            checked_number("decay", self.decay, 0, 1),
            checked_number("tau", self.tau, 0, above=True),
            checked_number("warmup", self.warmup, 0),
        )

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        """1 - a * tanh(t / tau), as a sum of positive terms so that nothing cancels."""
        floor = on.at_least(self.warmup / (1 + self.warmup + t), 1 - self.decay)
        e = on.exp(-2 * t / self.tau)
        return floor + (1 - floor) * (2 * e / (1 + e))


def scramble(x: Scalar) -> Scalar:
    """A bijection on 32-bit words, held in an int or an int64 tensor."""
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def dither_at(turn: Scalar) -> Scalar:
    """Dither::fraction_at in csrc/element.h."""
    signed = ((turn & WORD) * 0x9E3779B1 + 2**31 & WORD) - 2**31
    return (signed >> 9 | 1) * 2.0**-23


class Blend(NamedTuple):
    weight: Scalar  # 0 for a bad device value
    key: Scalar  # for the rounding noise
    dither: Scalar  # the fraction of an ulp that is added to an fp32 increment


def readable(scalar: Tensor | None, device: torch.device) -> Tensor | None:
    """The same values, where and as a kernel on `device` can read them."""
    if scalar is None or (scalar.device == device and scalar.dtype in _SCALAR_TYPES):
        return scalar
    dtype = scalar.dtype if scalar.dtype in _SCALAR_TYPES else torch.float64
    if scalar.device.type not in HAVE_FLOAT64:
        scalar = scalar.cpu()
    # A copy to the host must have arrived before the CPU kernel reads it.
    return scalar.to(device, dtype, non_blocking=device.type == "cuda")


def address(scalar: Tensor | None) -> tuple[int, int]:
    """The fields of a DeviceScalar."""
    return (0, 0) if scalar is None else (scalar.data_ptr(), _SCALAR_TYPES[scalar.dtype])


class Rate:
    """A weight, 1 - decay, for each column of shadows, and the step and seed that key the rounding.

    Where only the device knows them, the vector `decay` takes the place of the weights, and
    `device_step` that of the step. With `tanh`, the kernel works the weight out from that step.
    """

    __slots__ = (
        "decay",
        "device_step",
        "packed",
        "salt",
        "seed",
        "step",
        "tanh",
        "weights",
        "writes",
    )

    def __init__(
        self,
        weights: tuple[float, ...],
        step: int = 0,
        seed: int = 0,
        decay: Tensor | None = None,
        device_step: Tensor | None = None,
        tanh: TanhSettings | None = None,
        salt: int = 0,
    ) -> None:
        self.weights, self.step, self.seed, self.salt = weights, step, seed, salt
        self.decay, self.device_step, self.tanh = decay, device_step, tanh
        # False if the host knows that nothing will be written.
        self.writes = any(weights) or decay is not None or tanh is not None
        self.packed = _LAYOUTS[len(weights)].pack(
            (seed ^ salt) & WORD, seed & WORD, step & WORD, *weights
        )

    def on(self, device: torch.device) -> "Rate":
        """The same rate, packed with the addresses at which a kernel on `device` can read it."""
        decay, step = readable(self.decay, device), readable(self.device_step, device)
        tanh = self.tanh
        rate = Rate(self.weights, self.step, self.seed, decay, step, tanh, self.salt)
        settings = (0, 0, 0) if tanh is None else (tanh.decay, tanh.tau, tanh.warmup)
        fields = _DEVICE_FIELDS.pack(*address(decay), *address(step), *settings)
        rate.packed = rate.packed[:16] + fields + rate.packed[16 + len(fields) :]
        return rate

    def select(self, columns: slice, salt: int = 0) -> "Rate":
        """The rate of some columns of shadows. Another `salt` gives 16-bit ones other noise."""
        decay = None if self.decay is None else self.decay.reshape(-1)[columns]
        weights, salt = self.weights[columns], self.salt ^ scramble(salt)
        return Rate(weights, self.step, self.seed, decay, self.device_step, self.tanh, salt)

    def settled(self) -> "Rate":
        """For one column: the same rate in plain numbers, unless it is in CUDA tensors.

        Other devices may lack the float64 that it would take to work the weight out there.
        """
        scalars = [scalar for scalar in (self.decay, self.device_step) if scalar is not None]
        if not scalars or any(scalar.is_cuda for scalar in scalars):
            return self
        weight, step = self._weight_and_step(torch.device("cpu"))
        return Rate((float(weight),), int(step), self.seed, salt=self.salt)

    def resolve(self, device: torch.device) -> Blend:
        """For one column."""
        rate = self if device.type in HAVE_FLOAT64 else self.settled()
        weight, step = rate._weight_and_step(device)
        key = scramble(scramble((self.seed ^ self.salt) & WORD) ^ step & WORD)
        dither = dither_at((self.seed & WORD) + (step & WORD))
        return Blend(weight, key, dither * (weight < DITHER_BELOW))

    def _weight_and_step(self, device: torch.device) -> tuple[Scalar, Scalar]:
        weight: Scalar = self.weights[0] if self.weights else 0.0
        step: Scalar = self.step
        if (decay := readable(self.decay, device)) is not None:
            decay = decay.double().reshape(())
            weight = where((decay >= 0) & (decay <= 1), 1 - decay, 0)
        if (t := readable(self.device_step, device)) is not None:
            t = t.double()
            if self.tanh is not None:
                weight = where(t >= 1, self.tanh._weight(t, math_for(t)), 0)
            weight = where((t >= 0) & (t < 2.0**63), weight + torch.zeros_like(t), 0)
            step = t.long()
        return weight, step


COPY = Rate((1.0,))
