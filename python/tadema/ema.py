"""The EMA class."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import backends
from tadema_kernels.capture import is_capturing
from tadema_kernels.rate import COPY, SKIP, Rate

from . import checkpoint, export
from .backup import Backup
from .copying import Copier
from .driven import Driven
from .interrupts import Action, Swap, to_the_end
from .inventory import Inventory, Model
from .receiver import Receiver
from .schedules import Schedule, as_schedule
from .selection import Include, Selection
from .shadows import Binding, Device, Shadows, checked_device, refuse_under_graph
from .sharded import ShardedShadows
from .timeline import Tick, Timeline, Timing


def _nothing() -> None:
    pass


def _schedule_for(decay: float | Schedule, has_target: bool) -> Schedule:
    if has_target and not callable(decay):
        raise ValueError(
            "target needs an explicit schedule, since a number would warm up from a decay near 0: "
            "pass tadema.schedules.Constant(decay), or Tanh(decay) for the warm-up"
        )
    return as_schedule(decay)


class EMA(Driven):
    """A moving average of a model's weights, starting from their present values.

    Args:
        model: A module, or an iterable of tensors or of (name, tensor) pairs.
        decay: The ceiling of the Tanh schedule (0.999 by default), or a schedule.
        dtype: The dtype of the parameters' shadows. By default at least fp32.
        buffers: "average", "copy" or "ignore", for persistent buffers.
        include: Name patterns, or a function of a name, that select what is tracked.
        trainable_only: Track a parameter only from when it first requires a gradient.
        start_after: Until so many updates have passed, the average is the live model.
        every: Do the work on every k-th update, with the skipped decays compounded.
        target: A module that holds the average from now on, such as a teacher network.
        sync_every: Write the average into the live model every so many updates.
        backend: "cpu", "cuda", "triton" or "reference". By default the fastest that works.
        device: Where the average is kept, such as "cpu". By default it follows the model.
        shard: True, or a process group: each rank keeps its share of a replicated model's average.
    """

    def __init__(
        self,
        model: Model,
        decay: float | Schedule | None = None,
        *,
        dtype: torch.dtype | None = None,
        buffers: str = "average",
        include: Include = None,
        trainable_only: bool = False,
        start_after: int = 0,
        every: int = 1,
        target: nn.Module | None = None,
        sync_every: int | None = None,
        backend: str | None = None,
        device: Device = None,
        shard: Any = False,
    ) -> None:
        schedule = _schedule_for(0.999 if decay is None else decay, target is not None)
        self._timeline = Timeline(Timing(schedule, start_after, every, sync_every))
        self._backend, self._trainable_only = backend, trainable_only
        self._own = self._source = Inventory(model)  # `_source` was the last to be averaged
        selection = Selection(buffers, include, trainable_only)
        self._into_model = Copier(backend, "the model")
        self._applied = 0
        self._target = None
        self._shadows: Shadows | ShardedShadows
        if shard is False or shard is None:
            shadows = self._shadows = Shadows(self._own, selection, dtype, backend, device)
            if target is not None:
                self._target = Receiver(target, "the target", backend, spare_live=True)
                self._target.start(shadows, self._own)
        elif target is not None or sync_every is not None:
            raise ValueError("target and sync_every need the whole average, which shard splits up")
        else:
            self._shadows = ShardedShadows(self._own, selection, dtype, backend, device, shard)
        if self._shadows.first.is_cuda:
            self._timeline.reserve(self._shadows.first.device)

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._timeline.step

    @property
    def schedule(self) -> Schedule:
        """The decay schedule. It may be assigned, as a schedule or a Tanh ceiling."""
        return self._timeline.timing.schedule

    @schedule.setter
    def schedule(self, decay: float | Schedule) -> None:
        schedule = _schedule_for(decay, self._target is not None)
        timing = replace(self._timeline.timing, schedule=schedule)
        self._check_timing(timing, "assigning another schedule")
        self._timeline.timing = timing

    def _check_timing(self, timing: Timing, change: str) -> None:
        if self._shadows.captured is not None and timing != self._timeline.timing:
            refuse_under_graph(change)

    def release(self) -> None:
        """Frees it from its optimizer, and from CUDA graphs, which must not replay again."""
        super().release()
        if self._shadows.captured is not None:
            self._timeline.step = self.step  # a write that tells a recorder of unseen replays
            self._shadows.captured = None

    @property
    def shadows(self) -> Mapping[str, Tensor]:
        """The averaged tensors themselves, by name, in their own precision."""
        self._catch_up()
        if self._trainable_only:  # takes up what has been unfrozen since the last update
            self._bind()
        return MappingProxyType(self._shadows.gathered(self._own.current()).by_name)

    @property
    def backend(self) -> str:
        """The name of the back end that updates the first shadow."""
        return backends.choose(self._backend, self._shadows.first.device)

    def __repr__(self) -> str:
        return f"EMA({self.schedule!r}, step={self.step})"

    def _bind(self) -> Binding:
        self._own = self._own.current()
        return self._shadows.bind(self._own)

    def _read(self) -> tuple[Shadows, Binding]:
        """The whole average, paired with the EMA's own model."""
        self._catch_up()
        self._own = self._own.current()
        shadows = self._shadows.gathered(self._own)
        return shadows, shadows.bind(self._own)

    def _catch_up(self) -> None:
        """Before the start the average is the live model, which is copied only when needed."""
        start = self._timeline.timing.start_after
        if start and not self._applied and not self._target and self.step < start:
            self._shadows.bind(self._source.current()).run(COPY)

    def _prepare_feed(self, binding: Binding | None) -> Callable[[], None]:
        """Checks the target, if any, and returns the function that writes the average into it."""
        if self._target is None or binding is None:
            return _nothing
        return self._target.prepare(self._shadows.gathered(binding.inventory), binding)

    def _refuse_inside_applied(self, action: str) -> None:
        if self._applied:
            raise RuntimeError(
                f"{action} inside applied() is refused: the model holds the average there, and "
                "gets its live weights back when the block ends"
            )

    def _update(self, skip: Tensor | None, model: Model | None = None) -> None:
        tick, rate = self._begin(skip)
        if not rate.weight and rate.skips and tick.sync.skips:
            return self._finish(tick, self._own if model is None else self._look_at(model))
        source = self._look_at(model)
        if self._target is None and tick.sync is SKIP and self._shadows.repeat(source, rate):
            self._timeline.step, self._source = tick.step, source
            return
        binding = self._shadows.bind(source)
        feed = self._prepare_feed(binding)
        binding.run(rate)
        self._finish(tick, source, binding, feed)

    # An update is these three, with the launch before the last. JointUpdate calls them too.

    def _look_at(self, model: Model | None) -> Inventory:
        if model is None or model is self._own.model:
            self._own = self._own.current()
            return self._own
        return self._source.for_model(model)

    def _begin(self, skip: Tensor | None) -> tuple[Tick, Rate]:
        """The coming update, and the rate to launch it with. Changes nothing."""
        if self._applied:
            self._refuse_inside_applied("an update")
        if capturing := is_capturing():
            self._shadows.check_capturable()
        tick = self._timeline.next(self._shadows.first, skip, capturing)
        # Before the start, `_catch_up` makes the copy if anyone asks for it.
        if tick.rate is COPY and tick.step < self._timeline.timing.start_after and not self._target:
            return tick, SKIP
        return tick, tick.rate

    def _finish(
        self,
        tick: Tick,
        source: Inventory,
        binding: Binding | None = None,
        feed: Callable[[], None] = _nothing,
    ) -> None:
        feed()
        if is_capturing():
            self._shadows.captured = source.model
        if binding is not None:
            if binding.shadows[0].is_cuda:  # it may only just have followed the model there
                self._timeline.reserve(binding.shadows[0].device)
            if not tick.sync.skips:
                return to_the_end(partial(self._sync, tick, source, binding))
        self._timeline.step, self._source = tick.step, source

    def _write_into_model(self, binding: Binding, rate: Rate = COPY) -> None:
        self._into_model(binding.live, binding.shadows, binding.names, rate)
        binding.inventory.forget_derived()

    def _sync(self, tick: Tick, source: Inventory, binding: Binding) -> None:
        self._write_into_model(binding, tick.sync)
        self._timeline.step, self._source = tick.step, source

    def applied(self, backup_device: Device = None) -> Swap:
        """The model holds the average inside the block, and its live values again after it."""
        return Swap(partial(self._prepare_swap, backup_device))

    def _prepare_swap(self, backup_device: Device) -> tuple[Action, Action]:
        _, binding = self._read()
        backup = Backup(binding, backup_device, self._backend)
        depth = self._applied

        def enter() -> None:
            self._applied = depth + 1
            self._write_into_model(binding)

        def leave() -> None:
            self._applied = depth
            backup.restore()

        return enter, leave

    def copy_to(self, model: Model | None = None) -> None:
        """Overwrites the tracked tensors of `model`, by default the EMA's own, with the average."""
        if model is None or model is self._own.model:
            self._refuse_inside_applied("copy_to() on the EMA's own model")
            return to_the_end(partial(self._write_into_model, self._read()[1]))
        receiver = Receiver(model, "the destination", self._backend, spare_live=False)
        to_the_end(receiver.prepare(*self._read()))

    def averaged_state_dict(self, full: bool = False, device: Device = None) -> dict[str, Any]:
        """A copy of the plain model's state dict, with the average for every tracked tensor.

        With `full`, DTensors are gathered into plain tensors, and every rank must call it.
        """
        _, binding = self._read()
        state = export.raw_state(binding)
        if export.exposes_tracked_tensors(binding, state):
            return export.copy_state(binding, state, full, device, self._backend)
        with self.applied():
            return export.copy_state(
                binding, export.raw_state(binding), full, device, self._backend
            )

    def reset(self) -> None:
        """Starts again from the model's present values, at step 0."""
        self._refuse_inside_applied("reset()")
        binding = self._bind()
        feed = self._prepare_feed(binding)

        def commit() -> None:
            binding.run(COPY)
            feed()
            self._timeline.step, self._source = 0, self._own

        to_the_end(commit)

    def to(self, device: Device) -> "EMA":
        """Keeps the average on `device`. With None it follows the model again, as at first."""
        if self._shadows.captured is not None:
            binding = self._bind()  # if the model has moved, its graph has ended
            places = (None, binding.shadows[0].device, binding.live[0].device)
            if checked_device(device) not in places:
                refuse_under_graph(f"moving the average to {device}")
        self._shadows.move(device)
        self._bind()
        return self

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint. As with a module's, its tensors are the EMA's own and not copies."""
        return checkpoint.encode(self.step, self._timeline.timing, self.shadows)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the average, the step and the timing, or raises and changes nothing."""
        to_the_end(self._prepare_load(state_dict))

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        self._refuse_inside_applied("load_state_dict()")
        step, timing, saved = checkpoint.decode(state_dict, self.schedule)
        self._check_timing(timing, "loading another schedule, start_after, every or sync_every")
        self._prepare_feed(self._bind())
        load = self._shadows.prepare_load(self._own, saved)
        checkpoint.check_count(state_dict)

        def commit() -> None:
            load()
            self._prepare_feed(self._bind())()
            self._timeline.timing, self._timeline.step = timing, step

        return commit
