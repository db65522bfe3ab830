"""Memory for shadows, backups and optimizer states, laid out as the model's own tensors are."""

from collections.abc import Sequence
from itertools import accumulate, repeat
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import is_dtensor, is_strided, local, sharding

Device = torch.device | str | int | None
_PLAIN = frozenset({Tensor, nn.Parameter})
_SMALL = 1 << 16  # elements; to look at a larger tensor costs nothing beside its update
_ALIGNMENT = 16  # elements


def checked_device(device: Device, what: str = "the average") -> torch.device | None:
    if device is None:
        return None
    if isinstance(device, torch.dtype):
        raise TypeError("expected a device; the shadows' dtype is EMA(..., dtype=...)")
    # Making a tensor there gives "cuda" its index, and fails now if there is no such device.
    probe = torch.empty(0, device=device)
    if probe.is_meta:
        raise ValueError(f"on the meta device {what} would be lost")
    return probe.device


def allocate(
    tensors: Sequence[Tensor],
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
    sealed: bool = False,
) -> list[Tensor]:
    """Tensors with the same layout and sharding, which keeps the pairs on the kernels' path.

    With `sealed`, they are views where they can be. Views share a version counter, and as long as
    only `alias_of` them leaves the engine, nothing can move them. On the CPU the small ones lie in
    one slab a dtype. On a GPU each has memory of its own, which other processes need to share it.
    """
    if torch.is_inference_mode_enabled():  # they would have no version counter
        with torch.inference_mode(False):
            return allocate(tensors, dtypes, device, sealed)
    if not _PLAIN.issuperset(map(type, tensors)):
        tensors = [t if is_dtensor(t) else local(t).as_subclass(Tensor) for t in tensors]
    if dtypes is None and device is None:  # keywords cost a third more
        return list(map(torch.empty_like, tensors))
    made: list[Any] = []
    slabs: dict[Any, list[int]] = {}
    base = None
    for tensor, dtype in zip(tensors, dtypes or repeat(None), strict=False):
        on_cpu = tensor.is_cpu if device is None else device.type == "cpu"
        seals = sealed and type(tensor) in _PLAIN
        if seals and on_cpu and tensor.numel() <= _SMALL and tensor.is_contiguous():
            slabs.setdefault(dtype, []).append(len(made))
            made.append(tensor)
            continue
        made.append(torch.empty_like(tensor, dtype=dtype, device=device))
        if seals and made[-1].is_cuda:
            base = torch.empty(0, device=made[-1].device) if base is None else base
            view = base.view(0)
            view.data, made[-1] = made[-1], view
    for dtype, places in slabs.items():
        starts = [0, *accumulate([made[i].numel() + _ALIGNMENT - 1 & -_ALIGNMENT for i in places])]
        carve = torch.empty(starts.pop(), dtype=dtype, device="cpu").as_strided
        for i, start in zip(places, starts, strict=True):
            made[i] = carve(made[i].shape, made[i].stride(), start)
    return made


@torch.inference_mode(False)
def alias_of(view: Tensor) -> Tensor:
    """The same memory and version counter, in a storage of its own that cannot be resized."""
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.detach().set_(storage, 0, view.shape, view.stride())


def fits(shadow: Tensor, live: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `shadow` has that dtype and device, and the layout that `allocate` gives."""
    if shadow.dtype != dtype or shadow.device != device or sharding(shadow) != sharding(live):
        return False
    strides, live, meta = local(shadow).stride(), local(live), torch.device("meta")
    return bool(strides == live.stride() or strides == allocate([live], None, meta)[0].stride())


def address(tensor: Any) -> int:
    """Tells one tensor's memory from another's. Where there is none, the object stands for it."""
    own = local(tensor)
    has_address = isinstance(own, Tensor) and is_strided(own) and own.numel()
    return (has_address and Tensor.data_ptr(own)) or id(tensor)


def is_borrowed(tensor: Tensor) -> bool:
    """Whether it is a constant in memory from elsewhere, such as NumPy's map of a file."""
    is_constant = type(tensor) in _PLAIN and tensor.is_cpu and not tensor.requires_grad
    return is_constant and is_strided(tensor) and not tensor.untyped_storage().resizable()


def holds(tensor: Tensor, values: Tensor) -> bool:
    """Whether copying `values` into this rank's part of `tensor` would change nothing."""
    own, other = local(tensor).detach(), local(values).detach()
    if own.shape != other.shape or own.is_meta:
        return False
    other = other.to(own)
    return torch.equal(own, other) or bool(((own == other) | (own != own) & (other != other)).all())
