"""Counts the updates, and turns the count and the schedule into the weight of each one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import COPY, Rate, checked_count, is_capturing, math_for

from ..schedules import Schedule, is_built_in, weigher

_ON_NUMBERS = math_for(0)
_HEADER = 3  # the words of a device's clock before its decays; see tadema_kernels/tick.py
_WINDOW = 1024  # decays worked out at a time, which takes some 25 launches


@dataclass(frozen=True)
class Timing:
    """When the average moves, and by how much. The schedule's `t` counts from `start_after`."""

    schedule: Schedule
    start_after: int = 0
    every: int = 1
    sync_every: int | None = None

    def __post_init__(self) -> None:
        vars(self)["start_after"] = checked_count("start_after", self.start_after, 0)
        vars(self)["every"] = checked_count("every", self.every, 1)
        if self.sync_every is not None:
            vars(self)["sync_every"] = checked_count("sync_every", self.sync_every, 1)
            if self.sync_every % self.every:
                raise ValueError(
                    f"sync_every={self.sync_every} must be a multiple of every={self.every}, or "
                    "training steps that the average has not seen would be overwritten"
                )


class Clock:
    """The count stays on the host until only the device can know it: once a CUDA graph replays
    updates, or a gradient scaler skips them. `count` is then an upper bound, but for replays.

    Before `start_after` a `lazy` clock skips, and leaves the copy to whoever reads the average.
    """

    def __init__(self, timing: Timing, lazy: bool) -> None:
        self.count, self.lazy = 0, lazy
        self.on_device = False
        self.captured: Any = None  # the model whose update a CUDA graph replays
        self.jumps = 0  # how often `count` has been set
        self.restarts = 0  # how often by a reset or a load
        self._base = 0  # with the count on the device, what that adds to
        self._words: Any = None
        self.set_timing(timing)

    def set_timing(self, timing: Timing) -> None:
        self.timing, self._weigh = timing, weigher(timing.schedule)
        self._decays_left = 0

    def weight(self) -> float:
        """1 - decay of the coming update, with the count on the host."""
        timing = self.timing
        t = self.count + 1 - timing.start_after
        if t <= 0:
            return 0.0 if t and self.lazy else 1.0
        if timing.every == 1:
            return self._weigh(t, _ON_NUMBERS)
        if t % timing.every:
            return 0.0
        weight = self._weigh(t, _ON_NUMBERS)
        for skipped in range(t - timing.every + 1, t):
            weight += (1 - weight) * self._weigh(skipped, _ON_NUMBERS)
        return weight

    def sync_rate(self, skip: Tensor | None = None) -> Rate | None:
        """Of the model towards the average: for the coming update, or on a device for the last."""
        period: Any = self.timing.sync_every
        t = (self.unread() if self.on_device else self.count + 1) - self.timing.start_after
        due: Any = (t > 0) & (t % period == 0)
        if not self.on_device:
            return COPY if due else None
        due = due if skip is None else due & (skip.to(due.device).reshape(()) == 0)
        return Rate((), decay=(~due).float())

    def unread(self) -> Any:
        """The count, as a tensor if it is on the device."""
        return self._base + self._words[0] if self.on_device else self.count

    def read(self) -> int:
        if self.on_device:
            self.count, self.jumps = self._base + int(self._words[0]), self.jumps + 1
        return self.count

    def set(self, count: int) -> None:
        if self.on_device:
            self._words[0].fill_(count - self._base)  # in place: a graph may hold its address
        self.count, self.jumps, self._decays_left = count, self.jumps + 1, 0
        self.restarts += 1

    def can_count_on(self, device: torch.device) -> bool:
        """For an average on the CPU the host waits anyway, and skips more by knowing the count."""
        return device.type != "cpu" and is_built_in(self.timing.schedule)

    def to_host(self) -> None:
        if self.on_device:
            self.count, self.on_device = self.read(), False
            self._words[0].zero_()

    def reserve(self, device: torch.device) -> None:
        """Makes the device's clock. Made during a capture, it would be zeroed by each replay."""
        if self._words is None or self._words.device != device:
            if is_capturing():
                raise RuntimeError("call update() once on this device before capturing a graph")
            self.to_host()
            with torch.inference_mode(False):
                self._words = torch.zeros(_HEADER + _WINDOW, dtype=torch.float64, device=device)

    def wind(self, device: torch.device, capturing: bool) -> Tensor:
        """The device's clock, holding the decay of the coming update. It must be ticked next."""
        self.reserve(device)
        if not self.on_device:
            self._base, self.on_device, self._decays_left = self.count, True, 0
        # The host cannot count replays, so each works out its own decay.
        replayed = capturing or self.captured is not None
        if replayed or not self._decays_left:
            self._decays_left = (
                1 if replayed else min(_WINDOW, 64 * _WINDOW // self.timing.every + 1)
            )
            self._fill(self._decays_left)
        self._decays_left -= 1
        return self._words  # type: ignore[no-any-return]

    def _fill(self, size: int) -> None:
        """`weight` for the next updates, as decays, without reading the count."""
        timing, words = self.timing, self._words
        schedule: Any = timing.schedule
        first = self._base + 1 - timing.start_after
        t = words[0] + torch.arange(first, first + size, device=words.device)
        if timing.every == 1:
            decays = schedule(t)
        else:
            steps = t[:, None] - torch.arange(timing.every, device=t.device)
            # Not prod(), which CUDA builds compile and load at first use: that may be in a capture.
            decays = torch.where(t % timing.every == 0, schedule(steps).cumprod(1)[:, -1], 1.0)
        words[_HEADER : _HEADER + size] = torch.where(t > 0, decays, 0.0)
        words[1] = words[0]
        words[2].fill_(self._base)
