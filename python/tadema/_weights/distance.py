"""How far the model is from its average, with no wait for a device and no large temporary."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed

from tadema_kernels import local, pieces, sharding, tensors_in

from .._core.average import Average, Pairs
from .partitioned import sharding_of

_CPU_BATCH, _ACCELERATOR_BATCH = 1 << 19, 1 << 23  # elements whose differences exist at a time


def _batches(pairs: list[tuple[Tensor, Tensor]], limit: int) -> Iterator[list[Any]]:
    batch, size = [], 0
    for pair in pairs:
        for part in pieces(*pair, limit=limit) if pair[0].numel() > limit else (pair,):
            batch.append(part)
            if (size := size + part[0].numel()) >= limit:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _squares(pairs: list[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
    """The sums of the squared differences, and of the squared live values."""
    gaps: list[Tensor] = []
    sizes: list[Tensor] = []
    for batch in _batches(pairs, _CPU_BATCH if device.type == "cpu" else _ACCELERATOR_BATCH):
        shadows, live = zip(*batch, strict=True)
        if live[0].itemsize < 4:  # its squares would overflow
            live = tuple([tensor.float() for tensor in live])
        if shadows[0].device != device:
            shadows = tuple([shadow.to(device, non_blocking=shadow.is_cpu) for shadow in shadows])
        gaps += torch._foreach_norm(torch._foreach_sub(live, shadows))
        sizes += torch._foreach_norm(live)
    return torch.stack([torch.stack(norms).square().sum().float() for norms in (gaps, sizes)])


@torch.no_grad()
def distance(average: Average, pairs: Pairs) -> Tensor:
    live = tensors_in(pairs.cells)
    # Tensors that are alike share their launches, and their sums over the ranks.
    kinds: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for place, shadow, tensor in zip(pairs.places, pairs.shadows, live, strict=True):
        if place not in pairs.model.buffers and (shadow.is_floating_point() or shadow.is_complex()):
            split, shadow, tensor = sharding(tensor), local(shadow), local(tensor)
            if (partition := pairs.model.partitions.get(place)) is not None:
                split = sharding_of(partition)
                shadow, tensor = partition.unpadded(shadow), partition.unpadded(tensor)
            kind = tensor.device, tensor.dtype, shadow.dtype, split and split[:2]
            kinds[kind].append((shadow, tensor))
    total = torch.zeros(2, dtype=torch.float32, device=local(live[0]).device)
    for (device, _, _, split), members in kinds.items():
        sums = _squares(members, device)
        if split:
            mesh, placements = split
            sums = sums.to(mesh.device_type, non_blocking=sums.is_cpu)
            for dim, placement in enumerate(placements):
                if not placement.is_replicate():
                    distributed.all_reduce(sums, group=mesh.get_group(dim))
        total += sums.to(total.device)
    if not average.is_whole:
        distributed.all_reduce(total, group=average.group)  # type: ignore[attr-defined]
    return torch.where(total[0] == 0, 0.0, total[0] / total[1]).sqrt()
