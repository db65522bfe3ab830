"""The EMA class."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import COPY, checked_count, choice, tensors_in

from ._core.average import Average, Pairs, refuse_under_graph
from ._core.clock import Clock, Timing
from ._core.engine import Averager, Engine, refuse_inside_applied
from ._core.memory import Device, checked_device
from ._core.partitions import refuse_under_zero, refuse_writing_back
from ._core.sharded import Piece, ShardedAverage
from ._model.selection import Include, Selection
from ._model.tensors import Model, ModelLink
from ._weights import checkpoint, export, foreign, partitioned, shards
from ._weights.backup import Backup
from ._weights.blocks import OPEN, Block, refuse_inside
from ._weights.copier import Cloner, Copier
from ._weights.interrupts import Action, Swap, uninterrupted
from ._weights.lent import ShadowsView
from ._weights.loading import prepare_load
from ._weights.receiver import Receiver, copy_frozen
from ._weights.restart import prepare_restart, restart_at
from ._weights.target import Target
from .schedules import Schedule, as_schedule, decay_of, is_built_in, with_decay


class _Unsaid(int):
    """A default, as opposed to the same number in the user's script."""


_ZERO, _ONE = _Unsaid(0), _Unsaid(1)


def timing_property(name: str, meaning: str) -> Any:
    """A field of `Timing` that can be assigned, on an EMA or on every member of a group."""

    def assign(self: Any, value: Any) -> None:
        uninterrupted(*[ema._prepare_timing(name, value) for ema in self._members])

    return property(lambda self: getattr(self._members[0]._clock.timing, name), assign, doc=meaning)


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
        trainable_only: By default a frozen parameter is tracked only from when it trains, unless
            all are frozen. False tracks all, and True insists that some train.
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
        trainable_only: bool | None = None,
        start_after: int = _ZERO,
        every: int = _ONE,
        target: nn.Module | None = None,
        sync_every: int | None = None,
        backend: str | None = None,
        device: Device = None,
        shard: Any = False,
    ) -> None:
        schedule = _schedule_for(0.999 if decay is None else decay, target is not None)
        timing = Timing(schedule, start_after, every, sync_every)
        options = dtype, buffers, include, trainable_only, target, backend, device, shard
        self._assemble(model, timing, *options)
        self._check_timing(timing, "")
        # What the script says, and what the run was first built with: see `load_state_dict`.
        said = decay is not None, type(start_after) is not _Unsaid, type(every) is not _Unsaid
        self._given = dict(compress(vars(timing).items(), (*said, sync_every is not None)))
        self._start = checkpoint.encode_timing(timing)
        self._engine.link.current().parts[0].launch(COPY)
        if target is not None:
            self._average.target.house(self._average)

    def _assemble(
        self,
        model: Any,
        timing: Timing,
        dtype: torch.dtype | None,
        buffers: str,
        include: Include,
        trainable_only: bool | None,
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
            average.target = Target(average, target, self._model)
        self._average, self._engine = average, Engine([average], self._model, backend)

    def __getstate__(self) -> dict[str, Any]:
        average: Any = self._average
        refuse_inside_applied(average, self._model, "pickling or copying the EMA")
        if average.partitions:
            refuse_under_zero("pickling or copying the EMA", "save ema.state_dict()")
        options = {"dtype": average.dtype, "backend": average.backend, "device": average.device}
        options |= {
            **average.filters.options(),
            "target": average.target and average.target.model.model,
        }
        options["shard"] = not average.is_whole and (average.group or True)
        state: dict[str, Any] = {"model": self._model.model, "options": options}
        state["checkpoint"] = checkpoint.encode(self.step, self._clock.timing, average.lend())
        state["callable"] = None if is_built_in(self.schedule) else self.schedule
        state |= {"given": self._given, "start": self._start, "frozen": average.filters.left_out}
        state["attributes"] = self._attributes()
        if not average.is_whole:  # the checkpoint then has this rank's pieces alone
            state["part"] = average.rank, average.shapes, list(map(tuple, average.pieces))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        step, timing, shadows, start = checkpoint.decode(state["checkpoint"], state["callable"])
        self._assemble(state["model"], timing, **state["options"])
        average: Any = self._average
        average.shadows, self._clock.count = dict(shadows), step
        self._given, self._start = state.get("given", {}), state.get("start", start)
        average.filters.left_out = set(state.get("frozen", ()))
        vars(self).update(state["attributes"])
        if "part" in state:
            average.rank, average.shapes, pieces = state["part"]
            average.pieces = list(map(Piece._make, pieces))

    def __repr__(self) -> str:
        return f"EMA({self.schedule!r}, step={self.step})"

    @property
    def _members(self) -> list["EMA"]:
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

    def _prepare_timing(self, name: str, value: Any) -> Action:
        if name == "schedule":
            value = _schedule_for(value, self._average.target is not None)
        timing = replace(self._clock.timing, **{name: value})
        self._check_timing(timing, f"assigning another {name}")
        self._catch_up()
        return partial(self._clock.set_timing, timing)

    def _check_timing(self, timing: Timing, change: str) -> None:
        if not self._average.is_whole and (self._average.target or timing.sync_every):
            raise ValueError("target and sync_every need the whole average, which shard splits up")
        if timing.sync_every and self._average.partitions:
            refuse_writing_back()
        if self._clock.captured is not None and timing != self._clock.timing:
            refuse_under_graph(change)

    @property
    def shadows(self) -> Mapping[str, Tensor]:
        """The averaged tensors themselves, by name, in their own precision."""
        average = self._average
        if not average.is_whole:
            return ShadowsView(self._read()[0])
        self._catch_up()
        if average.target or average.selection.left_out or average.selection.trainable_only:
            # It takes up what has thawed or been loaded. A broken model must not prevent a save.
            with suppress(TypeError, ValueError):
                self._fit()
        return ShadowsView(partitioned.shaped(average) if average.partitions else average)

    @property
    def backend(self) -> str:
        """The name of the back end that updates the first shadow."""
        return choice.choose(self._average.backend, self._average.first.device)

    def _block(self) -> Block | None:
        """The latest of its own `applied()` blocks that is open."""
        return next((block for block in OPEN[::-1] if block.average is self._average), None)

    def _catch_up(self) -> None:
        """Before the start the average is the live model, which is copied only when needed."""
        average, start = self._average, self._clock.timing.start_after
        if start and self._clock.lazy and self.step < start and not self._block():
            link = self._engine.link_of(average.source or self._model)[1]
            link.current().parts[0].launch(COPY)

    def _fit(self) -> Pairs:
        self._average.take_back()
        pairs = self._engine.link.current().pairs[0]
        if self._average.target is not None:
            with suppress(TypeError, ValueError):  # only a write needs a target that fits
                self._average.target.take_up()
        return pairs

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
    def _copiers(self) -> dict[str, Any]:
        routes = {"the backup": "the model", "the model": "the backup"}
        routes |= {"the export": "the average", "the average": "the checkpoint"}
        backend, kinds = self._average.backend, {"the backup": Cloner}
        return {to: kinds.get(to, Copier)(backend, to, out_of) for to, out_of in routes.items()}

    def applied(self, backup_device: Device = None) -> Swap:
        """The model holds the average inside the block, and its live values again after it."""
        return Swap(partial(self._prepare_swap, backup_device))

    def _prepare_swap(self, backup_device: Device) -> tuple[Action, Action]:
        device = checked_device(backup_device, "the live weights")
        average, pairs = self._read()
        receiver = self._receiver(average)
        copiers = self._copiers["the backup"], self._copiers["the model"]
        backup = Backup(self._model, pairs, receiver.built.borrowed, device, copiers)
        block = Block(self._average, pairs.model, backup)
        return partial(block.begin, receiver.write), block.end

    def copy_to(self, model: Model | None = None) -> None:
        """Gives `model`, by default the EMA's own, the averaged weights for good."""
        model = None if model is self._model.model else model
        average, pairs = self._read()
        if model is not None and pairs.model.partitions:
            return uninterrupted(partitioned.prepare_copy(average, pairs, model))
        receiver = self._receiver(average, model)
        if OPEN:
            refuse_inside("copy_to()", map(receiver.built.model.tensor, receiver.built.shadows))
        actions: list[Action] = [receiver.write]
        if receiver.built.model.partitions:
            actions.append(partial(partitioned.set_masters, average, receiver.built.model))
        if model is not None and pairs.waiting:
            actions.insert(0, partial(copy_frozen, average, pairs.model, receiver.built.model))
        uninterrupted(*actions)

    def averaged_state_dict(self, full: bool = False, device: Device = None) -> dict[str, Any]:
        """A copy of the plain model's state dict, with the average for every tracked tensor.

        With `full`, DTensors are gathered into plain tensors, and every rank must call it.
        """
        place, pairs = checked_device(device, "the export"), self._read()[1]
        # Inside the block the model holds the average, and maybe new BatchNorm statistics for it.
        is_applied = OPEN and self._block() is OPEN[-1]
        sources = tensors_in(pairs.cells) if is_applied else pairs.shadows
        return export.averaged_state(pairs, sources, full, place, self._copiers["the export"])

    def reset(self, keep: bool = False) -> None:
        """Starts again at step 0 from the model as it is now, which may have other tensors.

        With `keep`, the step and the averages that still fit the model stay.
        """
        uninterrupted(self._prepare_reset(keep))

    def _prepare_reset(self, keep: bool) -> Action:
        average = self._average
        refuse_inside_applied(average, self._model, "reset()")
        try:
            self._fit()
        except ValueError:
            return prepare_restart(average, self._model, keep)
        table = self._engine.link.built.parts[0]
        if average.target is not None:
            average.target.current()

        def commit() -> None:
            if not keep:
                table.launch(COPY)
                average.source = None
                restart_at(average, 0)

        return commit

    def to(self, device: Device) -> "EMA":
        """Keeps the average on `device`. With None it follows the model again, as at first."""
        place = checked_device(device)
        self._average.take_back()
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
        # The model's own state dict would hold the average too, and training would resume from it.
        refuse_inside_applied(self._average, self._model, "state_dict()")
        shadows, timing = self.shadows, self._clock.timing
        has_thawed = not self._average.filters.left_out.isdisjoint(shadows)
        has_changed = has_thawed or self._start != checkpoint.encode_timing(timing)
        start = self._start if has_changed else None
        state = checkpoint.encode(self.step, timing, shards.for_the_saver(shadows), start)
        return checkpoint.lend(state, self._average, self._model)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the average, the step and the timing, or raises and changes nothing.

        A setting that was edited in the script since the saved run was built takes effect.
        """
        uninterrupted(self._prepare_load(state_dict))

    def load_average(
        self, state: Mapping[str, Any] | Sequence[Tensor], step: int | None = None
    ) -> None:
        """Continues from another's average, or raises and changes nothing.

        Args:
            state: A plain state dict, or that of torch's `AveragedModel`, timm, diffusers,
                ema-pytorch or torch-ema. If it has no buffers, the model's are taken.
            step: The number of updates behind it, by default its own count. Without either, only a
                constant decay is accepted. The schedule goes on from there, and `start_after` is 0.
        """
        refuse_inside_applied(self._average, self._model, "load_average()")
        self._fit()
        model = self._model.current()
        self.load_state_dict(foreign.as_checkpoint(state, step, self._average, model, self._start))

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        average = self._average
        refuse_inside_applied(average, self._model, "load_state_dict()")
        step, timing, saved, start = checkpoint.decode(state_dict, self.schedule, self._given)
        shards.refuse_foreign_shards(saved.values(), average.shadows.values(), self._model)
        self._check_timing(timing, "loading another schedule, start_after, every or sync_every")
        self._fit()
        if average.target is not None:
            average.target.current()
        load = prepare_load(
            average, self._model.current(), state_dict, self._copiers["the average"]
        )

        def commit() -> None:
            load()
            self._clock.set_timing(timing)
            self._start = start
            restart_at(average, step)

        return commit
