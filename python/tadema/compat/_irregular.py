"""Pairs that the originals take and the kernels cannot, as they are.

Those are shards, tensors on another device, other subclasses, and views of one another.
"""

import importlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tadema_kernels.capture import check_capturable, is_capturing
from tadema_kernels.checks import KERNEL_DTYPES, Label, check_shape, check_tensor, is_strided
from tadema_kernels.plan import Plan
from tadema_kernels.rate import Rate, scramble

from ..interrupts import note_collective


def _is_opaque(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or not is_strided(tensor)
        or tensor.dtype not in KERNEL_DTYPES
    )


def _is_partitioned(tensor: Any) -> bool:
    """ZeRO-3 leaves a parameter empty between its uses."""
    return hasattr(tensor, "ds_shape") and tensor.shape != tensor.ds_shape


def any_partitioned(tensors: Sequence[Any]) -> bool:
    return any(map(hasattr, tensors, repeat("ds_shape")))


def is_regular(shadow: Any, live: Any) -> bool:
    return (
        isinstance(shadow, Tensor)
        and isinstance(live, Tensor)
        and shadow.device == live.device
        and not (_is_opaque(shadow) or _is_opaque(live) or _is_partitioned(live))
    )


def check_shapes(shadow: Any, live: Any, shadow_name: str, live_name: str) -> None:
    for tensor, name in ((shadow, shadow_name), (live, live_name)):
        if not isinstance(tensor, Tensor) or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            check_tensor(tensor, name)
    shape = getattr(live, "ds_shape", live.shape)
    check_shape(shadow.shape, shape, shadow_name, live_name)


def _local_shards(shadow: Any, live: Any, shadow_name: str, live_name: str) -> tuple[Any, Any]:
    """This rank's parts of two DTensors. Any other pair comes back as it is."""
    sharded = [hasattr(tensor, "_local_tensor") for tensor in (shadow, live)]
    if not any(sharded):
        return shadow, live
    if not all(sharded) or shadow.device_mesh != live.device_mesh:
        raise TypeError(
            f"{shadow_name} and {live_name} must be DTensors on one mesh, or neither a DTensor; "
            "shard the average as the model is sharded"
        )
    if shadow.placements != live.placements:
        note_collective()
        live = live.detach().redistribute(placements=shadow.placements)
    return shadow._local_tensor, live._local_tensor


def _covered(pairs: dict[int, tuple[Tensor, Tensor]]) -> list[int]:
    """The pairs that are views into another pair, and so get their update through it."""
    spans = sorted(
        (shadow.data_ptr(), -shadow.nbytes, i, live.data_ptr() - shadow.data_ptr())
        for i, (shadow, live) in pairs.items()
        if shadow.is_contiguous() and live.is_contiguous()
    )
    covered, end, shift = [], 0, 0
    for begin, minus_size, i, own_shift in spans:
        if begin - minus_size <= end and own_shift == shift:
            covered.append(i)
        else:
            end, shift = begin - minus_size, own_shift
    return covered


def _update_through_torch(shadow: Tensor, live: Tensor, rate: Rate, copied: bool) -> None:
    """For tensors whose values only their own operators can reach."""
    weight, key = rate.on(shadow.device).resolve()
    is_real = shadow.is_floating_point() or shadow.is_complex()
    if copied or not (is_real and is_strided(shadow)) or (rate.decay is None and rate.weight == 1):
        shadow.copy_(live)
        return
    wide = torch.float32 if shadow.itemsize < 4 else shadow.dtype
    old, new = shadow.to(wide), live.to(wide)
    moved = old + weight * (new - old)
    if wide != shadow.dtype:  # noise of half a step either way makes the rounding unbiased
        spacing = moved.abs().log2().floor().exp2() * torch.finfo(shadow.dtype).eps
        moved = torch.where(old == new, old, moved + spacing * (key / 2**32 - 0.5))
    shadow.copy_(torch.where(moved.isfinite(), moved, new))


def _update_singly(shadow: Tensor, live: Tensor, rate: Rate, label: Label, copied: bool) -> None:
    """One tensor is fetched at a time, so that no second copy of the model is ever held."""
    gathered: Any = nullcontext()
    if _is_partitioned(live):
        gathered = importlib.import_module("deepspeed").zero.GatheredParameters(live)
    with gathered, torch.no_grad():
        near = live.to(shadow.device)
        if _is_opaque(shadow) or _is_opaque(near):
            _update_through_torch(shadow, near, rate, copied)
        else:
            Plan().prepare((shadow,), (near,), label, bytes([copied]))(rate)


def prepare(
    plan: Plan,
    shadows: Sequence[Tensor],
    live: Sequence[Tensor],
    label: Label,
    copied: bytes | None,
) -> Callable[[Rate], None]:
    """`plan.prepare` for any lists. What a kernel can take still goes in one launch."""
    flags = copied or bytes(len(shadows))
    fused: dict[int, tuple[Tensor, Tensor]] = {}
    single: dict[int, tuple[Tensor, Tensor]] = {}
    for i, pair in enumerate(zip(shadows, live, strict=True)):
        names = label(i, True), label(i, False)
        check_shapes(*pair, *names)
        for tensor, name in zip(pair, names, strict=True) if is_capturing() else ():
            check_capturable(tensor, name)
        pair = _local_shards(*pair, *names)
        (fused if is_regular(*pair) else single)[i] = pair
    for i in _covered(fused):
        del fused[i]
    places = list(fused)
    run_fused = plan.prepare(
        tuple(shadow for shadow, _ in fused.values()),
        tuple(tensor for _, tensor in fused.values()),
        lambda i, written: label(places[i], written),
        bytes(flags[i] for i in places),
    )

    def label_of(i: int) -> Label:
        return lambda _, written: label(i, written)

    def run(rate: Rate) -> None:
        if rate.skips:
            return
        # These go first: a subclass that lacks an operator only says so when it is used.
        for i, pair in single.items():
            own_rate = replace(rate, seed=rate.seed ^ scramble(i + 1))
            _update_singly(*pair, own_rate, label_of(i), bool(flags[i]))
        run_fused(rate)
        increment_version(shadows)  # a DTensor counts apart from its shard

    return run
