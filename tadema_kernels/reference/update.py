"""The update in plain PyTorch, for any layout and device. The kernels' averages match it
bit for bit.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..places import writing
from ..rate import HAVE_FLOAT64, WORD, Blend, Rate, scramble
from ..scalars import Scalar, where
from ..step import SETTINGS, Step

# Temporaries are at most this many elements: few enough for a CPU's cache, and enough on an
# accelerator to cover the cost of a launch.
_CPU_PIECE, _ACCELERATOR_PIECE = 1 << 16, 1 << 21


def _split(tensors: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    lead = tensors[0]
    if lead.numel() <= limit:
        yield tensors
    elif len(lead) == 1:
        yield from _split([tensor[0] for tensor in tensors], limit)
    else:
        rows = max(1, limit // lead[0].numel())
        for start in range(0, len(lead), rows):
            yield from _split([tensor[start : start + rows] for tensor in tensors], limit)


def pieces(*tensors: Tensor, limit: int | None = None) -> Iterator[list[Tensor]]:
    """Matching views, never 0-d, that cover the tensors in the order of the first one's memory."""
    # torch would take a stride that differs on a dimension of size 1 for a partial overlap.
    tensors = tuple(tensor.squeeze() for tensor in tensors)
    lead = tensors[0]
    order = sorted(range(lead.dim()), key=lead.stride, reverse=True)
    # Only a copy gets here with an expanded destination, which torch refuses to write whole.
    once = (None, *(slice(1 if lead.stride(dim) == 0 else None) for dim in order))
    limit = limit or (_CPU_PIECE if lead.is_cpu else _ACCELERATOR_PIECE)
    return _split([tensor.permute(order)[once] for tensor in tensors], limit)


