"""Advances counts that live on a device, and looks up their decays, in one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .backends import choice
from .backends.launchers import current_stream
from .rate import Rate, address, readable


def tick(clocks: Sequence[Tensor], skip: Tensor | None, backend: str | None) -> Rate:
    """Counts one update on each clock, unless `skip` is nonzero, and returns the update's rate.

    A clock is an fp64 vector: the updates added on the device, that number when the decays were
    written, the count that it adds to, and the decays. Those must reach the coming update.
    """
    device = clocks[0].device
    result = torch.empty(len(clocks) + 1, dtype=torch.float64, device=device)
    skip = readable(skip, device)
    if device.type == "cuda" and (module := choice.kernel_for(backend, device)[1]):
        with torch.cuda.device(device):
            place = device.index, current_stream(device.index), result.data_ptr()
            module.tick(*place, *address(skip), *map(Tensor.data_ptr, clocks))
    else:
        goes = torch.ones((), dtype=torch.bool, device=device) if skip is None else skip.sum() == 0
        for k, clock in enumerate(clocks):
            decay = clock.take((3 + clock[0] - clock[1]).long())
            result[k] = torch.where(goes, decay, 1.0)
            clock[0] += goes
        result[-1] = torch.stack([clock[0] + clock[2] for clock in clocks]).max()
    return Rate((), decay=result[:-1], device_step=result[-1])
