"""Decay schedules. A schedule is any callable from the update count `t`, from 1, to a decay.

The built-in ones also take a tensor of counts, and are saved in checkpoints.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from tadema_kernels import Math, Scalar, TanhSettings, checked_number, math_for

__all__ = [
    "Adaptive",
    "BiasCorrected",
    "Constant",
    "Cosine",
    "HalfLife",
    "InversePower",
    "PowerFunction",
    "Schedule",
    "Tanh",
    "Uniform",
]

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class BuiltIn:
    """Subclasses give `_weight`, and check their own settings."""

    def __post_init__(self) -> None:
        # As plain floats, which load safely.
        vars(self).update(zip(self.__dataclass_fields__, self._checked(), strict=True))

    def _checked(self) -> tuple[float, ...]:
        raise NotImplementedError

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        raise NotImplementedError

    def weight(self, t: Scalar) -> Scalar:
        """`1 - decay` at update `t`, without the cancellation of that subtraction."""
        return self._weight(t.double() if isinstance(t, Tensor) else t, math_for(t))

    def __call__(self, t: Scalar) -> Scalar:
        return 1 - self.weight(t)


@dataclass(frozen=True)
class Capped(BuiltIn):
    decay: float = 0.999

    def _checked(self) -> tuple[float, ...]:
        return (checked_number("decay", self.decay, 0, 1),)


@dataclass(frozen=True)
class Tanh(TanhSettings, Capped):
    """T-ADEMA, as reconstructed: `min(decay, (1 + t) / (1 + warmup + t)) * tanh(t / tau)`."""


@dataclass(frozen=True)
class Adaptive(Capped):
    """ADEMA, reconstructed as TensorFlow's rule: `min(decay, (1 + t) / (10 + t))`."""

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        return on.at_least(9 / (10 + t), 1 - self.decay)


@dataclass(frozen=True)
class Constant(Capped):
    """The plain EMA: `decay` at every update."""

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        return 0 * t + (1 - self.decay)  # a tensor where `t` is one


@dataclass(frozen=True)
class InversePower(Capped):
    """The warm-up of timm and diffusers: `min(decay, 1 - (1 + t / inv_gamma) ** -power)`."""

    inv_gamma: float = 1.0
    power: float = 2 / 3

    def _checked(self) -> tuple[float, ...]:
        return (
            *super()._checked(),
            checked_number("inv_gamma", self.inv_gamma, 0, above=True),
            checked_number("power", self.power, 0, above=True),
        )

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        return on.at_least(on.exp(-self.power * on.log1p(t / self.inv_gamma)), 1 - self.decay)


@dataclass(frozen=True)
class HalfLife(BuiltIn):
    """The constant decay that halves a step's share of the average every `steps` updates."""

    steps: float

    def _checked(self) -> tuple[float, ...]:
        return (checked_number("steps", self.steps, 0, above=True),)

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        return 0 * t - math.expm1(-math.log(2) / self.steps)


@dataclass(frozen=True)
class Uniform(BuiltIn):
    """The plain mean of the weights at every update, as in SWA: `1 - 1 / t`."""

    def _checked(self) -> tuple[float, ...]:
        return ()

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        return 1 / on.at_least(t, 1)


@dataclass(frozen=True)
class BiasCorrected(Capped):
    """A constant decay in which the initial weights have no share, as with Adam's moments."""

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        if self.decay == 1:  # the limit of 0 / 0
            return 1 / on.at_least(t, 1)
        log_decay = math.log(self.decay) if self.decay else -math.inf
        # Rounding must not take the first weight past 1, which a kernel would refuse.
        return on.where(t > 1, (self.decay - 1) / on.expm1(on.at_least(t, 2) * log_decay), 1.0)


