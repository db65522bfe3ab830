"""The count and the timing of an EMA, as attributes that can be assigned during a run."""

from dataclasses import replace
from functools import partial
from typing import Any

from tadema_kernels import checked_count

from .._weights.interrupts import Action, uninterrupted
from ..schedules import Schedule, as_schedule, decay_of, with_decay
from .average import Average, refuse_under_graph
from .clock import Clock, Timing
from .engine import Averager
from .partitions import refuse_writing_back


class Unsaid(int):
    """A default, as opposed to the same number in the user's script."""


ZERO, ONE = Unsaid(0), Unsaid(1)


def timing_property(name: str, meaning: str) -> Any:
    """A field of `Timing` that can be assigned, on an EMA or on every member of a group."""

    def assign(self: Any, value: Any) -> None:
        uninterrupted(*[ema._prepare_timing(name, value) for ema in self._members])

    return property(lambda self: getattr(self._members[0]._clock.timing, name), assign, doc=meaning)


def schedule_for(decay: float | Schedule, has_target: bool) -> Schedule:
    if has_target and not callable(decay):
        raise ValueError(
            "target needs an explicit schedule, since a number would warm up from a decay near 0: "
            "pass tadema.schedules.Constant(decay), or Tanh(decay) for the warm-up"
        )
    return as_schedule(decay)


class Timed(Averager):
    _average: Average
    _clock: Clock

    def _catch_up(self) -> None:
        """Brings the shadows up to date under the old settings."""
        raise NotImplementedError

    @property
    def _members(self) -> list["Timed"]:
        return [self]

    @property
    def step(self) -> int:
        """The number of updates so far. It may be assigned."""
        return self._clock.read()

    @step.setter
    def step(self, step: int) -> None:
        step = checked_count("step", step, 0)
        self._catch_up()
        self._clock.set(step)

    start_after = timing_property("start_after", "Until then the average is the live model.")
    every = timing_property("every", "The work is done on every k-th update.")
    sync_every = timing_property("sync_every", "How often the model is set to the average.")
    schedule = timing_property("schedule", "It may be assigned a schedule, or a Tanh ceiling.")

    @property
    def decay(self) -> float:
        """The schedule's `decay` setting. It may be assigned."""
        return decay_of(self.schedule)

    @decay.setter
    def decay(self, decay: float | Schedule) -> None:
        self.schedule = with_decay(self.schedule, decay)

    @property
    def last_decay(self) -> float | None:
        """The decay of the last update, before `every` compounds it. None before the first."""
        return self._clock.last_decay()

    def _prepare_timing(self, name: str, value: Any) -> Action:
        if name == "schedule":
            value = schedule_for(value, self._average.target is not None)
        timing = replace(self._clock.timing, **{name: value})
        self._check_timing(timing, f"assigning another {name}")
        self._catch_up()
        return partial(self._clock.set_timing, timing)

    def _check_timing(self, timing: Timing, change: str) -> None:
        if not self._average.is_whole and (self._average.target or timing.sync_every):
            raise ValueError("target and sync_every need the whole average; leave shard out")
        if timing.sync_every and self._average.partitions:
            refuse_writing_back()
        if self._clock.captured is not None and timing != self._clock.timing:
            refuse_under_graph(change)
