"""The EMA class."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import COPY, choice

from ._core.average import Average, Pairs, refuse_under_graph
from ._core.clock import Clock, Timing
from ._core.engine import Averager, Engine, refuse_inside_applied
from ._core.memory import Device, checked_device
from ._core.sharded import Piece, ShardedAverage
from ._model.pairing import pair_by_name
from ._model.selection import Include, Selection
from ._model.tensors import Model, ModelLink
from ._weights import checkpoint, export, shards
from ._weights.applied import Backup
from ._weights.copier import Copier
from ._weights.interrupts import Action, Swap, uninterrupted
from ._weights.lent import ShadowsView
from ._weights.receiver import Receiver
from .schedules import Schedule, as_schedule, is_built_in


def _schedule_for(decay: float | Schedule, has_target: bool) -> Schedule:
    if has_target and not callable(decay):
        raise ValueError(
            "target needs an explicit schedule, since a number would warm up from a decay near 0: "
            "pass tadema.schedules.Constant(decay), or Tanh(decay) for the warm-up"
        )
    return as_schedule(decay)


class EMA(Averager):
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
        if shard not in (False, None) and (target is not None or sync_every is not None):
            raise ValueError("target and sync_every need the whole average, which shard splits up")
        timing = Timing(schedule, start_after, every, sync_every)
        options = dtype, buffers, include, trainable_only, target, backend, device, shard
        self._assemble(model, timing, *options)
        plan = self._engine.link.current()
        plan.parts[0].launch(COPY)
        if target is not None:
            self._average.target.house(self._average, plan.pairs[0])

    def _assemble(
        self,
        model: Any,
        timing: Timing,
        dtype: torch.dtype | None,
        buffers: str,
        include: Include,
        trainable_only: bool,
        target: nn.Module | None,
        backend: str | None,
        device: Device,
        shard: Any,
    ) -> None:
        """It does not look at the model, which may be half unpickled."""
        self._model = model if isinstance(model, ModelLink) else ModelLink(model)
        self._clock = Clock(timing, lazy=target is None)
        parts = self._clock, Selection(buffers, include, trainable_only), dtype, backend, device
        average = Average(*parts) if shard in (False, None) else ShardedAverage(shard, *parts)
        if target is not None:
            average.target = Receiver(average, ModelLink(target), "the target", self._model, True)
        self._average, self._engine = average, Engine([average], self._model, backend)

    def __getstate__(self) -> dict[str, Any]:
        average: Any = self._average
        selection = average.selection if average.is_whole else average.filters
        options = {"dtype": average.dtype, "backend": average.backend, "device": average.device}
        options |= {**vars(selection), "target": average.target and average.target.model.model}
        options["shard"] = not average.is_whole and (average.group or True)
        state: dict[str, Any] = {"model": self._model.model, "options": options}
        state["checkpoint"] = checkpoint.encode(self.step, self._clock.timing, average.lend())
        state["callable"] = None if is_built_in(self.schedule) else self.schedule
        if not average.is_whole:  # the checkpoint then has this rank's pieces alone
            state["part"] = average.rank, average.shapes, list(map(tuple, average.pieces))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        step, timing, shadows = checkpoint.decode(state["checkpoint"], state["callable"])
        self._assemble(state["model"], timing, **state["options"])
        average: Any = self._average
        average.shadows, self._clock.count = dict(shadows), step
        if "part" in state:
            average.rank, average.shapes, pieces = state["part"]
            average.pieces = list(map(Piece._make, pieces))

    def __repr__(self) -> str:
        return f"EMA({self.schedule!r}, step={self.step})"

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._clock.read()

    @property
    def schedule(self) -> Schedule:
        """The decay schedule. It may be assigned, as a schedule or a Tanh ceiling."""
        return self._clock.timing.schedule

    @schedule.setter
    def schedule(self, decay: float | Schedule) -> None:
        schedule = _schedule_for(decay, self._average.target is not None)
        timing = replace(self._clock.timing, schedule=schedule)
        self._check_timing(timing, "assigning another schedule")
        self._clock.set_timing(timing)

    def _check_timing(self, timing: Timing, change: str) -> None:
        if self._clock.captured is not None and timing != self._clock.timing:
            refuse_under_graph(change)

    @property
    def shadows(self) -> Mapping[str, Tensor]:
        """The averaged tensors themselves, by name, in their own precision."""
        average = self._average
        self._catch_up()
        if not average.is_whole or average.selection.trainable_only:  # some may have thawed
            average = self._read()[0]
        return ShadowsView(average)

    @property
    def backend(self) -> str:
        """The name of the back end that updates the first shadow."""
        return choice.choose(self._average.backend, self._average.first.device)

    def _catch_up(self) -> None:
        """Before the start the average is the live model, which is copied only when needed."""
        average, start = self._average, self._clock.timing.start_after
        if start and self._clock.lazy and not average.applied and self.step < start:
            link = self._engine.link_of(average.source or self._model)[1]
            link.current().parts[0].launch(COPY)

    def _fit(self) -> Pairs:
        if self._average.lent:
            self._average.take_back()
        return self._engine.link.current().pairs[0]

    def _read(self) -> tuple[Average, Pairs]:
        """The whole average, paired with the EMA's own model."""
        self._catch_up()
        pairs = self._fit()
        if self._average.is_whole:
            return self._average, pairs
        average = self._average.whole(self._model.current())
        return average, average.fit(self._model.current())

    @cached_property
    def _receivers(self) -> weakref.WeakKeyDictionary[Any, Receiver]:
        return weakref.WeakKeyDictionary()

    def _receiver(self, average: Average, model: Model | None = None) -> Receiver:
        """Checked, and ready to write `average` into a model, by default the EMA's own."""
        # A gathered average and an iterable are temporary, and another module is not kept alive.
        lasts = average is self._average and (model is None or isinstance(model, nn.Module))
        key = self._model if model is None else model
        receiver = self._receivers.get(key) if lasts else None
        if receiver is None and model is None:
            receiver = Receiver(average, self._model, "the model")
        elif receiver is None:
            link = ModelLink(weakref.proxy(model) if lasts else model)  # type: ignore[arg-type]
            receiver = Receiver(average, link, "the destination", self._model)
        receiver.current()
        if lasts:
            self._receivers[key] = receiver
        return receiver

    @cached_property
    def _copiers(self) -> dict[str, Copier]:
        routes = {"the backup": "the model", "the model": "the backup"}
        routes |= {"the export": "the average", "the average": "the checkpoint"}
        return {
            into: Copier(self._average.backend, into, out_of) for into, out_of in routes.items()
        }

    def applied(self, backup_device: Device = None) -> Swap:
        """The model holds the average inside the block, and its live values again after it."""
        return Swap(partial(self._prepare_swap, backup_device))

    def _prepare_swap(self, backup_device: Device) -> tuple[Action, Action]:
        device, own = checked_device(backup_device, "the live weights"), self._average
        average, pairs = self._read()
        receiver, depth = self._receiver(average), own.applied
        copiers = self._copiers["the backup"], self._copiers["the model"]
        backup = Backup(self._model, pairs.model, pairs.places, device, copiers)

        def enter() -> None:
            own.applied = depth + 1
            receiver.write()

        def leave() -> None:
            own.applied = depth
            backup.restore()

        return enter, leave

    def copy_to(self, model: Model | None = None) -> None:
        """Overwrites the tracked tensors of `model`, by default the EMA's own, with the average."""
        if model is None or model is self._model.model:
            refuse_inside_applied(self._average, "copy_to() on the EMA's own model")
            model = None
        average = self._read()[0]
        uninterrupted(self._receiver(average, model).write)

    def averaged_state_dict(self, full: bool = False, device: Device = None) -> dict[str, Any]:
        """A copy of the plain model's state dict, with the average for every tracked tensor.

        With `full`, DTensors are gathered into plain tensors, and every rank must call it.
        """
        options = full, checked_device(device, "the export"), self._copiers["the export"]
        pairs = self._read()[1]
        state = export.raw_state(pairs)
        if export.exposes_tracked_tensors(pairs, state):
            return export.copy_state(pairs, state, *options)
        with self.applied():
            return export.copy_state(pairs, export.raw_state(pairs), *options)

    def _check_target(self) -> None:
        if self._average.target is not None:
            self._average.target.current()

    def _restart_at(self, step: int) -> None:
        """After the shadows have been overwritten."""
        if self._average.target is not None:
            self._average.target.current()
            self._average.target.write()
        self._clock.set(step)

    def reset(self) -> None:
        """Starts again from the model's present values, at step 0."""
        uninterrupted(self._prepare_reset())

    def _prepare_reset(self) -> Action:
        refuse_inside_applied(self._average, "reset()")
        self._fit()
        table = self._engine.link.built.parts[0]
        self._check_target()

        def commit() -> None:
            table.launch(COPY)
            self._average.source = None
            self._restart_at(0)

        return commit

    def to(self, device: Device) -> "EMA":
        """Keeps the average on `device`. With None it follows the model again, as at first."""
        place = checked_device(device)
        if self._clock.captured is not None:
            pairs = self._fit()  # if the model has moved, its graph has ended
            if place not in (
                None,
                pairs.shadows[0].device,
                pairs.model.tensor(pairs.places[0]).device,
            ):
                refuse_under_graph(f"moving the average to {device}")
        self._average.unlink()
        self._average.device = place
        self._fit()
        return self

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint. As with a module's, its tensors are the EMA's own and not copies."""
        state = checkpoint.encode(self.step, self._clock.timing, shards.for_the_saver(self.shadows))
        return checkpoint.lend(state, self._average, self._model)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the average, the step and the timing, or raises and changes nothing."""
        uninterrupted(self._prepare_load(state_dict))

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        average, copier = self._average, self._copiers["the average"]
        refuse_inside_applied(average, "load_state_dict()")
        step, timing, saved = checkpoint.decode(state_dict, self.schedule)
        shards.refuse_foreign_shards(saved.values(), average.shadows.values())
        self._check_timing(timing, "loading another schedule, start_after, every or sync_every")
        pairs = self._fit()
        self._check_target()
        model = pairs.model if average.is_whole else self._model.current()
        wanted, names = average.wanted(model, saved), list(saved)
        pair_by_name(wanted, dict(zip(names, count())), names, "the checkpoint")
        load = copier.prepare(list(wanted.values()), list(map(saved.get, wanted)), list(wanted))  # type: ignore[arg-type]
        checkpoint.check_count(state_dict)

        def commit() -> None:
            if wanted is average.shadows and not model.ties:
                load()
            else:  # a shadow may be new, a piece, or shared by names; each is written once
                now, sources = average.fit(model, adopt=wanted), average.sources(saved)
                copier.prepare(now.shadows, [sources[name] for name in now.names], now.names)()
            self._clock.set_timing(timing)
            self._restart_at(step)

        return commit