@dataclass(frozen=True)
class PowerFunction(BuiltIn):
    """The average of Karras et al. (arXiv:2312.02696): `(1 - 1 / t) ** (exponent + 1)`.

    `width` is the standard deviation of its weight profile, as a fraction of the run so far.
    """

    width: float = 0.1

    def _checked(self) -> tuple[float, ...]:
        return (checked_number("width", self.width, 1e-9, 12**-0.5),)  # the widest is uniform

    @classmethod
    def from_exponent(cls, exponent: float) -> "PowerFunction":
        """The schedule that weighs step `s` in proportion to `s ** exponent`."""
        g = checked_number("exponent", exponent, 0, 1e8)
        return cls(min(math.sqrt((g + 1) / (g + 3)) / (g + 2), 12**-0.5))

    @cached_property
    def exponent(self) -> float:
        """The paper's gamma."""
        g = 1 / self.width
        for _ in range(100):  # `from_exponent` rearranged; each round cuts a third off the error
            g = math.sqrt((g + 1) / (g + 3)) / self.width - 2
        return max(g, 0.0)

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        return on.where(
            t > 1, -on.expm1((self.exponent + 1) * on.log1p(-1 / on.at_least(t, 2))), 1.0
        )


@dataclass(frozen=True)
class Cosine(BuiltIn):
    """A teacher's momentum: `end + (start - end) * (1 + cos(pi * t / steps)) / 2`.

    The decay reaches `end` at update `steps`, and stays there.
    """

    start: float
    end: float
    steps: float

    def _checked(self) -> tuple[float, ...]:
        return (
            checked_number("start", self.start, 0, 1),
            checked_number("end", self.end, 0, 1),
            checked_number("steps", self.steps, 0, above=True),
        )

    def _weight(self, t: Scalar, on: Math) -> Scalar:
        # As a squared sine, which keeps its digits near the end and is exactly 0 from there on.
        left = on.sin(on.at_least(self.steps - t, 0) * (math.pi / 2 / self.steps)) ** 2
        return left * (1 - self.start) + (1 - left) * (1 - self.end)


# Checkpoints hold these names and the classes' field names, so neither may change.
BUILT_IN: dict[str, type[BuiltIn]] = {
    kind.__name__: kind
    for kind in (
        Tanh,
        Adaptive,
        Constant,
        InversePower,
        HalfLife,
        Uniform,
        BiasCorrected,
        PowerFunction,
        Cosine,
    )
}


def is_built_in(schedule: Schedule) -> bool:
    """A user's subclass is not: it may override anything."""
    return BUILT_IN.get(type(schedule).__name__) is type(schedule)


def as_schedule(decay: Any) -> Schedule:
    """A number stands for the Tanh schedule with that ceiling."""
    if isinstance(decay, type):
        raise TypeError(f"pass a schedule, not its class: write {decay.__name__}(...)")
    return decay if callable(decay) else Tanh(decay)


def decay_of(schedule: Schedule) -> float:
    decay = getattr(schedule, "decay", None) if is_built_in(schedule) else None
    if decay is None:
        raise AttributeError(f"{schedule!r} has no decay setting; use ema.schedule")
    return float(decay)


def with_decay(schedule: Any, decay: float | Schedule) -> Any:
    """The same schedule with another number, or else the schedule that is given."""
    if callable(decay):
        return decay
    decay_of(schedule)  # raises if there is none to replace
    return replace(schedule, decay=decay)


def weight_at(schedule: Any, t: int) -> float:
    """`1 - decay` of any schedule at update `t`, checked."""
    if is_built_in(schedule):
        return float(schedule.weight(t))
    return 1 - checked_decay(f"the schedule's decay at t={t}", schedule(t))


def checked_decay(name: str, decay: Any) -> float:
    if isinstance(decay, Tensor) and decay.numel() == 1:
        decay = decay.item()
    return checked_number(name, decay, 0, 1)


def weigher(schedule: Any) -> Callable[[int, Math], float]:
    """`weight_at` for one schedule, with the fewest calls."""
    return schedule._weight if is_built_in(schedule) else lambda t, on: weight_at(schedule, t)
