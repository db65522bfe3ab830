"""Memory for shadows, backups and optimizer states, laid out as the model's own tensors are."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import compress, count
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import has_memory, is_dtensor, is_strided, is_traced, local, place, sharding

from .slabs import HUGE_PAGE, ask_for_huge_pages, carve

Device = torch.device | str | int | None
_PLAIN = frozenset({Tensor, nn.Parameter})
_LARGE = HUGE_PAGE // 2  # elements; in fp32, enough to hold a whole huge page wherever they start
_WORTH_WORDS = 1 << 14  # elements; torch compares one at a time, so wider ones are quicker
_dtype = attrgetter("dtype")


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
    only `alias_of` them leaves the engine, nothing can move them. On the CPU they lie in slabs.
    On a GPU each has memory of its own, which other processes need to share it.
    """
    if torch.is_inference_mode_enabled():  # they would have no version counter
        with torch.inference_mode(False):
            return allocate(tensors, dtypes, device, sealed)
    if not _PLAIN.issuperset(map(type, tensors)):
        tensors = [t if is_dtensor(t) else local(t).as_subclass(Tensor) for t in tensors]
    made: list[Any]
    if not sealed and dtypes is None and device is None:  # keywords cost a third more
        made = list(map(torch.empty_like, tensors))
        for tensor in compress(made, map(_LARGE.__le__, map(Tensor.numel, made))):
            _prepare_to_fill(tensor)
        return made
    made, base = list(tensors), None
    groups: defaultdict[Any, list[int]] = defaultdict(list)
    for i, tensor, dtype in zip(count(), tensors, dtypes or map(_dtype, tensors), strict=False):
        on_cpu = tensor.is_cpu if device is None else device.type == "cpu"
        seals = sealed and type(tensor) in _PLAIN
        if seals and on_cpu and (tensor.is_contiguous() or _is_channels_last(tensor)):
            # A change of memory format replaces just the convolutions', and frees their slabs.
            groups[dtype, tensor.ndim > 3].append(i)
            continue
        if on_cpu and is_traced(tensor):  # `empty_like` would wrap the new tensor for tracing
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        made[i] = torch.empty_like(tensor, dtype=dtype, device=device)
        if seals and made[i].is_cuda:
            base = torch.empty(0, device=made[i].device) if base is None else base
            view = base.view(0)
            view.data, made[i] = made[i], view
        elif tensor.numel() >= _LARGE:
            _prepare_to_fill(made[i])
    for (dtype, _), places in groups.items():
        for i, view in zip(places, carve([made[i] for i in places], dtype), strict=True):
            made[i] = view
    return made


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last)


def _prepare_to_fill(tensor: Tensor) -> None:
    own = local(tensor)
    if type(own) is Tensor and own.is_cpu and is_strided(own):
        ask_for_huge_pages(own.untyped_storage())


@torch.inference_mode(False)
def alias_of(view: Tensor) -> Tensor:
    """The same memory and version counter, in a storage of its own that cannot be resized."""
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.detach().set_(storage, 0, view.shape, view.stride())


def holders_of_memory(tensor: Tensor) -> int:
    """How many tensors share its storage, plus a constant."""
    storage = local(tensor).untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def fits(shadow: Tensor, live: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `shadow` has that dtype and device, and the layout that `allocate` gives."""
    if shadow.dtype != dtype or shadow.device != device or sharding(shadow) != sharding(live):
        return False
    strides, live, meta = local(shadow).stride(), local(live), torch.device("meta")
    return bool(strides == live.stride() or strides == allocate([live], None, meta)[0].stride())


def address(tensor: Any) -> Hashable:
    """Tells one tensor's memory from another's. Where there is none, the object stands for it."""
    own = local(tensor)
    has_place = isinstance(own, Tensor) and is_strided(own) and own.numel() and not own.is_meta
    return place(own) if has_place and has_memory(own) else id(tensor)


def is_borrowed(tensor: Tensor) -> bool:
    """Whether it is a constant in memory from elsewhere, such as NumPy's map of a file."""
    is_constant = type(tensor) in _PLAIN and tensor.is_cpu and not tensor.requires_grad
    return is_constant and is_strided(tensor) and not tensor.untyped_storage().resizable()


def holds(tensor: Tensor, values: Tensor) -> bool:
    """Whether copying `values` into this rank's part of `tensor` would change nothing."""
    own, other = local(tensor), local(values)
    if own.shape != other.shape or own.is_meta:
        return False
    other = other.to(own)
    if own.is_cpu and own.numel() >= _WORTH_WORDS:
        with suppress(RuntimeError):  # it has gaps, or an odd size or offset
            if torch.equal(*[t.detach().view(-1).view(torch.int64) for t in (own, other)]):
                return True
    return torch.equal(own, other) or bool(((own == other) | (own != own) & (other != other)).all())
