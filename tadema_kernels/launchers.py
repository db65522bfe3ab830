"""Runs one device's rows of a table on one back end, in one launch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .grid import tiles_per_block
from .rate import Rate
from .step import NO_STEP, DeviceStep, upload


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
        if self.cuda_index < 0:
            return torch.device("cpu")
        return torch.device("cuda", self.cuda_index)


def pack_job(rate: Rate, step: DeviceStep | None) -> bytes:
    """`Job` in csrc/step.h."""
    return (NO_STEP if step is None else step.pack()) + rate.pack()


class Launcher:
    """`module` is the back end's own code, as `backends` loaded it."""

    def __init__(self, module: Any, rows: Rows) -> None:
        self.module = module
        self.rows = rows
        self.device = rows.device

    def __call__(self, rate: Rate, step: DeviceStep | None) -> None:
        raise NotImplementedError


class CpuLauncher(Launcher):
    def __call__(self, rate: Rate, step: DeviceStep | None) -> None:
        rows, native = self.rows, self.module
        job, threads = pack_job(rate, step), torch.get_num_threads()
        native.run(rows.words, rows.size, rows.shadows, rows.traffic, job, threads, native.BEST_ISA)


class GpuLauncher(Launcher):
    """Keeps the device's copy of the rows valid for every launch that reads it."""

    def __init__(self, module: Any, rows: Rows) -> None:
        super().__init__(module, rows)
        # A copy a stream: it is uploaded, read and freed in that stream's order, with no event.
        self._tables: dict[int, Tensor] = {}

    def _host_table(self) -> Tensor:
        return torch.frombuffer(bytearray(self.rows.words), dtype=torch.int64)

    def __call__(self, rate: Rate, step: DeviceStep | None) -> None:
        with torch.cuda.device(self.rows.cuda_index):
            stream = torch._C._cuda_getCurrentRawStream(self.rows.cuda_index)
            if torch.cuda.is_current_stream_capturing():
                # The upload joins the graph, whose own memory pools then hold both ends of it.
                table = upload(self._host_table(), self.device)
            elif stream in self._tables:
                table = self._tables[stream]
            else:
                table = self._tables[stream] = upload(self._host_table(), self.device)
            self._launch(table, rate, step, stream)

    def _launch(self, table: Tensor, rate: Rate, step: DeviceStep | None, stream: int) -> None:
        raise NotImplementedError


class CudaLauncher(GpuLauncher):
    def _launch(self, table: Tensor, rate: Rate, step: DeviceStep | None, stream: int) -> None:
        rows = self.rows
        self.module.launch(
            rows.cuda_index,
            stream,
            table.data_ptr(),
            rows.size,
            rows.shadows,
            rows.blocks,
            tiles_per_block(rows.blocks),
            pack_job(rate, step),
        )


class TritonLauncher(GpuLauncher):
    def __call__(self, rate: Rate, step: DeviceStep | None) -> None:
        if self.module.INTERPRETED:
            self._launch(self._host_table(), rate, step, 0)
        else:
            super().__call__(rate, step)

    def _launch(self, table: Tensor, rate: Rate, step: DeviceStep | None, stream: int) -> None:
        self.module.launch(stream, table.data_ptr(), self.rows, pack_job(rate, step))
