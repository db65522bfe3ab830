"""A table's entries as lists for torch's operators, with a check that needs no extension."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, getitem, is_, is_not, ne
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ... import checks
from ...dtensor import local
from ...leftovers import Entry
from ...places import TRACED, has_memory
from ...rate import Rate
from ...step import MAX_STATES, Step
from . import routes
from .average import Group
from .batches import Column, Columns
from .step import StepGroup

if TYPE_CHECKING:
    from ...table import Table

# Each is mapped over a whole list, which costs a tenth of a Python loop.
Reader = Callable[[Any], Any]
_LAYOUT: tuple[Reader, ...] = (Tensor.stride, attrgetter("dtype"), attrgetter("shape"))
_KIND: tuple[Reader, ...] = (type, attrgetter("device"), Tensor.is_neg)
_UNREADABLE = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def _read(readers: Sequence[Reader], tensors: Column) -> list[list[object]]:
    return [list(map(reader, tensors)) for reader in readers]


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
        busy = {i: list(map(_if_in_memory, row)) for i, row in rows.items() if i not in self._idle}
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
        is_traced = any(tensor.device.type in TRACED for tensor in self._tensors)
        self._mode: Callable[[], Any] = torch.no_grad if is_traced else torch.inference_mode
        self._address: Reader = id if is_traced else Tensor.data_ptr
        # An object that stays, at an address that stays, is of the kind that it was.
        self._readers = _LAYOUT + _KIND if self._loose or is_traced else _LAYOUT
        if all(map(Tensor.is_contiguous, self._tensors)):  # quicker to ask than the strides
            self._readers = (Tensor.is_contiguous, *self._readers[1:])
        self._layouts = _read(self._readers, self._tensors)
        self._devices = [tensor.device for tensor in self._tensors]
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
        if _read(self._readers, tensors) != self._layouts:
            return False
        addresses = list(map(self._address, tensors))
        # Only the first so many can be new objects.
        replaceable = len(tensors) if self.unwraps else len(self._keys)
        if addresses == self._addresses and all(map(is_, tensors, self._tensors[:replaceable])):
            return True
        moved = set(compress(count(), map(ne, addresses, self._addresses)))
        for at in moved.union(compress(count(), map(is_not, tensors, self._tensors))):
            if not routes.is_plain(tensors[at]) or tensors[at].device != self._devices[at]:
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
        grads, params = self._own(given), self._columns[self._width]
        present = list(map(is_not, grads, repeat(None)))
        grads, params = list(compress(grads, present)), list(compress(params, present))
        self._odd = set()
        try:
            readers = _LAYOUT + _KIND[1:]
            is_usual = routes.ORDINARY.issuperset(map(type, grads)) and all(map(has_memory, grads))
            if is_usual and _read(readers, grads) == _read(readers, params):
                return
        except _UNREADABLE:
            pass
        for member, grad, param in zip(compress(count(), present), grads, params, strict=False):
            is_alike = routes.is_plain(grad) and grad.dtype == param.dtype
            if not (is_alike and routes.runs_beside(grad, param)):
                checks.check_step(param, grad, (), table.label(self.indices[member], False))
                self._odd.add(member)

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
