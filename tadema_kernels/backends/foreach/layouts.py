"""Notices a change in any of many tensors, with no loop in Python and no extension of our own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import add, attrgetter, le, mul
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_READERS: tuple[Callable[[Any], object], ...] = (
    type,
    *map(attrgetter, ("dtype", "shape", "device")),
    Tensor.stride,
    Tensor.is_neg,
)
_itemsize, _nbytes = map(attrgetter, ("itemsize", "nbytes"))


def _read(tensors: Sequence[Tensor]) -> list[list[object]]:
    return [list(map(reader, tensors)) for reader in _READERS]


def compiled_check(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """torch.compile's own, several times quicker than `_read`. It is private, and may go."""
    with suppress(AttributeError, TypeError):
        kind = torch._C._dynamo.guards.TensorGuards
        return kind(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return None


class Layouts:
    """All that matters of some tensors but their addresses. It does not keep them alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._facts, self._check = _read(tensors), compiled_check(tensors)

    def hold(self, tensors: Sequence[Any]) -> bool:
        """May raise for what is no dense tensor."""
        if self._check and len(tensors) == len(self._facts[0]) and self._check(*tensors):
            return True
        if _read(tensors) != self._facts:
            return False
        self._check = compiled_check(tensors)  # it also minds `requires_grad` and autocast
        return True


def have_memory(tensors: Sequence[Tensor]) -> bool:
    """`places.has_memory` for all of some dense tensors, none of them traced."""
    storages = list(map(Tensor.untyped_storage, tensors))
    starts = map(mul, map(Tensor.storage_offset, tensors), map(_itemsize, tensors))
    ends = map(add, starts, map(_nbytes, tensors))
    is_inside = all(map(le, ends, map(UntypedStorage.nbytes, storages)))
    return is_inside and all(map(UntypedStorage.data_ptr, storages))
