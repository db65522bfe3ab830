"""Where a tensor's values lie, also on devices whose addresses mean nothing."""

from collections.abc import Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

# These record operators for a compiler. Their tensors have no memory until a graph has run.
TRACED = frozenset({"lazy", "xla"})
# Elsewhere `data_ptr()` may be a handle, as on MPS, whose neighbours say nothing about overlap.
_ADDRESSED = frozenset({"cpu", "cuda", "xpu"})


def place(tensor: Tensor) -> tuple[Hashable, int]:
    """A space, and the first element's byte in it. Tensors in two spaces share nothing."""
    device = tensor.device
    if device.type in _ADDRESSED:
        return device, Tensor.data_ptr(tensor)
    if device.type in TRACED:  # it may have no storage, and torch crashes if asked for that
        return id(tensor), 0
    # torch keeps one Python object for a storage, for as long as that lives.
    return id(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize


def is_traced(tensor: Tensor) -> bool:
    return tensor.device.type in TRACED


def writing(*tensors: Tensor) -> AbstractContextManager[None]:
    """The mode for an update of them. Traced tensors can have no views in inference mode."""
    return torch.no_grad() if any(map(is_traced, tensors)) else torch.inference_mode()


def reach(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def has_memory(tensor: Tensor) -> bool:
    """False if its storage was freed or shrunk, or if it never had one."""
    try:
        if not tensor.numel() or is_traced(tensor):
            return True
        storage = tensor.untyped_storage()
        end = int(tensor.storage_offset()) * tensor.itemsize + reach(tensor)
        return storage.data_ptr() != 0 and end <= storage.nbytes()
    except RuntimeError:  # such as functorch's wrappers
        return False
