"""Columns of tensors, checked when built, that one launch a device updates."""

from collections.abc import Mapping, Sequence
from itertools import chain, compress, repeat
from operator import is_not, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.cuda import is_current_stream_capturing, is_initialized

from .backends import choice
from .backends.foreach import Lists
from .backends.launchers import Launcher, Rows
from .checks import Label as Label
from .checks import check_capturable, list_label
from .dtensor import local, specs
from .leftovers import Entry, Leftovers
from .link import Guard
from .rate import Rate
from .step import MAX_STATES, Step

# A tensor, or the dict and key under which a model keeps one that it may replace at any step.
Cell = Any
Column = tuple[Cell, ...]
_LEAVE_TO_PYTHON = 2  # an `Action` of csrc/table.h


def tensors_in(cells: Sequence[Cell]) -> tuple[Any, ...]:
    return tuple([cell[0][cell[1]] if type(cell) is tuple else cell for cell in cells])


class Stepped(NamedTuple):
    """What an optimizer adds to a table. The dicts go by place among its parameters."""

    states: Mapping[int, Sequence[Tensor]]
    owners: Mapping[int, bytes]  # the group and the slot of the count, as two int64
    order: Sequence[int]  # each entry's place, or -1 if it is not stepped
    grads: tuple[Column]  # of every place; each call hands them over again

    def columns(self) -> tuple[Column, ...]:
        padded = [(*self.states.get(i, ()), *[None] * MAX_STATES) for i in self.order]
        return tuple(tuple([own[k] for own in padded]) for k in range(MAX_STATES))


