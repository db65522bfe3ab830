"""Copies between a model, its average, a backup and a checkpoint."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels.checks import check_match
from tadema_kernels.dtensor import ShardingMismatchError, is_dtensor, local, sharding
from tadema_kernels.lists import Lists
from tadema_kernels.plan import Plan
from tadema_kernels.rate import COPY, Rate

from .interrupts import note_collective

_PLAIN = frozenset({Tensor, nn.Parameter})


def allocate_all(
    tensors: Sequence[Tensor],
    dtypes: Sequence[torch.dtype | None] | None = None,
    device: torch.device | str | None = None,
) -> list[Tensor]:
    """Tensors with the same layout and sharding, which keeps the pairs on the kernels' path."""
    if torch.is_inference_mode_enabled():  # they would have no version counter
        with torch.inference_mode(False):
            return allocate_all(tensors, dtypes, device)
    if not _PLAIN.issuperset(map(type, tensors)):
        tensors = [
            t if type(t) in _PLAIN or is_dtensor(t) else t.as_subclass(Tensor) for t in tensors
        ]
    if dtypes is None and device is None:  # keywords cost a third more
        return list(map(torch.empty_like, tensors))
    pairs = zip(tensors, dtypes or repeat(None), strict=False)
    return [torch.empty_like(tensor, dtype=dtype, device=device) for tensor, dtype in pairs]


def allocate_like(
    tensor: Tensor, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    return allocate_all([tensor], [dtype], device)[0]


def _copying_plan(backend: str | None) -> Plan:
    # A named kernel would refuse the copies between devices that loading and backups need.
    return Plan("reference" if backend == "reference" else None, copying=True)


def unusual(tensors: tuple[Tensor, ...], backend: str | None) -> Sequence[int]:
    """The places of those that are not ordinary and flat; far quicker than checking each."""
    leftovers = set(_copying_plan(backend).read(Lists.of_pairs(tensors, tensors)).leftovers)
    # The table sees a storage that was freed, but not one that was only shrunk.
    return [
        i
        for i, tensor in enumerate(map(local, tensors))
        if i in leftovers
        or tensor.untyped_storage().nbytes()
        < tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    ]


def fits(shadow: Tensor, live: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `shadow` has that dtype and device, and the layout that `allocate_like` gives."""
    if shadow.dtype != dtype or shadow.device != device or sharding(shadow) != sharding(live):
        return False
    strides, live = local(shadow).stride(), local(live)
    return bool(strides == live.stride() or strides == allocate_like(live, device="meta").stride())


@torch.no_grad()
def whole(tensor: Any) -> Any:
    """A DTensor gathered from all ranks, which must all ask; anything else as it is."""
    if not is_dtensor(tensor):
        return tensor
    note_collective()
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def _sharded_like(source: Tensor, target: Any) -> Tensor:
    if sharding(source) == sharding(target):
        return source
    if not is_dtensor(target):
        return whole(source)  # type: ignore[no-any-return]
    from torch.distributed.tensor import distribute_tensor

    mesh = target.device_mesh
    return distribute_tensor(whole(source).detach(), mesh, target.placements, src_data_rank=None)


class Copier:
    """Copies lists of tensors, all or nothing, in one launch a device."""

    def __init__(self, backend: str | None, into: str, out_of: str = "the average") -> None:
        self._plan = _copying_plan(backend)
        self._owners = (out_of, into)

    def prepare(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor], names: Sequence[str]
    ) -> Callable[[Rate], None]:
        """Checks the pairs, and returns the function that copies them."""

        def label(i: int, written: bool) -> str:
            return f"{names[i]!r} in {self._owners[written]}"

        try:
            return self._plan.prepare(tuple(targets), tuple(sources), label)
        except ShardingMismatchError:
            for i, pair in enumerate(zip(targets, sources, strict=True)):
                check_match(*pair, label(i, True), label(i, False), copying=True)

        def reshard_and_copy(rate: Rate) -> None:
            """One at a time, so that no rank holds more than one whole tensor."""
            for target, source, name in zip(targets, sources, names, strict=True):
                self([target], [_sharded_like(source, target)], [name], rate)

        return reshard_and_copy

    def __call__(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        names: Sequence[str],
        rate: Rate = COPY,
    ) -> None:
        if not self._plan.repeat(tuple(targets), tuple(sources), None, rate):
            self.prepare(targets, sources, names)(rate)
