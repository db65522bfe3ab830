"""Averages checkpoints once, and prints the seconds and the added bytes: `WAY OUTPUT INPUT...`.

It is a process of its own, because the peak of memory is the whole process's.
"""

import os
import re
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import tadema


def load_and_add(paths: list[str], output: str) -> None:
    """The way of timm's script: load each whole, add it in float64, divide, and save fp32."""
    is_safetensors = output.endswith(".safetensors")
    sums: dict[str, torch.Tensor] = {}
    for path in paths:
        for name, tensor in (load_file if is_safetensors else torch.load)(path).items():
            if name in sums:
                sums[name] += tensor  # with no float64 copy, which would only slow it
            else:
                sums[name] = tensor.double()
    means = {name: total.div_(len(paths)).float() for name, total in sums.items()}
    (save_file if is_safetensors else torch.save)(means, output)


def ours(paths: list[str], output: str) -> None:
    tadema.average_checkpoints(paths, output, progress=False)


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


way, output, *paths = sys.argv[1:]
before, start = resident("VmRSS"), time.perf_counter()
{"tadema": ours, "timm": load_and_add}[way](paths, output)
returned = time.perf_counter()
with open(output, "rb") as file:  # tadema has already waited for the disk
    os.fsync(file.fileno())
print(returned - start, time.perf_counter() - start, resident("VmHWM") - before)