class Table:
    """Pairs each column of `shadows` with `params`, or raises. It keeps their tensors alive.

    Args:
        copied: A flag an entry: copy it rather than average it.
        guards: What else must hold for the table to be right.
        loose: The two columns are handed to each call again, and are not kept alive.
        owned: The shadows never move, and any that is a view is out of the user's reach.
        copying: It only gets rates that copy or skip. So its destinations may overlap, be float8,
            or be sharded otherwise than their sources.
        lenient: It takes all that other libraries take; see leftovers.py.
    """

    def __init__(
        self,
        shadows: Sequence[Column],
        params: Column,
        label: Label = list_label,
        *,
        backend: str | None = None,
        copied: bytes | None = None,
        guards: Sequence[Guard] = (),
        stepped: Stepped | None = None,
        loose: bool = False,
        owned: bool = False,
        copying: bool = False,
        lenient: bool = False,
    ) -> None:
        # A named kernel would refuse the copies between devices that loading and backups need.
        self.backend = None if copying and backend in choice.KERNELS else backend
        self.label, self.copied = label, copied or bytes(len(params))
        self.copying, self.lenient = copying, lenient
        self.width, self.loose, self._owned = len(shadows), loose, owned
        self._held: tuple[Column, ...] = () if loose else (*shadows, params)
        given: Any = (*shadows, params) if loose else ()
        self.owners, self._order = b"", None
        if stepped is not None and params:
            self.owners = b"".join([stepped.owners.get(i, bytes(16)) for i in stepped.order])
            self._held += stepped.columns()
            self._order, self._grad_count = stepped.order, len(stepped.grads[0])
            given = self._given(stepped.grads)
        self._guards = guards  # their capsules point into them
        self._capsules = tuple(chain.from_iterable([guard.capsules for guard in guards]))
        self._alarms = list(chain.from_iterable([guard.alarms for guard in guards]))
        self._native = choice.table_builder(self.backend)
        self._kernels: dict[int, Any] = {}
        self._specs: list[Any] | None = None
        self.launchers: list[Launcher] = []

        sealed, written = b"", () if loose else sum(shadows, ())
        if owned:  # a view shares the version counter of its base
            bases = list(map(getattr, written, repeat("_base"), repeat(None)))
            sealed = bytes(map(is_not, bases, repeat(None)))
            roots = [*compress(bases, sealed), *compress(written, map(not_, sealed))]
            written = tuple(dict(zip(map(id, roots), roots, strict=True)).values())
        indices = self._read(given, sealed)
        self.lists: Lists | None = None
        if indices and self.backend in (None, "foreach"):
            indices = self._make_lists(given, sealed, indices)
        self._note_written(tensors_in(written))
        self.leftovers = (
            Leftovers(self, indices, self._entries(given, indices)) if indices else None
        )

    @property
    def parts(self) -> tuple["Table"]:
        return (self,)

    def _given(self, loose: Any) -> tuple[Column, ...]:
        """The columns that are not held: the caller's pair, or the entries' gradients."""
        if self._order is None:
            return loose if self.loose else ()
        return (tuple(map((*loose[0], None).__getitem__, self._order)),)

    def _read(self, given: tuple[Column, ...], sealed: bytes) -> Sequence[int]:
        """Makes the launchers, and returns the entries that none of them takes."""
        everything = range(len(self.copied))
        self._table, self._sharded = None, True
        if self.backend in ("foreach", "reference") or not self._native:
            return everything
        actions = self.copied
        reading = self._native.make_table(
            self._held, given, self.width, actions, self.owners, sealed
        )
        self._sharded = reading[-1]
        if self._sharded or self.lenient:  # the native code sees only each rank's own part
            apart = [entry.index for entry in self._entries(given, everything) if entry.is_apart()]
            self._specs = specs(given) if self._sharded and self.loose else None
            if apart:
                actions = bytearray(actions)  # type: ignore[assignment]
                for i in apart:
                    actions[i] = _LEAVE_TO_PYTHON  # type: ignore[index]
                arguments = (self._held, given, self.width, bytes(actions), self.owners, sealed)
                reading = self._native.make_table(*arguments)
        if self._adopt(reading):
            return reading[3]  # type: ignore[no-any-return]
        self._table, self.launchers = None, []
        return everything

    def _make_lists(
        self, given: tuple[Column, ...], sealed: bytes, indices: Sequence[int]
    ) -> Sequence[int]:
        """Gives the foreach back end what no kernel can run, and returns the entries left."""

        def wanted(device: torch.device) -> bool:
            return self._table is None or choice.choose(None, device) == "foreach"

        entries = self._entries(given, indices)
        if not any(wanted(e.param.device) for e in entries if isinstance(e.param, Tensor)):
            return indices
        if self._table is not None and not self.launchers:  # no tensor needs a second check
            self._table, indices = None, range(len(self.copied))
            entries = self._entries(given, indices)
        lists = Lists(self, entries, self._held or given, sealed, wanted)
        if not lists.indices:
            return indices
        self.lists = lists
        if self._table is None:
            self._sharded = lists.unwraps
            self._specs = specs(given) if self._sharded and self.loose else None
        if self.owners:
            lists.check_grads(self, given[0])
        return sorted({*indices} - {*lists.indices})

    def _adopt(self, reading: tuple[Any, ...]) -> bool:
        """Takes up the tensors' addresses. False if no kernel runs on one of their devices."""
        launchers: list[Launcher] = []
        for fields in reading[2]:
            rows = Rows._make(fields)
            if rows.cuda_index not in self._kernels:
                self._kernels[rows.cuda_index] = choice.kernel_for(self.backend, rows.device)
            launcher, module = self._kernels[rows.cuda_index]
            if not module:
                return False
            launchers.append(launcher(module, rows))
        self._table, self._kept, self.launchers = reading[0], reading[1], launchers
        if self._held and not self._owned:  # a cell may stand for a new tensor
            self._note_written(tensors_in(sum(self._held[: self.width], ())))
        return True

    def _note_written(self, shadows: Sequence[Any]) -> None:
        """Keeps those whose change autograd must see. A DTensor and its shard count apart."""
        self._written = [shadow for shadow in shadows if shadow is not None]
        if self._sharded:
            self._written += list(map(local, self._written))

    def _entries(self, loose: tuple[Column, ...], indices: Sequence[int]) -> list[Entry]:
        picked = [[column[i] for i in indices] for column in (*self._held, *loose)]
        columns = [*map(tensors_in, picked[: len(self._held)]), *picked[len(self._held) :]]
        width, steps = self.width, bool(self.owners)
        return [
            Entry(i, cells[:width], cells[width], (), None)
            if not steps
            else Entry(
                i,
                () if width and cells[0] is None else cells[:width],
                cells[width],
                tuple([state for state in cells[width + 1 : -1] if state is not None]),
                cells[-1],
            )
            for i, cells in zip(indices, zip(*columns, strict=True), strict=True)
        ]

    def check(self, loose: tuple[Column, ...] = ()) -> bool:
        """Whether it is still right, once it has taken up any new addresses. May raise as above."""
        for alarm in self._alarms:
            if alarm():
                return False
        if loose and not self.loose:
            if self._order is not None and len(loose[0]) != self._grad_count:
                return False
            loose = self._given(loose)
        if self._native:
            reading = self._native.check(self._capsules, self._table, self._held, loose)
            if reading is not True and not (reading and self._adopt(reading)):
                return False
        if self._specs is not None and self._specs != specs(loose):
            return False
        if self.leftovers is None and self.lists is None:
            return self._table is not None or not any(loose)
        if loose and any(len(column) != len(self.copied) for column in loose):
            return False
        if self.lists is not None and not self.lists.check(self, loose):
            return False
        leftovers = self.leftovers
        return leftovers is None or leftovers.check(self, self._entries(loose, leftovers.indices))

    def launch(self, rate: Rate, loose: tuple[Column, ...] = (), step: Step | None = None) -> None:
        """Steps and updates every entry. It must just have been built or checked."""
        capturing = is_initialized() and is_current_stream_capturing()
        if capturing:
            for entry in self._entries(self._given(loose), range(len(self.copied))):
                check_capturable(entry.param, self.label(entry.index, False))
                for shadow in entry.shadows:
                    check_capturable(shadow, self.label(entry.index, True))
        if rate.writes:
            written: Any = loose[0] if self.loose else self._written
            if self.loose and self._sharded:
                written += tuple(map(local, written))
            increment_version(written)
        elif step is None:
            return
        for launcher in self.launchers:
            launcher(rate, step, capturing)
        if self.lists is not None:
            self.lists.run(self._given(loose), rate, step, capturing)
        if self.leftovers is not None:
            entries = self._entries(self._given(loose), self.leftovers.indices)
            self.leftovers.run(self, entries, rate, step)
