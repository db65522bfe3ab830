"""A model's state dict under its plain names, as copies."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import is_dtensor, tensors_in, whole

from .._core.average import Pairs
from .._core.memory import allocate
from .._torch.modules import plain_names
from .copier import Copier


def raw_state(pairs: Pairs) -> dict[str, Any]:
    model = pairs.model.model
    return model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model


def exposes_tracked_tensors(pairs: Pairs, state: dict[str, Any]) -> bool:
    """False where a state-dict hook has put something derived in a tracked tensor's place."""
    return set(map(id, state.values())).issuperset(map(id, tensors_in(pairs.cells)))


def copy_state(
    pairs: Pairs, state: dict[str, Any], full: bool, device: torch.device | None, copier: Copier
) -> dict[str, Any]:
    """`state` with the average for each tracked tensor, in that tensor's dtype. Ties are kept."""
    live = tensors_in(pairs.cells)

    def gathering(tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device or tensor.device)
        return allocate([tensor], None, device)[0]

    averages = list(map(gathering, live)) if full else allocate(live, None, device)
    copier.prepare(averages, pairs.shadows, pairs.names)()
    copies: dict[int, Any] = dict(zip(map(id, live), averages, strict=True))
    for value in state.values():
        if id(value) not in copies and isinstance(value, Tensor):
            plain = (whole(value) if full else value).detach()
            copies[id(value)] = plain.clone() if device is None else plain.to(device, copy=True)
    values = map(copies.get, map(id, state.values()), state.values())

    model = pairs.model.model
    if not isinstance(model, nn.Module):
        return dict(zip(state, values, strict=True))
    result: Any = OrderedDict(zip(plain_names(model, state), values, strict=True))
    # The modules' format versions. A wrapped module comes after its wrapper, and so wins.
    versions = getattr(state, "_metadata", {})
    result._metadata = OrderedDict(
        zip(plain_names(model, versions), versions.values(), strict=True)
    )
    return result  # type: ignore[no-any-return]
