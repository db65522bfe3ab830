"""Prints the memory that an EMA takes, over its shadows' bytes: `memory.py DEVICE MODEL`.

It is a process of its own, because the allocator of a used one hands out memory that it has kept.
MODEL is a name in models.py, or a number of 4096 x 4096 layers.
"""

import ctypes
import sys

import psutil
import torch
from models import build, layers

import tadema


def release_freed(device: str) -> None:
    """Has the allocator give back the memory that it keeps for reuse."""
    if device == "cuda":
        torch.cuda.empty_cache()
    elif hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def in_use(device: str) -> int:
    release_freed(device)
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return psutil.Process().memory_info().rss


def main(device: str, name: str) -> None:
    model = layers(int(name), 4096, 4096, device) if name.isdigit() else build(name, device)
    tadema.EMA(torch.nn.BatchNorm1d(1 << 16, device=device)).update()  # loads code, starts threads
    before = in_use(device)
    ema = tadema.EMA(model)
    ema.update()
    print((in_use(device) - before) / sum(shadow.nbytes for shadow in ema.shadows.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
