"""Under distributed training, every rank takes a snapshot and rank 0 writes it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_writer() -> bool:
    return not _is_distributed() or dist.get_rank() == 0


def on_writer(action: Callable[[], T]) -> T:
    """Runs `action` on rank 0. Every rank gets its result or its error, so that none hangs."""
    if not _is_distributed():
        return action()
    outcome: list[Any] = [None]
    if is_writer():
        try:
            outcome = [action()]
        except Exception as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: T = outcome[0]
    return result
