"""The EMA class."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import COPY, choice, tensors_in

from ._core.average import Average, Pairs, refuse_under_graph
from ._core.background import wait_for_readers
from ._core.clock import Clock, Every, Timing
from ._core.engine import Engine, refuse_inside_applied
from ._core.healing import heal_before_reading
from ._core.memory import Device, checked_device
from ._core.settings import ONE, ZERO, Timed, Unsaid, schedule_for
from ._core.sharded import ShardedAverage
from ._model.selection import Include, Selection
from ._model.tensors import Model, ModelLink
from ._weights import batchnorm, checkpoint, export, foreign, partitioned, pickling, shards
from ._weights.backup import Backup
from ._weights.blocks import OPEN, Block, refuse_inside
from ._weights.copier import Cloner, Copier
from ._weights.distance import distance
from ._weights.interrupts import Action, Swap, uninterrupted
from ._weights.lent import ShadowsView
from ._weights.loading import prepare_load
from ._weights.receiver import Receiver, copy_frozen
from ._weights.restart import prepare_restart, restart_at
from ._weights.target import Target
from .schedules import Schedule


class EMA(Timed):
    """A moving average of a model's weights, starting from their present values.

    Args:
        model: A module, or an iterable of tensors or of (name, tensor) pairs.
        decay: The ceiling of the Tanh schedule (0.999 by default), or a schedule.
        dtype: The dtype of the parameters' shadows. By default at least fp32.
        buffers: "average", "copy" or "ignore", for persistent buffers.
        include: Name patterns, or a function of a name, that select what is tracked.
        exclude: The same, for what is left out. It is applied after `include`.
        trainable_only: By default a frozen parameter is tracked only from when it trains, unless
            all are frozen. False tracks all, and True insists that some train.
        start_after: Until so many updates have passed, the average is the live model.
        every: Do the work on every k-th update, with the skipped decays compounded. "auto" does
            it whenever they amount to 1% of the average.
        target: A module that holds the average from now on, such as a teacher network.
        sync_every: Write the average into the live model every so many updates.
        backend: "cpu", "cuda", "triton", "foreach" or "reference". By default the fastest here.
        device: Where the average is kept, such as "cpu". By default it follows the model.
        shard: True, or a process group: each rank keeps its share of a replicated model's average.
        background: Whether an update runs beside the next training step. By default it does if
            the average is kept on the CPU and the model is on a GPU.
    """

    def __init__(
        self,
        model: Model,
        decay: float | Schedule | None = None,
        *,
        dtype: torch.dtype | None = None,
        buffers: str = "average",
        include: Include = None,
        exclude: Include = None,
        trainable_only: bool | None = None,
        start_after: int = ZERO,
        every: Every = ONE,
        target: nn.Module | None = None,
        sync_every: int | None = None,
        backend: str | None = None,
        device: Device = None,
        shard: Any = False,
        background: bool | None = None,
    ) -> None:
        schedule = schedule_for(0.999 if decay is None else decay, target is not None)
        timing = Timing(schedule, start_after, every, sync_every)
        options = dtype, buffers, include, trainable_only, target, backend, device, shard
        self._assemble(model, timing, *options, exclude, background)
        self._check_timing(timing, "")
        # What the script says, and what the run was first built with: see `load_state_dict`.
        said = decay is not None, type(start_after) is not Unsaid, type(every) is not Unsaid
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
        exclude: Include = None,
        background: bool | None = None,
    ) -> None:
        """It does not look at the model, which may be half unpickled."""
        if background and target is not None:
            raise ValueError("the next forward pass reads the target; leave background unset")
        self._model = model if isinstance(model, ModelLink) else ModelLink(model)
        self._clock = Clock(timing, lazy=target is None)
        selection = Selection(buffers, include, trainable_only, exclude)
        parts = self._clock, selection, dtype, backend, device, background
        average = Average(*parts) if shard in (False, None) else ShardedAverage(shard, *parts)
        if target is not None:
            average.target = Target(average, target, self._model)
        self._average, self._engine = average, Engine([average], self._model, backend)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, state)

    def __repr__(self) -> str:
        return f"EMA({self.schedule!r}, step={self.step})"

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
        average.settle()
        heal_before_reading(average)
        if start and self._clock.lazy and self.step < start and not self._block():
            link = self._engine.link_of(average.source or self._model)[1]
            link.current().parts[0].launch(COPY)

    def _fit(self) -> Pairs:
        self._average.settle()
        self._average.take_back()
        pairs = self._engine.link.current().pairs[0]
        if self._average.target is not None:
            with suppress(TypeError, ValueError):  # only a write needs a target that fits
                self._average.target.take_up()
        return pairs

    def _read(self) -> tuple[Average, Pairs]:
        """The whole average, paired with the EMA's own model."""
        wait_for_readers()  # the caller may be about to write a model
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
        actions: list[Action] = [receiver.write, receiver.write_masters]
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

    def distance(self) -> Tensor:
        """‖model - average‖ / ‖model‖ over the averaged parameters, as a 0-d tensor.

        It does not wait for the GPU. If anything is sharded, every rank must call it.
        """
        refuse_inside_applied(self._average, self._model, "distance()")
        if not self._clock.on_device:  # else every update before the start is a copy
            self._catch_up()
        return distance(self._average, self._fit())

    def update_bn(self, batches: Iterable[Any], forward: batchnorm.Forward | None = None) -> None:
        """Measures the BatchNorm statistics of the average anew. The live ones stay as they are.

        The model is called with a tensor, the first item of a tuple or list, or a dict's items as
        keywords. For anything else, `forward(batch)` runs the model.
        """
        refuse_inside_applied(self._average, self._model, "update_bn()")
        if not isinstance(self._model.model, nn.Module):
            raise TypeError("update_bn() runs the model, so build the EMA on a module")
        if self.step < self.start_after:
            raise RuntimeError("until start_after the average is the live model; call it later")
        whole, pairs = self._read()
        with self.applied():
            statistics = batchnorm.measure(pairs.model, whole.shadows, batches, forward)
        self._fit()
        uninterrupted(batchnorm.prepare_store(self._average, whole, statistics))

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
                restart_at(average, 0, 0.0)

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
        state = self._encode(shards.for_the_saver(shadows), start)
        return checkpoint.lend(state, self._average, self._model)

    def _encode(self, shadows: Mapping[str, Tensor], start: Any) -> dict[str, Any]:
        clock = self._clock
        return checkpoint.encode(
            clock.read(), clock.timing, shadows, start, clock.skipped_to_save()
        )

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
        skipped = checkpoint.skipped_weight(state_dict, timing.schedule)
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
            restart_at(average, step, skipped)

        return commit
