"""A tensor that stays on disk, and is read or written a block at a time."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .archive import Record

Sizes = tuple[int, ...]
BLOCK = 1 << 19  # elements: enough to hide Python's cost, and few enough to stay in the cache


class Box(NamedTuple):
    """The part of a tensor that has `shape` and begins at the index `corner`."""

    corner: Sizes
    shape: Sizes

    def of(self, tensor: Tensor, origin: Sizes) -> Tensor:
        """This part of `tensor`, whose first element has the index `origin`."""
        edges = zip(self.corner, origin, self.shape, strict=True)
        return tensor[tuple(slice(at - zero, at - zero + size) for at, zero, size in edges)]

    def overlap(self, other: "Box") -> "Box":
        corner = tuple(map(max, self.corner, other.corner))
        ends = zip(corner, *self, *other, strict=True)
        return Box(corner, tuple(max(0, min(a + n, b + m) - at) for at, a, n, b, m in ends))


class Buffer:
    """Reused memory. Fresh pages would cost more than the reading does."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def take(self, size: int) -> memoryview:
        if size > len(self._bytes):
            self._bytes = bytearray(size)
        return memoryview(self._bytes)[:size]

    def tensor(self, shape: Sizes, dtype: torch.dtype) -> Tensor:
        memory = self.take(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype).view(shape)


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor in one file. Only a distributed checkpoint has several to a tensor."""

    path: Path
    start: int  # of the first element, in bytes
    dtype: torch.dtype
    box: Box
    stride: Sizes
    record: Record | None = None  # the zip record that it lies in

    @property
    def numel(self) -> int:
        return math.prod(self.box.shape)

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last, with any gaps."""
        last = sum((n - 1) * step for n, step in zip(self.box.shape, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if self.numel else 0

    def part(self, box: Box) -> "Chunk":
        edges = zip(box.corner, self.box.corner, self.stride, strict=True)
        skipped = sum((at - zero) * step for at, zero, step in edges)
        return replace(self, start=self.start + skipped * self.dtype.itemsize, box=box)

    def blocks(self) -> Iterator["Chunk"]:
        """Cuts it into runs of the file. An expanded dimension has only one element there."""
        corner = self.box.corner
        shape = tuple(
            n if step else min(n, 1) for n, step in zip(self.box.shape, self.stride, strict=True)
        )
        if (numel := math.prod(shape)) <= BLOCK:
            yield from [self.part(Box(corner, shape))] if numel else []
            return
        dim = max((d for d, n in enumerate(shape) if n > 1), key=self.stride.__getitem__)
        rows = max(1, BLOCK * shape[dim] // numel)
        for first in range(0, shape[dim], rows):
            at, size = list(corner), list(shape)
            at[dim], size[dim] = corner[dim] + first, min(rows, shape[dim] - first)
            yield from self.part(Box(tuple(at), tuple(size))).blocks()

    def _view(self, memory: memoryview) -> Tensor:
        return torch.frombuffer(memory, dtype=self.dtype).as_strided(self.box.shape, self.stride)

    def read(self, buffer: Buffer) -> Tensor:
        """Its values, which last until `buffer` is used again."""
        memory = buffer.take(self.span)
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                complete = file.readinto(memory) == len(memory)
        except OSError as error:  # not to be taken for a failure to write the output
            raise ValueError(f"{self.path} can no longer be read: {error.strerror}") from error
        if not complete:
            raise ValueError(f"{self.path} is truncated; restore it, or leave it out")
        return self._view(memory)

    def write(self, values: Tensor, buffer: Buffer) -> None:
        if self.span > self.numel * self.dtype.itemsize:
            self.read(buffer)  # the gaps may hold another tensor
        memory = buffer.take(self.span)
        self._view(memory).copy_(values)
        with self.path.open("r+b") as file:
            file.seek(self.start)
            file.write(memory)


@dataclass(frozen=True)
class Stored:
    """Tied tensors of one file are equal."""

    dtype: torch.dtype
    shape: Sizes
    chunks: tuple[Chunk, ...]  # in the order of their corners

    def __hash__(self) -> int:
        return hash(self.chunks[0])

    @classmethod
    def whole(cls, chunk: Chunk) -> "Stored":
        return cls(chunk.dtype, chunk.box.shape, (chunk,))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def box(self) -> Box:
        return Box((0,) * len(self.shape), self.shape)

    @property
    def is_float(self) -> bool:
        """Not so for the formats that hold bare exponents, or two numbers in a byte."""
        is_code = "e8m0" in str(self.dtype) or "float4" in str(self.dtype)
        return (self.dtype.is_floating_point or self.dtype.is_complex) and not is_code

    def blocks(self) -> Iterator[Chunk]:
        return (block for chunk in self.chunks for block in chunk.blocks())

    @cached_property
    def _tallest(self) -> int:
        return max(chunk.box.shape[0] for chunk in self.chunks)

    def _near(self, box: Box) -> tuple[Chunk, ...]:
        """The chunks that may reach the rows of `box`. There can be one for each of many ranks."""
        if len(self.chunks) == 1:
            return self.chunks
        first, end = (
            bisect_left(self.chunks, row, key=lambda chunk: chunk.box.corner[0])
            for row in (box.corner[0] - self._tallest + 1, box.corner[0] + box.shape[0])
        )
        return self.chunks[first:end]

    def read(self, box: Box, buffer: Buffer) -> Tensor:
        """The values in `box`, which last until `buffer` is used again."""
        parts = [chunk.part(chunk.box.overlap(box)) for chunk in self._near(box)]
        parts = [part for part in parts if part.numel]
        if len(parts) == 1:
            return parts[0].read(buffer)
        values = torch.empty(box.shape, dtype=self.dtype, device="cpu")
        for part in parts:
            part.box.of(values, box.corner).copy_(part.read(buffer))
        return values

    def load(self) -> Tensor:
        return self.read(self.box, Buffer()).contiguous()

    def has_values_of(self, other: "Stored") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        ours, theirs = Buffer(), Buffer()
        return self == other or all(
            torch.equal(_bytes_of(block.read(ours)), _bytes_of(other.read(block.box, theirs)))
            for block in self.blocks()
        )


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8)


@dataclass(frozen=True)
class Unreadable:
    """A tensor whose values are not plain numbers in the file."""

    kind: str
    is_weight: bool = True  # a sparse one is structure, such as a graph, and is not averaged


Leaves = dict[tuple[str, ...], object]  # all that a file holds, by the keys that lead to it
