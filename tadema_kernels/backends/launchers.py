"""Runs one device's rows of a table on one back end, in one launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from ..rate import Rate
from ..step import NO_STEP, Step, upload
from .grid import tiles_per_block

_CPU = torch.device("cpu")
# The public `current_stream()` takes microseconds.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Rows(NamedTuple):
    """One device's part of a table: `DeviceRows` in csrc/table.h."""

    cuda_index: int  # -1 for the CPU
    words: bytes
    size: int
    shadows: int
    blocks: int
    traffic: int
    kinds: int

    @property
    def device(self) -> torch.device:
        return _CPU if self.cuda_index < 0 else torch.device("cuda", self.cuda_index)


class Launcher:
    """`module` is the back end's own code, as `choice` loaded it."""

    def __init__(self, module: Any, rows: Rows) -> None:
        self.module, self.rows = module, rows

    def __call__(self, rate: Rate, step: Step | None, capturing: bool) -> None:
        raise NotImplementedError


class CpuLauncher(Launcher):
    def __call__(self, rate: Rate, step: Step | None, capturing: bool) -> None:
        _, words, size, shadows, _, traffic, _ = self.rows
        if rate.decay is not None or rate.device_step is not None:
            rate = rate.on(_CPU)
        packed, _kept = (NO_STEP, None) if step is None else step.pack(b"", _CPU)
        job, native = packed + rate.packed, self.module
        native.run(words, size, shadows, traffic, job, get_num_threads(), native.BEST_ISA)


class GpuLauncher(Launcher):
    """Keeps the device's copy of the rows valid for every launch that reads it."""

    def __init__(self, module: Any, rows: Rows) -> None:
        self.module, self.rows, self.device = module, rows, rows.device
        self.tiles = tiles_per_block(rows.blocks)
        # A copy a stream: it is uploaded, read and freed in that stream's order, with no event.
        self._tables: dict[int, Tensor] = {}

    def __call__(self, rate: Rate, step: Step | None, capturing: bool) -> None:
        index, words, size, shadows, blocks, _, kinds = self.rows
        if index >= 0 and index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(rate, step, torch.cuda.is_current_stream_capturing())
        stream = current_stream(index) if index >= 0 else 0  # else it is Triton's interpreter
        if rate.decay is not None or rate.device_step is not None:
            rate = rate.on(self.device)
        packed = NO_STEP
        if step is not None:
            packed, (table, *_kept) = step.pack(words, self.device)
        elif capturing:  # the upload joins the graph, whose memory pools then hold both its ends
            table = upload(words, self.device)
        elif stream in self._tables:
            table = self._tables[stream]
        else:
            table = self._tables[stream] = upload(words, self.device)
        job, grid = packed + rate.packed, (blocks, self.tiles)
        self.module.launch(index, stream, table.data_ptr(), size, shadows, *grid, job, kinds)
