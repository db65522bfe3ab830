"""The originals' step counts: read without a sync, and turned into decays and rounding keys."""

from typing import Any

from torch import Tensor

from tadema_kernels.capture import is_capturing
from tadema_kernels.rate import Rate, scramble
from tadema_kernels.scalars import checked_number

from ..schedules import Schedule, as_schedule, weight_at


def optional_schedule(schedule: Schedule | float | None) -> Schedule | None:
    return None if schedule is None else as_schedule(schedule)


def scheduled_decay(schedule: Schedule, t: int) -> float:
    """Until `t` reaches 1 the average is the live model."""
    return 1 - weight_at(schedule, t) if t > 0 else 0.0


def weight_of(decay: Any) -> float:
    if isinstance(decay, Tensor) and decay.numel() == 1:
        decay = decay.item()
    return 1 - checked_number("decay", decay, 0, 1)


class Mirror:
    """The host's copy of a 0-d buffer, so that one on a GPU is read only after others wrote it."""

    def __init__(self) -> None:
        self._known: tuple[Tensor, int, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Mirror, ()

    def _remember(self, buffer: Tensor, value: int) -> None:
        # On the CPU a read is free, and also sees writes through `.data`, which leave no version.
        direct = buffer.is_cpu or buffer.is_inference()
        self._known = None if direct else (buffer, buffer._version, value)

    def read(self, buffer: Tensor) -> int:
        if is_capturing():
            raise RuntimeError("a CUDA graph would freeze the count of updates; use tadema.EMA")
        known = self._known
        if known is not None and known[0] is buffer and known[1] == buffer._version:
            return known[2]
        value = int(buffer.item())
        self._remember(buffer, value)
        return value

    def write(self, buffer: Tensor, value: int) -> None:
        buffer.fill_(value)
        self._remember(buffer, value)


class Rates:
    """Keys the rounding by the caller's step, so that a resumed run repeats.

    Callers may give no step, or the same one again. The bits must change then too.
    """

    def __init__(self) -> None:
        self._highest = 0
        self._repeats = 0

    def next(self, weight: float, step: int | None, seed: int = 0) -> Rate:
        if step is not None and step > self._highest:
            self._highest, self._repeats = step, 0
        else:
            self._repeats += 1
        return Rate(weight, seed ^ scramble(self._repeats), step or 0)
