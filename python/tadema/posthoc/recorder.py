"""Takes snapshots of a group of averages as training runs."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tadema_kernels import checked_count

from .._core.profiles import Weighting
from .._disk.files import clear_killed_writes
from .._model.selection import Filter, Include, checked_filter
from .._weights.checkpoint import decode_group
from ..group import EMAGroup
from ..schedules import is_built_in, weight_at
from . import snapshot
from .capture import capture
from .folder import listing, new_branch, path_of
from .ranks import Ranks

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

    Under distributed training rank 0 writes. If anything is sharded, every rank makes the calls.

    Args:
        group: At least two averages with different built-in schedules.
        folder: Where the snapshots go. It is made if it is missing.
        interval: The number of updates between two snapshots.
        exclude: Name patterns, or a function of a name, to leave out of the snapshots, such as a
            frozen backbone. A synthesis then loads with `strict=False`.
    """

    _exclude: Filter = None
    _step: int | Tensor  # the group's at the last call; a tensor if that did not read it
    _seen = (-1, -1)  # the clock's `jumps` and `count` at the last call
    _restarts = 0  # the clock's, when the run that the snapshots describe began

    def __init__(
        self,
        group: EMAGroup,
        folder: str | os.PathLike[str],
        interval: int = 1000,
        *,
        exclude: Include = None,
    ) -> None:
        if not isinstance(group, EMAGroup):
            raise TypeError(f"a Recorder takes an EMAGroup, not a {type(group).__name__}")
        self.group, self.folder = group, Path(folder).absolute()
        self.interval = checked_count("interval", interval, 1)
        self._exclude = checked_filter("exclude", exclude)
        self._follow({})
        step = self.group.step
        self._must_load = self._ranks.on_writer("open", self._open_folder) and step > 0
        if step == self._averages[0].start_after == 0:
            self.save()  # a constant decay never quite forgets the initial weights

    def _open_folder(self) -> bool:
        """Returns whether it holds snapshots."""
        self.folder.mkdir(parents=True, exist_ok=True)
        clear_killed_writes(self.folder)
        return bool(listing(self.folder))

    def _follow(self, history: snapshot.History) -> None:
        self._averages = _recordable(self.group)
        self._history, self._restarts = history, self.group[0]._clock.restarts
        self._note(self.group.step)
        self._branch: str | None = None
        self._must_load = False

    def __getstate__(self) -> dict[str, Any]:
        of_this_process = "_averages", "_seen", "_restarts", "_ranks"
        return {k: v for k, v in vars(self).items() if k not in of_this_process}

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks()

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
        if before == 0 and self._restarts != self.group[0]._clock.restarts:
            self._discard_start(self._branch)
            self._follow({})
        return step

    def _discard_start(self, branch: str | None) -> None:
        """For initial weights that were replaced before any run began from them."""
        if branch and self._ranks.writes:
            with suppress(OSError):  # synthesis does not use the file
                path_of(self.folder, branch, 0).unlink()

    def _check_schedules(self) -> None:
        for member, average in zip(self.group, self._averages, strict=True):
            clock, timing = member._clock, member._clock.timing
            if any(getattr(timing, key) != value for key, value in vars(average).items()):
                raise RuntimeError(
                    f"{average} was changed while it was being recorded, and snapshots cannot "
                    "describe that; restore the settings, or start a new group and Recorder"
                )
            used, t = None if clock.on_device else clock.past[0], clock.count - timing.start_after
            if used is not None and t > 0 and used != weight_at(timing.schedule, t):
                raise RuntimeError(
                    f"update {clock.count} did not take its decay from {timing.schedule}, and "
                    "snapshots cannot describe that; do not pass decay= to a recorded group"
                )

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
        # The run may have been resumed into another folder, or the file deleted.
        if not self._ranks.on_writer(f"find/{step}", partial(self._has_snapshot, step)):
            contents = capture(list(self.group), self._ranks.writes, self._exclude)
            self._history = self._ranks.on_writer(
                f"write/{step}", partial(self._write, step, contents)
            )
            self._branch = [*self._history][-1]
        return path_of(self.folder, [*self._history][-1], step)

    def _has_snapshot(self, step: int) -> bool:
        return (
            step == self._last_saved and path_of(self.folder, [*self._history][-1], step).exists()
        )

    def _write(self, step: int, contents: snapshot.Contents) -> snapshot.History:
        self.folder.mkdir(parents=True, exist_ok=True)
        branch = self._branch or new_branch(self.folder)
        history = {**self._history, branch: step}
        snapshot.write(path_of(self.folder, branch, step), history, self._averages, contents)
        return history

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
        # The earlier snapshots hold these, whatever settings the group has now.
        self._averages = list(
            map(snapshot.decode_average, decode_group(state_dict, len(self.group)))
        )
        if never_trained and branch not in history:
            self._discard_start(branch)
