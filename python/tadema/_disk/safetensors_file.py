"""Finds the tensors in a safetensors file. The library does not say where their bytes lie."""

import json
import math
from pathlib import Path
from typing import BinaryIO

import torch

from .stored import Box, Chunk, Leaves, Stored, Unreadable

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def recognises(head: bytes) -> bool:
    """Eight bytes give the length of a JSON header, which is under 4 GB."""
    return head[4:9] == b"\0\0\0\0{"


def read(path: Path, file: BinaryIO, size: int) -> Leaves:
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(length, size)))
    header.pop("__metadata__", None)
    leaves: Leaves = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            leaves[name,] = Unreadable(f"tensor of dtype {entry['dtype']}")
            continue
        shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        box = Box((0,) * len(shape), shape)
        chunk = Chunk(path, 8 + length + begin, _DTYPES[entry["dtype"]], box, stride)
        if min((begin, *shape)) < 0 or chunk.span != end - begin:
            raise ValueError(f"the bytes of {name!r} do not fit its shape")
        if chunk.start + chunk.span > size:
            raise ValueError("it is truncated")
        leaves[name,] = Stored.whole(chunk)
    return leaves
