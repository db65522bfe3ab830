"""Finds the shadows in which a plain lerp has left a NaN, and gives them their live values."""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite

import torch
from torch import Tensor

from ...places import is_traced, writing
from ...reference.update import pieces


@torch.no_grad()
def not_finite(tensors: Sequence[Tensor]) -> list[int]:
    """The places of those that may hold an infinity or a NaN. The host waits for their devices."""
    alike = defaultdict(list)
    for i, tensor in enumerate(tensors):
        if tensor.is_floating_point() and tensor.numel():
            alike[tensor.device, tensor.dtype].append(i)
    found = []
    for places in alike.values():
        norms = torch.stack(torch._foreach_norm([tensors[i] for i in places])).tolist()
        found += [i for i, norm in zip(places, norms, strict=True) if not isfinite(norm)]
    return found


def heal(shadow: Tensor, param: Tensor) -> None:
    with writing(shadow, param):
        for own, live in [(shadow, param)] if is_traced(shadow) else pieces(shadow, param):
            own.copy_(torch.where(own.isfinite(), own, live.to(own)))
