"""DTensors, whose local shards are what the kernels update."""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

import torch

# `to_local()` would take microseconds. FSDP2 may replace this attribute, so it is read each time.
_LOCAL = "_local_tensor"
_WRAPPED: dict[type, str] = {}  # by a subclass, the attribute that may have all its values


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, _LOCAL)


def local(tensor: Any) -> Any:
    """The tensor that has the values: this rank's shard of a DTensor, or what a wrapper wraps."""
    tensor = getattr(tensor, _LOCAL, tensor)
    if not hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "wait"):
        return tensor
    if type(tensor) not in _WRAPPED:  # such as torchao's for float8 training, which may add a scale
        parts = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
        names = [name for name, part in parts.items() if part is not None and part.dim()]
        _WRAPPED[type(tensor)] = names[0] if len(names) == 1 else ""
    inner = getattr(tensor, _WRAPPED[type(tensor)], tensor)
    return inner if (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) else tensor


def sharding(tensor: Any) -> tuple[Any, ...] | None:
    if not hasattr(tensor, _LOCAL):
        return None
    return tensor.device_mesh, tensor.placements, tensor.shape


def specs(columns: Iterable[Iterable[Any]]) -> list[Any]:
    """What decides each tensor's sharding; far quicker to gather and compare than that."""
    return list(map(getattr, chain(*columns), repeat("_spec"), repeat(None)))


@torch.no_grad()
def whole(tensor: Any) -> Any:
    """A DTensor gathered from all ranks, which must all ask; anything else as it is."""
    if not is_dtensor(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def sharded_like(source: Any, target: Any) -> Any:
    """The values of `source`, split as those of `target` are. Every rank must ask."""
    if sharding(source) == sharding(target):
        return source
    if not is_dtensor(target):
        return whole(source)
    from torch.distributed.tensor import distribute_tensor

    mesh = target.device_mesh
    return distribute_tensor(whole(source).detach(), mesh, target.placements, src_data_rank=None)
