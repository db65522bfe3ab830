"""The entries of a table that no kernel takes: what is wrong with them, or else their update.

A `lenient` table takes what other libraries take: a view that lies inside another pair, a shard
with other placements, a ZeRO-3 parameter, and a subclass that only its own operators can reach.
"""

import importlib
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from . import checks
from .backends import choice, staging
from .dtensor import local, sharded_like, sharding
from .rate import Rate
from .reference.update import step_tensor, update_opaque, update_pair
from .step import Step

if TYPE_CHECKING:
    from .table import Table


class Entry(NamedTuple):
    index: int  # type: ignore[assignment]
    shadows: tuple[Tensor, ...]
    param: Tensor
    states: tuple[Tensor, ...]
    grad: Tensor | None

    def is_apart(self) -> bool:
        """Whether its tensors are split over the ranks in different ways."""
        others = (*self.shadows, *self.states, *(() if self.grad is None else (self.grad,)))
        own = sharding(self.param)
        return hasattr(self.param, "ds_shape") or any(sharding(t) != own for t in others)


def _layout(tensor: Any) -> object:
    if not isinstance(tensor, Tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return type(tensor)
    strides = local(tensor).stride() if checks.is_strided(tensor) else None
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, strides, sharding(tensor)


def _layouts(entries: list[Entry]) -> list[object]:
    return [_layout(t) for entry in entries for t in (*entry.shadows, entry.param, *entry.states)]


def _check_sharding(table: "Table", entry: Entry) -> None:
    shadow_name, name = table.label(entry.index, True), table.label(entry.index, False)
    param: Any = entry.param
    for other in (*entry.states, entry.grad):
        checks.check_sharded_alike(other, param, "its gradient or optimizer state", name)
    shadow: Any
    for shadow in () if table.copying else entry.shadows:
        if not table.lenient:
            checks.check_sharded_alike(shadow, param, shadow_name, name)
        elif getattr(shadow, "device_mesh", None) != getattr(param, "device_mesh", None):
            raise TypeError(
                f"{shadow_name} and {name} must be DTensors on one mesh, or neither a DTensor; "
                "shard the average as the model is sharded"
            )


def _check_backend(table: "Table", entry: Entry) -> None:
    """A kernel that was asked for by name runs or raises. Two devices are no kernel's job."""
    if entry.grad is None and any(t.device != entry.param.device for t in entry.shadows):
        return
    for tensor, written in (*((s, True) for s in entry.shadows), (entry.param, False)):
        choice.choose(table.backend, tensor.device)
        kind = type(local(tensor))
        if kind not in (Tensor, Parameter) or tensor.dtype not in checks.KERNEL_DTYPES:
            raise choice.BackendUnavailableError(
                f"the {table.backend!r} back end cannot take {table.label(entry.index, written)}, "
                f"a {kind.__name__} of {tensor.dtype}; leave the backend unset"
            )


class Leftovers:
    def __init__(self, table: "Table", indices: Sequence[int], entries: list[Entry]) -> None:
        self.indices = indices
        self._layouts = _layouts(entries)
        self.check(table, entries)

    def check(self, table: "Table", entries: list[Entry]) -> bool:
        """False if a layout has changed. Otherwise raises for the first entry that is wrong."""
        if _layouts(entries) != self._layouts:
            return False
        for entry in entries:
            names = table.label(entry.index, True), table.label(entry.index, False)
            _check_sharding(table, entry)
            for shadow in entry.shadows:
                checks.check_pair(shadow, entry.param, *names, table.copying, table.lenient)
            if entry.grad is not None:
                checks.check_step(entry.param, entry.grad, entry.states, names[1])
        # A copy may write twice to one place.
        direct = [e for e in entries if e.shadows and not (table.copying or _is_fetched(e))]
        self._covered = set()
        for k in range(len(direct[0].shadows)) if direct else ():
            pairs = {e.index: (local(e.shadows[k]), local(e.param)) for e in direct}
            self._covered |= checks.check_overlaps(pairs, table.label, table.lenient)
        for entry in entries if table.backend in choice.KERNELS else ():
            _check_backend(table, entry)
        return True

    def run(self, table: "Table", entries: list[Entry], rate: Rate, step: Step | None) -> None:
        # All steps come first, since a leftover may share memory with another.
        for entry in entries:
            if step is not None and entry.grad is not None:
                group, slot = memoryview(table.owners).cast("q")[2 * entry.index :][:2]
                tensors = map(local, (entry.param, entry.grad, *entry.states))
                step_tensor(step, group, slot, *tensors)
        averaged = [e for e in entries if e.shadows and e.index not in self._covered]
        for k in range(len(averaged[0].shadows)) if averaged else ():
            if (own_rate := rate.select(slice(k, k + 1))).writes:
                _average(table, averaged, k, own_rate)


def _is_fetched(entry: Entry) -> bool:
    """Whether the live values must be fetched from other ranks, or reached through operators."""
    return entry.is_apart() or any(map(checks.is_opaque, (entry.param, *entry.shadows)))


def _average(table: "Table", entries: list[Entry], k: int, rate: Rate) -> None:
    def in_a_kernel(shadows: Any, params: Any, copied: bytes, salt: int) -> None:
        """Its elements count from 0, so it needs rounding bits of its own."""
        own = type(table)([shadows], params, copied=copied, copying=table.copying)
        own.launch(rate.select(slice(None), salt))

    offloaded = []
    for entry in entries:
        shadow, param, copied = entry.shadows[k], entry.param, bool(table.copied[entry.index])
        if (table.copying or table.lenient) and _is_fetched(entry):
            gathered: Any = nullcontext()
            if hasattr(param, "ds_shape"):  # ZeRO-3 leaves a parameter empty between its uses
                gathered = importlib.import_module("deepspeed").zero.GatheredParameters(param)
            # One at a time, so that no rank holds a second copy of the model.
            with gathered, torch.no_grad():
                shadow, param = local(shadow), local(sharded_like(param.detach(), shadow))
                if checks.is_opaque(shadow) or checks.is_opaque(param):
                    update_opaque(shadow, param.to(shadow.device), rate, entry.index, copied)
                else:
                    in_a_kernel((shadow,), (param,), bytes([copied]), entry.index + 1)
        elif table.backend != "reference" and staging.is_offloaded(local(shadow), local(param)):
            offloaded.append((local(shadow), local(param), copied))
        else:
            update_pair(local(shadow), local(param), rate, entry.index, copied)
    for number, batch in enumerate(staging.batches(offloaded)):
        in_a_kernel(*batch, number)
