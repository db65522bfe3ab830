"""Counts the updates, and turns the count into the rate of each one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tadema_kernels.capture import is_capturing
from tadema_kernels.rate import COPY, SKIP, Rate
from tadema_kernels.scalars import checked_count

from .schedules import Schedule, is_built_in, weigher


@dataclass(frozen=True)
class Timing:
    """When the average moves, and by how much. The schedule's `t` counts from `start_after`."""

    schedule: Schedule
    start_after: int = 0
    every: int = 1
    sync_every: int | None = None

    def __post_init__(self) -> None:
        for name, low in (("start_after", 0), ("every", 1), ("sync_every", 1)):
            if name != "sync_every" or self.sync_every is not None:
                object.__setattr__(self, name, checked_count(name, getattr(self, name), low))
        if self.sync_every and self.sync_every % self.every:
            raise ValueError(
                f"sync_every={self.sync_every} must be a multiple of every={self.every}, or "
                "training steps that the average has not seen would be overwritten"
            )

    @cached_property
    def weigh(self) -> Callable[[int], float]:
        return weigher(self.schedule)


@dataclass(slots=True)
class Tick:
    """What one update does."""

    rate: Rate  # of the average towards the model
    sync: Rate  # of the model towards the average: all the way, or not at all
    step: int | Tensor  # the count afterwards


def _host_tick(timing: Timing, step: int) -> Tick:
    t = step - timing.start_after
    if t <= 0:
        return Tick(COPY, SKIP, step)
    if t % timing.every:
        return Tick(SKIP, SKIP, step)
    weight = timing.weigh(t)
    for skipped in range(t - timing.every + 1, t):
        weight += (1 - weight) * timing.weigh(skipped)
    syncs = timing.sync_every and t % timing.sync_every == 0
    return Tick(Rate(weight, 0, step), COPY if syncs else SKIP, step)


def _device_tick(timing: Timing, before: Tensor, skip: Tensor | None) -> Tick:
    """`_host_tick` without reading the count. A decay of 1 is what skips."""
    schedule: Any = timing.schedule
    goes = torch.ones_like(before, dtype=torch.bool) if skip is None else skip.reshape(()) == 0
    step = before + goes
    t = step - timing.start_after
    if timing.every == 1:
        decay = schedule(t)
    else:
        # Not prod(), which CUDA builds compile and load at first use: that would be in a capture.
        decay = schedule(t - torch.arange(timing.every, device=t.device)).cumprod(0)[-1]
        decay = torch.where(t % timing.every == 0, decay, 1.0)
    if timing.start_after:
        decay = torch.where(t > 0, decay, 0.0)
    sync = SKIP
    if timing.sync_every:
        sync = Rate(decay=(~(goes & (t > 0) & (t % timing.sync_every == 0))).float())
    return Tick(Rate(decay=torch.where(goes, decay, 1.0), device_step=step), sync, step)


def _keeps_host_free(shadow: Tensor) -> bool:
    """For an average on the CPU the host waits anyway, and skips more by knowing the count."""
    return not shadow.is_cpu


class Timeline:
    """The count stays on the host until only the device can know it: once a CUDA graph replays
    updates, or a gradient scaler skips them. From then on it is `_base + _added`.
    """

    # How often the count has been written, and how often that was not an update on the device.
    # Replays are in neither. A reader that must not wait can bound the count by them.
    writes = host_writes = 0

    def __init__(self, timing: Timing) -> None:
        self.timing = timing
        self._base = 0
        self._added: Tensor | None = None
        self._on_device = False

    @property
    def step(self) -> int:
        return self._base + (int(self._added) if self._on_device and self._added is not None else 0)

    @step.setter
    def step(self, step: int | Tensor) -> None:
        from_host = not isinstance(step, Tensor)
        self.writes += 1
        self.host_writes += from_host
        if self._added is not None and (self._on_device or not from_host):
            self._added.fill_(step - self._base)  # in place: a graph may hold its address
            self._on_device = True
        else:
            self._base = int(step)

    def unread_step(self) -> int | Tensor:
        """The present count, without waiting for it."""
        return self._base + (self._added if self._on_device and self._added is not None else 0)

    def reserve(self, device: torch.device) -> Tensor:
        """Makes the device's counter. Made during a capture, it would be zeroed by each replay."""
        if self._added is None or self._added.device != device:
            if is_capturing():
                raise RuntimeError("call update() once on this device before capturing a graph")
            with torch.inference_mode(False):
                if self._added is None:  # a copy from the host would wait for the device
                    self._added = torch.zeros((), dtype=torch.int64, device=device)
                self._added = self._added.to(device)
        return self._added

    def next(self, shadow: Tensor, skip: Tensor | None, capturing: bool) -> Tick:
        """The coming update, which does nothing if `skip` is nonzero. Assign its `step` when done.

        A count that leaves the host goes to the device of `shadow`.
        """
        if shadow.is_cuda:
            self.reserve(shadow.device)
        if self._on_device or capturing or skip is not None:
            if is_built_in(self.timing.schedule) and _keeps_host_free(shadow):
                skip = None if skip is None else skip.to(shadow.device)
                return _device_tick(self.timing, self._base + self.reserve(shadow.device), skip)
            if capturing:
                raise RuntimeError(
                    "a CUDA graph would freeze the decay of a plain callable; "
                    "use a schedule from tadema.schedules"
                )
            if skip is not None and skip.item():
                return Tick(SKIP, SKIP, self.step)
        return _host_tick(self.timing, (self.step if self._on_device else self._base) + 1)
