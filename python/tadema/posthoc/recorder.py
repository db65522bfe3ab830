"""Takes snapshots of a group of averages as training runs."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from tadema_kernels import checked_count

from ..group import EMAGroup
from ..schedules import is_built_in
from . import snapshot
from .capture import capture
from .folder import listing, new_branch, path_of
from .profiles import Weighting
from .ranks import on_writer

_RESUME = "save recorder.state_dict() and resume with recorder.load_state_dict()"


def _recordable(group: EMAGroup) -> list[Weighting]:
    schedules = [member.schedule for member in group]
    if not all(map(is_built_in, schedules)):
        raise ValueError("a snapshot cannot describe a callable; record tadema.schedules only")
    if len(set(schedules)) < 2:
        raise ValueError(f"synthesis needs at least two different averages, not {schedules}")
    return [snapshot.decode_average(member.state_dict()) for member in group]


class Recorder:
    """Writes a snapshot of `group` into `folder` at the start, and then every `interval` updates.

    Under distributed training every rank makes the same calls, and rank 0 writes.
    """

    _step: int | Tensor  # the group's at the last call; a tensor if that did not read it
    _seen = (-1, -1)  # the clock's `jumps` and `count` at the last call

    def __init__(
        self, group: EMAGroup, folder: str | os.PathLike[str], interval: int = 1000
    ) -> None:
        if not isinstance(group, EMAGroup):
            raise TypeError(f"a Recorder takes an EMAGroup, not a {type(group).__name__}")
        self.group, self.folder = group, Path(folder).absolute()
        self.interval = checked_count("interval", interval, 1)
        self._follow({})
        on_writer(lambda: self.folder.mkdir(parents=True, exist_ok=True))
        step = self.group.step
        self._must_load = step > 0 and on_writer(lambda: bool(listing(self.folder)))
        if step == self._averages[0].start_after == 0:
            self.save()  # a constant decay never quite forgets the initial weights

    def _follow(self, history: snapshot.History) -> None:
        self._averages = _recordable(self.group)
        self._history = history
        self._note(self.group.step)
        self._branch: str | None = None
        self._must_load = False

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_averages", "_seen")}

    @cached_property
    def _averages(self) -> list[Weighting]:
        return _recordable(self.group)

    def _note(self, step: int | Tensor) -> None:
        clock = self.group[0]._clock
        self._step, self._seen = step, (clock.jumps, clock.count)

    def _is_due(self, step: int) -> bool:
        due = max(self._averages[0].start_after, step - step % self.interval)
        return self._last_saved < due <= step

    @property
    def _last_saved(self) -> int:
        return max(self._history.values(), default=-1)

    def _checked_step(self) -> int:
        """The group's step, if it is still on the run that the snapshots describe."""
        before, step = int(self._step), self.group.step
        if self._must_load:
            raise RuntimeError(
                f"{self.folder} holds snapshots, but not which of them led to step {step}: "
                f"{_RESUME}, or use an empty folder"
            )
        if not 0 <= step - before <= 1:
            raise RuntimeError(
                f"the group went from step {before} to {step} unseen: call record() after "
                f"every update, and {_RESUME}"
            )
        self._check_schedules()
        return step

    def _check_schedules(self) -> None:
        for member, average in zip(self.group, self._averages, strict=True):
            if member.schedule != average.schedule:
                raise RuntimeError(f"{average.schedule} was changed while it was being recorded")

    def record(self) -> None:
        """Call this after every update. It takes a snapshot if one is due."""
        clock, (jumps, count) = self.group[0]._clock, self._seen
        # Under a scaler only the device knows the step, but the clock's count is at least that.
        in_step = clock.jumps == jumps and clock.count - count <= 1 and clock.captured is None
        if in_step and not self._must_load and not self._is_due(clock.count):
            self._check_schedules()
            return self._note(clock.unread())
        step = self._checked_step()
        self._note(step)
        if self._is_due(step):
            self.save()

    def save(self) -> Path:
        """Takes a snapshot now, unless this step has one, and returns its path."""
        step = self._checked_step()
        self._note(step)
        if step != self._last_saved:
            contents = capture(list(self.group))
            branch = self._branch = self._branch or on_writer(lambda: new_branch(self.folder))
            path, history = path_of(self.folder, branch, step), {**self._history, branch: step}
            on_writer(lambda: snapshot.write(path, history, self._averages, contents))
            self._history = history
        return path_of(self.folder, [*self._history][-1], step)

    def state_dict(self) -> dict[str, Any]:
        """The group's checkpoint, with a note of the snapshots that led to it."""
        self._checked_step()
        # One string, since a distributed checkpoint loads only into keys that exist already.
        return {**self.group.state_dict(), "snapshots": json.dumps([*self._history.items()])}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the group. Snapshots taken after the checkpoint are kept, but not used."""
        if not isinstance(state_dict, Mapping) or "snapshots" not in state_dict:
            raise ValueError(f"the checkpoint does not list its 'snapshots': {_RESUME}")
        history = snapshot.decode_history(json.loads(state_dict["snapshots"]))
        self.group.load_state_dict({k: v for k, v in state_dict.items() if k != "snapshots"})
        branch, never_trained = self._branch, int(self._step) == 0
        self._follow(history)
        if branch and never_trained and branch not in history:  # no run began from those weights
            on_writer(lambda: path_of(self.folder, branch, 0).unlink(missing_ok=True))
