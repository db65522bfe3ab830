"""Counts the updates, and turns the count and the schedule into the weight of each one."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tadema_kernels import COPY, Rate, checked_count, is_capturing, math_for

from ..schedules import Schedule, is_built_in, weigher

_ON_NUMBERS = math_for(0)
_HEADER = 3  # the words of a device's clock before its decays; see tadema_kernels/tick.py
_WINDOW = 1024  # decays worked out at a time, which takes some 25 launches
# With every="auto" a pass is made once the skipped weights reach this. It is also the most by
# which the average lags, as a share of its distance from the model.
AUTO_WEIGHT = 0.01

Every = int | Literal["auto"]


@dataclass(frozen=True)
class Timing:
    """When the average moves, and by how much. The schedule's `t` counts from `start_after`."""

    schedule: Schedule
    start_after: int = 0
    every: Every = 1
    sync_every: int | None = None

    def __post_init__(self) -> None:
        vars(self)["start_after"] = checked_count("start_after", self.start_after, 0)
        if not isinstance(self.every, str):
            vars(self)["every"] = checked_count("every", self.every, 1)
        elif self.every != "auto":
            raise ValueError(f'every must be a whole number or "auto", not {self.every!r}')
        if self.sync_every is not None:
            vars(self)["sync_every"] = checked_count("sync_every", self.sync_every, 1)
            if self.every != "auto" and self.sync_every % self.every:
                raise ValueError(
                    f"sync_every={self.sync_every} must be a multiple of every={self.every}, or "
                    "training steps that the average has not seen would be overwritten"
                )

    def split(self, t: int, skipped: float, own: float) -> tuple[float, float]:
        """The weight that update `t` applies, and the weight that it leaves to a later one."""
        total = skipped + (1 - skipped) * own
        if self.every != "auto":
            is_due = t % self.every == 0
        else:
            is_due = total >= AUTO_WEIGHT or t % (self.sync_every or t + 1) == 0
        return (total, 0.0) if is_due else (0.0, total)

    def skipped_at(self, count: int, since: int, skipped: float) -> float:
        """The weight that waits for a pass at step `count`, if `skipped` did at step `since`."""
        t, first = count - self.start_after, since - self.start_after
        last_pass = 0 if self.every == "auto" else max(0, t - t % self.every)
        if first < last_pass:
            first, skipped = last_pass, 0.0
        weigh = weigher(self.schedule)
        for later in range(first + 1, t + 1):
            skipped = self.split(later, skipped, weigh(later, _ON_NUMBERS))[1]
        return skipped

    def implied_skipped(self, count: int) -> float:
        """The weight that waits at step `count`, if this timing has always held."""
        return 0.0 if self.every == "auto" else self.skipped_at(count, 0, 0.0)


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
        # The last update's own weight, if it is known, and the weight that waits for a pass.
        self.past: tuple[float | None, float] = None, 0.0
        self.coming: tuple[float | None, float] = self.past  # the same, after the coming one
        # The device's count when the host last knew it, and the `past` that it had.
        self._known: tuple[int, tuple[float | None, float]] = 0, self.past
        self._carried = 0, 0.0  # the last two words of the device's clock; see `_carry`
        self.set_timing(timing)

    def set_timing(self, timing: Timing) -> None:
        self.read()  # what has been skipped so far, under the old timing
        self.timing, self._weigh = timing, weigher(timing.schedule)
        self._decays_left = 0
        self._carry()

    def weight(self, decay: float | None = None) -> float:
        """What the coming update applies, with the count on the host. `decay` is the user's own."""
        timing = self.timing
        t = self.count + 1 - timing.start_after
        if t <= 0:
            self.coming = 1.0, 0.0
            return 0.0 if t and self.lazy else 1.0
        weight = own = self._weigh(t, _ON_NUMBERS) if decay is None else 1 - decay
        skipped = self.past[1]
        if skipped or timing.every != 1:
            weight, skipped = timing.split(t, skipped, own)
        self.coming = own, skipped
        return weight

    def skipped_to_save(self) -> float | None:
        """None where the count and the timing imply it."""
        implied = self.timing.implied_skipped(self.read())
        return None if self.past[1] == implied else self.past[1]

    def last_decay(self) -> float | None:
        """Of the last update alone, without those that were compounded into it."""
        t, own = self.read() - self.timing.start_after, self.past[0]
        if own is None and self.count:  # it was made on the device, or before a load
            own = self._weigh(t, _ON_NUMBERS) if t > 0 else 1.0
        return None if own is None else 1 - own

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
            since, past = self._known
            if self.count != since:
                past = None, self.timing.skipped_at(self.count, since, past[1])
            self.past, self._known = past, (self.count, past)
        return self.count

    def set(self, count: int, skipped: float | None = None) -> None:
        """Without `skipped`, the weight that waits for a pass goes on waiting."""
        if skipped is None:
            self.read()
            skipped = self.past[1]
        if self.on_device:
            self._words[0].fill_(count - self._base)  # in place: a graph may hold its address
        self.count, self.jumps, self._decays_left = count, self.jumps + 1, 0
        self.restarts += 1
        self.past = None, skipped
        self._known = count, self.past
        self._carry()

    def _carry(self) -> None:
        """Gives the device the `t` and the decay of the next pass, if the timing does not imply
        that decay: after a change of a setting or of the count, or a decay of the user's own.
        """
        timing, count, skipped = self.timing, self.count, self.past[1]
        if self._words is None or timing.every == "auto" or not is_built_in(timing.schedule):
            return
        t, carried = count - timing.start_after, (0, 0.0)
        if t >= 0 and skipped != timing.implied_skipped(count):
            due = t - t % timing.every + timing.every
            skipped = timing.skipped_at(timing.start_after + due - 1, count, skipped)
            carried = due, 1 - timing.split(due, skipped, self._weigh(due, _ON_NUMBERS))[0]
        elif self._carried[0] <= t:  # that pass has been made
            return
        if carried != self._carried:
            if is_capturing():  # each replay would write it again, even after a load
                raise RuntimeError(
                    "a weight from update(decay=...) still waits for its pass; go on updating "
                    "until that is made before capturing a graph"
                )
            self._words[-2].fill_(carried[0])
            self._words[-1].fill_(carried[1])
            self._carried = carried

    def can_count_on(self, device: torch.device) -> bool:
        """On the CPU the host skips more by knowing the count. Other devices may lack float64."""
        return device.type == "cuda" and is_built_in(self.timing.schedule)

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
                self._words = torch.zeros(_HEADER + _WINDOW + 2, dtype=torch.float64, device=device)
            self._carried = 0, 0.0
            self._carry()

    def wind(self, device: torch.device, capturing: bool) -> Tensor:
        """The device's clock, holding the decay of the coming update. It must be ticked next."""
        self.reserve(device)
        if not self.on_device:
            self._carry()
            self._base, self.on_device, self._decays_left = self.count, True, 0
            self._known = self.count, self.past
        # The host cannot count replays, so each works out its own decay.
        replayed = capturing or self.captured is not None
        if replayed or not self._decays_left:
            if (every := self.timing.every) == "auto":
                self._decays_left = _WINDOW
                self._plan_ahead()
            else:
                self._decays_left = 1 if replayed else min(_WINDOW, 64 * _WINDOW // every + 1)
                self._fill(self._decays_left, every)
            self._words[1] = self._words[0]
            self._words[2].fill_(self._base)
        self._decays_left -= 1
        return self._words  # type: ignore[no-any-return]

    def _plan_ahead(self) -> None:
        """Each automatic pass depends on the one before, so the host reads the count for them."""
        first, decays = self.read() + 1 - self.timing.start_after, []
        skipped = self.past[1]
        for t in range(first, first + _WINDOW):
            own = self._weigh(t, _ON_NUMBERS) if t > 0 else None
            weight, skipped = (1.0, 0.0) if own is None else self.timing.split(t, skipped, own)
            decays.append(1 - weight)
        self._words[_HEADER:-2] = torch.tensor(decays, dtype=torch.float64, device="cpu")

    def _fill(self, size: int, every: int) -> None:
        """`weight` for the next updates, as decays, without reading the count."""
        timing, words = self.timing, self._words
        schedule: Any = timing.schedule
        first = self._base + 1 - timing.start_after
        t = words[0] + torch.arange(first, first + size, device=words.device)
        if every == 1:
            decays = schedule(t)
        else:
            steps = t[:, None] - torch.arange(every, device=t.device)
            # Not prod(), which CUDA builds compile and load at first use: that may be in a capture.
            decays = torch.where(t % every == 0, schedule(steps).cumprod(1)[:, -1], 1.0)
        decays = torch.where(t == words[-2], words[-1], decays)
        words[_HEADER : _HEADER + size] = torch.where(t > 0, decays, 0.0)
