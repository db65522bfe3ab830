"""Brings an accelerator's tensors to shadows kept on the CPU, a bounded batch at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..reference.update import pieces

Tensors = tuple[Tensor, ...]
Piece = tuple[Tensor, Tensor, bool]

BUFFER_BYTES = 64 << 20  # large enough that the wait for a batch is lost in its transfer
BUFFERS = 4  # later batches travel while the CPU kernel works on the first
_ALIGNMENT = 64
_on_read: ContextVar[Callable[[], None] | None] = ContextVar("on_read", default=None)


def is_offloaded(shadow: Tensor, param: Tensor) -> bool:
    return shadow.is_cpu and not param.is_cpu


@contextmanager
def reporting(on_read: Callable[[], None] | None) -> Iterator[None]:
    """In this block, `batches` calls `on_read` once its last copy is in the current stream."""
    token = _on_read.set(on_read)
    try:
        yield
    finally:
        _on_read.reset(token)


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _loads(pairs: Sequence[Piece]) -> list[list[Piece]]:
    """Pieces of the pairs, in lists that each fit one buffer."""
    loads: list[list[Piece]] = [[]]
    used = 0
    for shadow, param, copied in pairs:
        limit = BUFFER_BYTES // 4 // param.itemsize
        for target, source in pieces(shadow.detach(), param.detach(), limit=limit):
            if used + source.nbytes > BUFFER_BYTES:
                loads.append([])
                used = 0
            loads[-1].append((target, source, copied))
            used += _padded(source)
    return loads


def _new_buffer(load: list[Piece]) -> Tensor:
    """torch keeps pinned blocks, so each update gets the same ones back."""
    return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=load[0][1].is_cuda)


def _send(load: list[Piece], buffer: Tensor) -> tuple[list[Any], tuple[Tensors, Tensors, bytes]]:
    """Starts the copies. Returns the events of their arrival, and the batch."""
    shadows, sources, copied = zip(*load, strict=True)
    devices = {source.device for source in sources if source.is_cuda}
    staged, used = [], 0
    for source in sources:
        staged.append(buffer[used : used + source.nbytes].view(source.dtype).view(source.shape))
        # torch would apply a lazy view's sign on the host, before the values have arrived.
        source = source.resolve_conj().resolve_neg()
        # Only CUDA's copies have an event to wait for.
        staged[-1].copy_(source if source.is_cuda else source.cpu(), non_blocking=source.is_cuda)
        used += _padded(source)
    # A blocking event lets the waiting thread sleep, where it would spin on a core.
    events = [
        torch.cuda.current_stream(d).record_event(torch.cuda.Event(blocking=True)) for d in devices
    ]
    return events, (shadows, tuple(staged), bytes(copied))


def batches(pairs: Sequence[Piece]) -> Iterator[tuple[Tensors, Tensors, bytes]]:
    """Pieces of the shadows, the parameters' matching pieces on the host, and their `copied` flags.

    A batch has arrived when it is yielded, and is overwritten by a later one.
    """
    waiting = deque(_loads(pairs) if pairs else ())
    sent: deque[Any] = deque()
    free: list[Tensor] = []
    while waiting or sent:
        while waiting and len(sent) < BUFFERS:
            buffer = free.pop() if free else _new_buffer(waiting[0])
            sent.append((buffer, *_send(waiting.popleft(), buffer)))
            if not waiting and (on_read := _on_read.get()):
                on_read()
        buffer, events, batch = sent.popleft()
        for event in events:
            event.synchronize()
        yield batch
        free.append(buffer)
