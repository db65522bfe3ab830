"""Brings a GPU's tensors to shadows kept on the CPU, a bounded batch at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..reference.update import pieces

Tensors = tuple[Tensor, ...]

# Large enough that the wait after each batch is lost in the transfer's own time.
BUFFER_BYTES = 64 << 20
_ALIGNMENT = 64


def is_offloaded(shadow: Tensor, param: Tensor) -> bool:
    return shadow.is_cpu and param.is_cuda


def batches(
    pairs: Sequence[tuple[Tensor, Tensor, bool]],
) -> Iterator[tuple[Tensors, Tensors, bytes]]:
    """Pieces of the shadows, the parameters' matching pieces on the host, and their `copied` flags.

    A batch has arrived when it is yielded, and is overwritten by the next.
    """
    if not pairs:
        return
    devices = {param.device for _, param, _ in pairs if param.is_cuda}
    # torch keeps pinned blocks, so each update gets the same one back.
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=bool(devices))
    batch: list[tuple[Tensor, Tensor, bool]] = []

    def arrived() -> tuple[Tensors, Tensors, bytes]:
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        shadows, staged, copied = zip(*batch, strict=True)
        batch.clear()
        return shadows, staged, bytes(copied)

    used = 0
    for shadow, param, copied in pairs:
        limit = BUFFER_BYTES // 4 // param.itemsize
        for target, source in pieces(shadow.detach(), param.detach(), limit=limit):
            if used + source.nbytes > BUFFER_BYTES:
                yield arrived()
                used = 0
            staged = buffer[used : used + source.nbytes].view(source.dtype).view(source.shape)
            # torch would apply a lazy view's sign on the host, before the values have arrived.
            staged.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
            batch.append((target, staged, copied))
            used += -(-source.nbytes // _ALIGNMENT) * _ALIGNMENT
    yield arrived()