def _reals(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _write(target: Tensor, new: Tensor, condition: Scalar) -> None:
    """`new` may be complex numbers as `_reals` gives them."""
    if target.is_complex() and not new.is_complex():
        new = torch.view_as_complex(new.contiguous())
    target.copy_(where(condition, new, target))


def _noise(key: Scalar, first: int, like: Tensor) -> Tensor:
    elements = torch.arange(first, first + like.numel(), device=like.device).view(like.shape)
    x = key + (elements & WORD) * 0x9E3779B1 & WORD
    noise: Tensor = ((x ^ x >> 15) * 0x85EBCA6B & WORD) >> 16
    return noise.int()


def _round_stochastically(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    limits = torch.finfo(dtype)
    dropped = 16 if dtype == torch.bfloat16 else 13
    magnitude = x.abs()
    # fp16's subnormals are spaced as its first normal numbers are, so they are rounded there.
    lift: Scalar = 0.0
    if dtype == torch.float16:
        lift = (magnitude < limits.tiny).float() * limits.tiny
    bits = (magnitude + lift).view(torch.int32) + (noise >> 16 - dropped) >> dropped << dropped
    rounded = (bits.view(torch.float32) - lift).copysign(x)
    return torch.where(magnitude <= limits.max, rounded, x).to(dtype)


def dither_of(x: Tensor, fraction: Scalar) -> Tensor:
    """Dither::of in csrc/element.h."""
    scaled: Tensor = x * where(fraction < 0, 2.0**-23 - 2.0**-46, 2.0**-23)
    ulp = (scaled.view(torch.int32) >> 23 << 23).view(torch.float32)
    return ulp.mul_(fraction)


def _averaged(shadow: Tensor, param: Tensor, blend: Blend, first: int) -> Tensor:
    s, (weight, key, dither) = shadow.to(param.dtype), blend
    from_param, gap = weight > 0.5, param - s
    increment = where(from_param, weight - 1, weight) * gap
    if s.dtype == torch.float32:
        increment += dither_of(s, dither)
    moved = where(from_param, param, s) + increment
    result = torch.where(gap.isfinite() & (gap != 0), moved, param)
    if shadow.itemsize == 2:
        return _round_stochastically(result, shadow.dtype, _noise(key, first, result))
    return result


def _updated(shadow: Tensor, param: Tensor, blend: Blend, first: int) -> Tensor:
    weight = blend.weight
    wide = param.to(torch.float64 if shadow.dtype == torch.float64 else torch.float32)
    if not isinstance(weight, Tensor) and weight == 1:
        return wide.to(shadow.dtype)
    averaged = _averaged(shadow, wide, blend, first)
    if isinstance(weight, Tensor):
        return torch.where(weight == 1, wide.to(shadow.dtype), averaged)
    return averaged


def update_pair(shadow: Tensor, param: Tensor, rate: Rate, index: int, copied: bool) -> None:
    """Updates one checked pair. `index` is its place in the list, which keys the noise."""
    weight, key, dither = rate.resolve(shadow.device)
    key = scramble(key ^ index)
    writes = weight > 0
    if copied or not (shadow.is_floating_point() or shadow.is_complex()):
        weight = 1.0
    only_copies = shadow.dtype == param.dtype and not isinstance(weight, Tensor) and weight == 1
    first = 0
    with writing(shadow, param):
        for target, source in pieces(shadow, param):
            new = source.to(target.device)
            if not only_copies:
                new = _updated(_reals(target), _reals(new), Blend(weight, key, dither), first)
                first += new.numel()
            _write(target, new, writes)


def _spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The gap between the numbers of `dtype` at `x`, or twice that just below a power of two."""
    return x.abs().log2().floor().exp2() * torch.finfo(dtype).eps


def update_opaque(shadow: Tensor, param: Tensor, rate: Rate, index: int, copied: bool) -> None:
    """`update_pair` for tensors whose values only their own operators can reach."""
    weight, key, dither = rate.resolve(shadow.device)
    is_real = shadow.is_floating_point() or shadow.is_complex()
    if copied or not is_real or shadow.layout != torch.strided or rate.weights == (1,):
        shadow.copy_(param)
        return
    wide = torch.float32 if shadow.itemsize < 4 else shadow.dtype
    old, new = shadow.to(wide), param.to(wide)
    increment = weight * (new - old)
    if wide == torch.float32:  # a view of its bits is not among the operators that it must have
        increment = increment + torch.where(old == new, 0.0, _spacing(old, wide) * dither)
    moved = old + increment
    if wide != shadow.dtype:  # noise of half a step either way makes the rounding unbiased
        spacing = _spacing(moved, shadow.dtype)
        moved = torch.where(
            old == new, old, moved + spacing * (scramble(key ^ index) / 2**32 - 0.5)
        )
    shadow.copy_(torch.where(moved.isfinite(), moved, new))


def _on(value: Scalar, device: torch.device, dtype: torch.dtype = torch.float64) -> Scalar:
    if not isinstance(value, Tensor):
        return value
    if value.is_cuda and device.type in HAVE_FLOAT64:
        return value.reshape(()).to(device, dtype)
    return value.item()


def step_tensor(
    step: Step, group: int, slot: int, param: Tensor, grad: Tensor, *states: Tensor, first: int = 0
) -> None:
    """The optimizer's step for one checked parameter, whose elements count from `first`."""
    settings = step.settings[group * SETTINGS :][:SETTINGS]
    values = (step.counts[slot] + 1, step.grad_scale, step.found_inf, *settings)
    count, scale, found_inf, lr, decay, decoupled, maximize, *own = (
        _on(value, param.device) for value in values
    )
    goes = found_inf is None or found_inf == 0
    real = torch.float64 if param.dtype.to_real() == torch.float64 else torch.float32
    key = scramble(_on(step.counts[slot].long(), param.device, torch.int64))
    resolution = torch.finfo(param.dtype).eps if param.dtype == torch.bfloat16 else 0.0
    with writing(param):
        for parts in pieces(param, grad, *states):
            p, plain, *wide = (_reals(part).to(real) for part in parts)
            if scale is not None:
                plain = plain * (1 / scale)
                _write(parts[1], plain, goes)
            g = -plain if maximize else plain
            if decoupled:
                p = (1 - lr * decay) * p
            else:
                g = where(decay != 0, g + decay * p, g)
            direction = step.rule(g, wide, own, count, resolution)
            for target, new in zip(
                [parts[0], *parts[2:]], [p - lr * direction, *wide], strict=True
            ):
                if (dtype := target.dtype.to_real()).itemsize == 2:
                    # The first step, whose key is 0, rounds to nearest; csrc/step.h says why.
                    noise = _noise(key, first, new) * (key != 0) + 0x8000 * (key == 0)
                    new = _round_stochastically(new.float(), dtype, noise.int())
                _write(target, new, goes)
            first += p.numel()
