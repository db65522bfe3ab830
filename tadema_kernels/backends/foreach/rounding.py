"""Rounds a flat fp32 tensor stochastically to 16 bits, in a few passes that all vectorise."""

import torch
from torch import Tensor

EXPONENT = 0x7F800000
_VALUES = 1 << 16


class Rounder:
    """Any window of its noise holds each value equally often, so a new start is new noise."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._limits = torch.finfo(dtype)
        x = torch.arange(length + _VALUES, dtype=torch.int32, device="cpu") % _VALUES
        for factor in (0x2C1B, 0x297B, 0x5BD3):  # odd, so each round permutes the 16-bit words
            x = (x ^ x >> 7) * factor % _VALUES
        # No finer than fp32 can add to a 16-bit significand.
        steps = int(2**23 * self._limits.eps)
        self._noise = ((x // (_VALUES // steps)).float() / steps).to(device)

    def round_(self, x: Tensor, power: Tensor, key: int) -> None:
        """`power` is scratch. What lies beyond the largest number is left for the cast."""
        inside = x.clamp(self._limits.min, self._limits.max)
        x -= inside
        torch.bitwise_and(inside.view(torch.int32), EXPONENT, out=power.view(torch.int32))
        inside /= power.clamp_min_(self._limits.tiny)
        noise = self._noise.narrow(0, key % _VALUES, len(x))
        steps = torch.add(noise, inside, alpha=1 / self._limits.eps, out=inside).floor_()
        x.addcmul_(steps.mul_(self._limits.eps), power)
