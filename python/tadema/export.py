"""A model's state dict under its plain names, as copies."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels.dtensor import is_dtensor

from .copying import Copier, allocate_all, allocate_like, whole
from .inventory import plain_names
from .shadows import Binding, Device


def raw_state(binding: Binding) -> dict[str, Any]:
    model = binding.inventory.model
    return model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model


def exposes_tracked_tensors(binding: Binding, state: dict[str, Any]) -> bool:
    """False where a state-dict hook has put something derived in a tracked tensor's place."""
    return set(map(id, binding.live)) <= set(map(id, state.values()))


def copy_state(
    binding: Binding, state: dict[str, Any], full: bool, device: Device, backend: str | None
) -> dict[str, Any]:
    """`state` with the average for each tracked tensor, in that tensor's dtype. Ties are kept."""
    place = None if device is None else torch.device(device)

    def allocate(tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=place or tensor.device)
        return allocate_like(tensor, device=place)

    averages = (
        list(map(allocate, binding.live)) if full else allocate_all(binding.live, None, place)
    )
    Copier(backend, "the export")(averages, binding.shadows, binding.names)
    copies: dict[int, Any] = dict(zip(map(id, binding.live), averages, strict=True))
    for value in state.values():
        if id(value) not in copies and isinstance(value, Tensor):
            plain = whole(value) if full else value
            plain = plain.detach()
            copies[id(value)] = plain.clone() if place is None else plain.to(place, copy=True)
        copies.setdefault(id(value), value)

    model = binding.inventory.model
    if not isinstance(model, nn.Module):
        return {name: copies[id(value)] for name, value in state.items()}
    values = map(copies.__getitem__, map(id, state.values()))
    result: Any = OrderedDict(zip(plain_names(model, state), values, strict=True))
    # The modules' format versions. A wrapped module comes after its wrapper, and so wins.
    versions = getattr(state, "_metadata", {})
    result._metadata = OrderedDict(
        zip(plain_names(model, versions), versions.values(), strict=True)
    )
    return result  # type: ignore[no-any-return]
