"""Gathers many tensors into one flat one, where any formula costs the same few operators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

Column = Sequence[Any]


def batch_size(device: torch.device) -> int:
    """Elements: few enough for a CPU's cache, and enough to cover a launch on an accelerator."""
    return 1 << 16 if device.type == "cpu" else 1 << 21


class Part(NamedTuple):
    member: int  # its tensor's place in a column
    start: int | None  # in the order of memory; None for the whole tensor
    length: int


def _pack(members: Sequence[int], like: Column, size: int) -> Iterator[list[Part]]:
    """Each batch but the last has from `size` elements to a quarter more."""
    parts: list[Part] = []
    room = size
    for member in members:
        length, done = like[member].numel(), 0
        while done < length:
            is_whole = not done and length <= room + size // 4
            part = length if is_whole else min(length - done, room)
            parts.append(Part(member, None if is_whole else done, part))
            done, room = done + part, room - part
            if room <= 0:
                yield parts
                parts, room = [], size
    if parts:
        yield parts


class Batch:
    """For each row of scratch memory, a flat tensor and its views, laid out as the parts are."""

    def __init__(self, parts: list[Part], like: Column, rows: list[Tensor]) -> None:
        self.parts, used = parts, 0
        self.views: list[list[Tensor]] = [[] for _ in rows]
        for member, start, length in parts:
            tensor = like[member]
            shape, strides = (tensor.shape, tensor.stride()) if start is None else ([length], [1])
            for views, row in zip(self.views, rows, strict=True):
                views.append(row.as_strided(shape, strides, used))
            used += length
        self.flat = [row[:used] for row in rows]
        self.bits = [row.view(torch.int32) for row in self.flat if row.dtype == torch.float32]

    def of(self, column: Column) -> list[Tensor]:
        """Its parts of some dense tensors."""
        return [
            column[i]
            if start is None
            else column[i].as_strided((length,), (1,), column[i].storage_offset() + start)
            for i, start, length in self.parts
        ]


class Batches(list[Batch]):
    """Batches that take turns in one piece of scratch memory, which has a row for each dtype."""

    def __init__(
        self, members: Sequence[int], like: Column, size: int, *dtypes: torch.dtype
    ) -> None:
        packed = list(_pack(members, like, size))
        self.longest = max(sum(part.length for part in parts) for parts in packed)
        device = like[members[0]].device
        rows = [torch.empty(self.longest, dtype=dtype, device=device) for dtype in dtypes]
        super().__init__(Batch(parts, like, rows) for parts in packed)
        # A CUDA graph must own the memory that it writes, and may outlive this object.
        self._borrowed = [(row.untyped_storage(), row.nbytes) for row in rows if row.is_cuda]
        self._give_back()

    def _give_back(self) -> None:
        for storage, _ in self._borrowed:
            storage.resize_(0)

    @contextmanager
    def memory(self) -> Iterator["Batches"]:
        """The scratch may be used only inside this block."""
        for storage, size in self._borrowed:
            storage.resize_(size)
        try:
            yield self
        finally:
            self._give_back()


class Columns(list[Column]):
    """A table's tensors as they are now, and the lists and views that were picked from them."""

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__(columns)
        self._picked: dict[tuple[int, int], tuple[object, list[Tensor]]] = {}

    def pick(self, column: int, which: Batch | Sequence[int]) -> list[Tensor]:
        """`which` must never change."""
        key = column, id(which)
        if key not in self._picked:
            own = self[column]
            picked = which.of(own) if isinstance(which, Batch) else [own[i] for i in which]
            self._picked[key] = which, picked
        return self._picked[key][1]

    def forget(self) -> None:
        self._picked.clear()
