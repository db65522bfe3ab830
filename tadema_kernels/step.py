"""One optimizer step, as the kernels take it. Mirrors csrc/step.h."""

import ctypes
import struct
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from .rate import address, readable
from .reference.rules import NUMBERS, Rule
from .scalars import Scalar

MAX_STATES = 3
SETTINGS = 8  # of a group: lr, weight decay, whether that is decoupled, maximize, the rule's four
_LAYOUT = struct.Struct("=qQQQqQq")
NO_STEP = bytes(_LAYOUT.size)
_NUMBERS = frozenset({int, float, bool})


def upload(values: bytes | bytearray, device: torch.device) -> Tensor:
    """From pinned memory the host need not wait, and a CUDA graph can capture the copy."""
    on_host = torch.frombuffer(bytearray(values), dtype=torch.uint8)
    if device.type == "cuda":
        return on_host.pin_memory().to(device, non_blocking=True)
    return on_host.to(device)


class Step(NamedTuple):
    rule: Rule
    settings: list[Scalar]  # those of all groups, one after the other
    grad_scale: Tensor | None
    found_inf: Tensor | None
    counts: Tensor  # fp32, of each slot's earlier steps

    def pack(self, rows: bytes, device: torch.device) -> tuple[bytes, list[Tensor]]:
        """The struct, and the tensors that it points to. The first of those starts with `rows`.

        All that changes from step to step, the gradients' addresses too, goes in that one upload.
        """
        rule, settings, *scalars, counts = self
        remote = {}
        if not _NUMBERS.issuperset(map(type, settings)):
            remote = {i: v for i, v in enumerate(settings) if not getattr(v, "is_cpu", True)}
            settings = [0 if i in remote else float(value) for i, value in enumerate(settings)]
        host_counts = ctypes.string_at(counts.data_ptr(), counts.nbytes) if counts.is_cpu else b""
        words = upload(b"".join((rows, array("d", settings), host_counts)), device)
        for i, value in remote.items():
            words[len(rows) + 8 * i :][:8].view(torch.float64).copy_(value.reshape(1))
        groups = words.data_ptr() + len(rows)
        kept, fields = [words], [groups + 8 * len(settings), 0, 0, 0, 0]
        if not host_counts:
            kept.append(counts.to(device))
            fields[0] = kept[-1].data_ptr()
        for i, scalar in enumerate(scalars):
            if scalar is not None and (near := readable(scalar, device)) is not None:
                kept.append(near)
                fields[1 + 2 * i : 3 + 2 * i] = address(near)
        return _LAYOUT.pack(NUMBERS[rule], groups, *fields), kept
