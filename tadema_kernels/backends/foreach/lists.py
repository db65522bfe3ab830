"""A table's entries as lists for torch's operators, with a check that needs no extension."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress, count, repeat
from operator import getitem, is_, is_not, ne
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import checks
from ...dtensor import local
from ...leftovers import Entry
from ...places import has_memory, is_traced
from ...rate import Rate
from ...step import MAX_STATES, Step
from . import routes
from .average import Group
from .batches import Column, Columns
from .layouts import Layouts, have_memory
from .step import StepGroup

if TYPE_CHECKING:
    from ...table import Table

# Skips autograd, and a bump of each tensor's version, which the table has made for all at once.
UNRECORDED = getattr(torch._C, "_AutoDispatchBelowADInplaceOrView", torch.inference_mode)
_UNREADABLE = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def _row(entry: Entry, width: int, steps: bool) -> list[Any]:
    states = (*entry.states, *[None] * MAX_STATES)[:MAX_STATES] if steps else ()
    return [*map(local, (*(entry.shadows or [None] * width), entry.param, *states))]


class Lists:
    """Takes the entries that it can, of those on a device for which `wanted` is true.

    `cells` has the table's columns but for gradients, and `sealed` flags shadows that cannot move.
    """

    def __init__(
        self,
        table: "Table",
        entries: list[Entry],
        cells: Sequence[Column],
        sealed: bytes,
        wanted: Callable[[torch.device], bool],
    ) -> None:
        self._width = width = table.width
        self._loose, steps = table.loose, bool(table.owners)
        rows = {entry.index: _row(entry, width, steps) for entry in entries}
        flat = [
            i
            for entry, (i, row) in zip(entries, rows.items(), strict=True)
            if routes.is_flat(row, width)
            and (row[0] is not None or (steps and not entry.shadows))
            and wanted(row[width].device)
            and not entry._replace(grad=None).is_apart()
        ]
        self._idle = {i for i in flat if routes.is_own_shadow(rows[i])}
        busy = {
            e.index: list(map(_if_in_memory, rows[e.index] + [local(e.grad)] * steps))
            for e in entries
            if e.index not in self._idle
        }
        shared = routes.overlapping(busy, width) if flat else set()
        self.indices = [i for i in flat if i not in shared]
        self._has_all = len(self.indices) == len(entries)
        if not self.indices:
            return
        columns = [
            list(column) for column in zip(*map(rows.__getitem__, self.indices), strict=True)
        ]
        self.unwraps = any(
            type(t) not in routes.ORDINARY
            for e in entries
            for t in (*e.shadows, e.param, *e.states)
        )
        self._form_groups(table, columns)
        self._columns = Columns(columns)
        self._choose_what_to_check(cells, sealed, len(table.copied))
        self._odd: set[int] = set()
        self._usual_grads: tuple[list[bool], Layouts] | None = None
        if self._loose:
            self._columns = Columns(())
            self._tensors.clear()

    def _form_groups(self, table: "Table", columns: list[list[Any]]) -> None:
        width, owners = self._width, memoryview(table.owners).cast("q")
        averaged: dict[Any, list[int]] = defaultdict(list)
        stepped: dict[Any, dict[int, int]] = defaultdict(dict)
        for member, (i, param) in enumerate(zip(self.indices, columns[width], strict=True)):
            if not param.numel() or i in self._idle:
                continue
            if width and (shadow := columns[0][member]) is not None:
                copied = bool(table.copied[i]) or not shadow.is_floating_point()
                averaged[shadow.device, shadow.dtype, copied].append(member)
            if owners:
                states = sum(column[member] is not None for column in columns[width + 1 :])
                stepped[owners[2 * i], states, param.device, param.dtype][member] = owners[
                    2 * i + 1
                ]
        is_exposed = table.loose and not table.lenient  # the public functions
        self._groups = [
            Group(members, columns[0], columns[width], width, copied, is_exposed)
            for (_, _, copied), members in averaged.items()
        ]
        self._step_groups = [StepGroup(k[0], slots, width, k[1]) for k, slots in stepped.items()]

    def _choose_what_to_check(self, cells: Sequence[Column], sealed: bytes, length: int) -> None:
        """Puts the cells that may stand for another tensor at each call before the others."""
        spots = [
            (c, member, cells[c][i])
            for c, column in enumerate(self._columns)
            for member, i in enumerate(self.indices)
            if column[member] is not None
            and not (c < self._width and sealed and sealed[c * length + i])
        ]
        slots = [spot for spot in spots if type(spot[2]) is tuple and not self._loose]
        fixed = [spot for spot in spots if type(spot[2]) is not tuple or self._loose]
        self._spots = [spot[:2] for spot in slots + fixed]
        self._owners, self._keys = ([cell[n] for _, _, cell in slots] for n in (0, 1))
        self._fixed = [] if self._loose else [cell for _, _, cell in fixed]
        self._tensors = [self._columns[c][member] for c, member in self._spots]
        self._is_traced = any(map(is_traced, self._tensors))
        self._mode: Callable[[], Any] = torch.no_grad if self._is_traced else UNRECORDED
        self._address: Callable[[Any], int] = id if self._is_traced else Tensor.data_ptr
        self._layouts = Layouts(self._tensors)
        self._addresses = list(map(self._address, self._tensors))

    def _own(self, column: Column) -> Column:
        """Its own entries of one of the caller's columns."""
        own = column if len(column) == len(self.indices) else [column[i] for i in self.indices]
        return list(map(local, own)) if self.unwraps else own

    def check(self, table: "Table", given: Sequence[Column]) -> bool:
        """As `Table.check`."""
        try:
            if not self._follow(given):
                return False
        except _UNREADABLE:  # building the table again says what is wrong
            return False
        if self._step_groups:
            self.check_grads(table, given[0])
        return True

    def _follow(self, given: Sequence[Column]) -> bool:
        if self._loose:
            columns = list(map(self._own, given))
            tensors = [*columns[0], *columns[1]]
        else:
            tensors = [*map(getitem, self._owners, self._keys), *self._fixed]
            if self.unwraps:
                tensors = list(map(local, tensors))
        if not self._layouts.hold(tensors):
            return False
        addresses = list(map(self._address, tensors))
        # Only the first so many can be new objects.
        replaceable = len(tensors) if self.unwraps else len(self._keys)
        if addresses == self._addresses and all(map(is_, tensors, self._tensors[:replaceable])):
            return True
        moved = list(compress(tensors, map(ne, addresses, self._addresses)))
        if not self._have_memory(moved):
            return False
        if not self._loose:
            columns = list(map(list, self._columns))
            for (c, member), tensor in zip(self._spots, tensors, strict=True):
                columns[c][member] = tensor  # type: ignore[index]
        if moved and not self._are_apart(columns):
            return False
        self._addresses = addresses
        if not self._loose:
            self._columns, self._tensors = Columns(columns), tensors
        return True

    def _are_apart(self, columns: Sequence[Column]) -> bool:
        if not self._has_all:  # one may now overlap a leftover
            return False
        rows: dict[int, Any] = dict(zip(self.indices, zip(*columns, strict=True), strict=True))
        idle = [rows.pop(i) for i in self._idle]
        return all(map(routes.is_own_shadow, idle)) and not routes.overlapping(rows, self._width)

    def check_grads(self, table: "Table", given: Column) -> None:
        """Raises for a gradient that cannot be used, and notes those with another layout."""
        grads = self._own(given)
        present = list(map(is_not, grads, repeat(None)))
        grads = list(compress(grads, present))
        with suppress(*_UNREADABLE):
            known = self._usual_grads
            if known and known[0] == present and known[1].hold(grads) and self._have_memory(grads):
                return
        self._odd, self._usual_grads = set(), None
        for member, grad in zip(compress(count(), present), grads, strict=True):
            param = self._columns[self._width][member]
            is_alike = routes.is_plain(grad) and grad.dtype == param.dtype
            if not (is_alike and routes.runs_beside(grad, param)):
                checks.check_step(param, grad, (), table.label(self.indices[member], False))
                self._odd.add(member)
        if not self._odd:
            self._usual_grads = present, Layouts(grads)

    def _have_memory(self, tensors: list[Tensor]) -> bool:
        return self._is_traced or have_memory(list(filter(Tensor.numel, tensors)))

    def run(self, given: Sequence[Column], rate: Rate, step: Step | None, capturing: bool) -> None:
        columns = Columns(list(map(self._own, given))) if self._loose else self._columns
        with self._mode():
            if step is not None:
                grads = self._own(given[0])
                for stepped in self._step_groups:
                    stepped.step(step, columns, grads, self._odd)
            for k in range(self._width) if rate.writes else ():
                own = (rate if self._width == 1 else rate.select(slice(k, k + 1))).settled()
                for group in self._groups if own.writes else ():
                    group.update(columns, k, own, capturing)


def _if_in_memory(tensor: Any) -> Any:
    """None for whatever cannot overlap a flat tensor, or will be refused anyway."""
    is_dense = isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)
    return tensor if is_dense and not checks.is_opaque(tensor) and has_memory(tensor) else None
