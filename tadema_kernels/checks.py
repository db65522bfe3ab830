"""Says what is wrong with a pair of tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dtensor import local

# Gives the words for a tensor from its pair's index and whether it is the one written.
Label = Callable[[int, bool], str]

_INTEGERS = {torch.bool, torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGERS |= {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
SHADOW_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
KERNEL_DTYPES = frozenset({*SHADOW_FLOATS, *_COMPLEX, *_INTEGERS})


def list_label(index: int, written: bool) -> str:
    return f"{'shadows' if written else 'params'}[{index}]"


def check_tensor(tensor: Any, name: str) -> None:
    """Raises unless `tensor` is an ordinary tensor with values in memory, or a DTensor of one."""
    tensor = local(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is not a tensor, but {type(tensor).__name__} {tensor!r:.60}")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy and has no values yet; run one forward pass first")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory tadema cannot reach")
    if tensor.is_meta:
        raise ValueError(
            f"{name} is on the meta device and has no values; load or initialise it first"
        )
    if not is_strided(tensor):
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else "sparse"
        raise TypeError(
            f"{name} is a {kind} tensor ({tensor.layout}); tadema takes only dense ones"
        )
    if tensor.numel() and not _has_memory(tensor):
        raise ValueError(f"{name} has no memory behind it; its storage may have been freed")


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _span(tensor: Tensor) -> int:
    """The elements from the first to the last, gaps included."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _has_memory(tensor: Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
        needed = (int(tensor.storage_offset()) + _span(tensor)) * tensor.element_size()
        return storage.data_ptr() != 0 and storage.nbytes() >= needed
    except RuntimeError:  # functorch's wrappers, and other tensors without a storage
        return False


def _repeats_elements(tensor: Tensor) -> bool:
    covered = 1
    for step, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and step < covered:
            return tensor.numel() > 0
        covered += (n - 1) * step
    return False


def _check_dtypes(shadow: Tensor, param: Tensor, names: list[str], copying: bool) -> None:
    for tensor, name, float8_ok in zip((shadow, param), names, (copying, True), strict=True):
        is_float8 = str(tensor.dtype).startswith("torch.float8")
        if tensor.dtype not in KERNEL_DTYPES and not (is_float8 and float8_ok):
            raise TypeError(f"{name} has dtype {tensor.dtype}, which cannot hold an average")
    real = shadow.is_floating_point() and param.is_floating_point()
    if not (real or (shadow.is_complex() and param.is_complex()) or shadow.dtype == param.dtype):
        raise TypeError(f"{names[0]} has dtype {shadow.dtype}, but {names[1]} has {param.dtype}")


def _check_overlaps(
    shadows: Sequence[Tensor], params: Sequence[Tensor], indices: Iterable[int], label: Label
) -> None:
    # Views with gaps may interleave harmlessly. They go to the reference, one after the other.
    extents = []
    for i in indices:
        shadow, param = shadows[i], params[i]
        if _repeats_elements(shadow):
            raise ValueError(f"{label(i, True)} overlaps itself, as an expanded tensor does")
        places = [(t.data_ptr(), t.squeeze().stride(), t.dtype) for t in (shadow, param)]
        if shadow.numel() and places[0] != places[1]:
            extents += [
                (str(t.device), t.data_ptr(), t.data_ptr() + t.nbytes, i, written)
                for t, written in ((shadow, True), (param, False))
                if _span(t) == t.numel()
            ]
    furthest: dict[tuple[str, bool], tuple[int, int]] = {}
    for device, begin, end, i, written in sorted(extents):
        for other_written in (True, False) if written else (True,):
            other_end, other = furthest.get((device, other_written), (0, 0))
            if begin < other_end:
                raise ValueError(
                    f"{label(i, written)} shares memory with {label(other, other_written)}; "
                    "each shadow needs memory of its own, so list tied tensors once"
                )
        furthest[device, written] = max(furthest.get((device, written), (0, 0)), (end, i))


def check_shape(
    one: torch.Size, other: torch.Size, one_name: str, other_name: str, remedy: str = ""
) -> None:
    if one != other:
        raise ValueError(
            f"{one_name} has shape {tuple(one)}, but {other_name} has {tuple(other)}{remedy}"
        )


def check_match(shadow: Tensor, param: Tensor, shadow_name: str, name: str, copying: bool) -> None:
    check_tensor(param, name)
    check_tensor(shadow, shadow_name)
    check_shape(shadow.shape, param.shape, shadow_name, name)
    _check_dtypes(shadow, param, [shadow_name, name], copying)


def check_pairs(
    shadows: Sequence[Tensor],
    params: Sequence[Tensor],
    indices: Sequence[int],
    label: Label,
    copying: bool,
) -> None:
    """Raises for the first bad pair. A copy may write twice to one place, and into float8."""
    for i in indices:
        check_match(shadows[i], params[i], label(i, True), label(i, False), copying)
    if not copying:
        _check_overlaps(shadows, params, indices, label)


def check_step(param: Tensor, grad: Tensor, states: Sequence[Tensor], name: str) -> None:
    """Raises unless an optimizer can step `param`."""
    check_tensor(param, name)
    if param.dtype not in (*SHADOW_FLOATS, *_COMPLEX):
        raise TypeError(f"{name} has dtype {param.dtype}, which cannot be optimized")
    for tensor in (param, *states):
        if _repeats_elements(local(tensor)):
            raise ValueError(f"{name}, or its optimizer state, overlaps itself")
    for i, tensor in enumerate((grad, *states)):
        part = f"the {'optimizer state' if i else 'gradient'} of {name}"
        check_tensor(tensor, part)
        if tensor.shape != param.shape or tensor.device != param.device:
            raise ValueError(
                f"{part} has shape {tuple(tensor.shape)} on {tensor.device}, "
                f"but the parameter has {tuple(param.shape)} on {param.device}"
            )
        _check_dtypes(tensor, param, [part, name], copying=False)
