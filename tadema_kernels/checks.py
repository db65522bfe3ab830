"""Says what is wrong with a tensor, or with tensors that go together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing, is_initialized

from .dtensor import local, sharding
from .places import has_memory, place

# Gives the words for a tensor from its entry's index and whether it is the one written.
Label = Callable[[int, bool], str]

_INTEGERS = {torch.bool, torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGERS |= {torch.uint8, torch.uint16, torch.uint32, torch.uint64}
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
KERNEL_DTYPES = frozenset({*FLOATS, *_COMPLEX, *_INTEGERS})
_LEAVE_OUT = "leave it out, in an EMA with exclude="


def list_label(index: int, written: bool) -> str:
    return f"{'shadows' if written else 'params'}[{index}]"


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def is_opaque(tensor: Any) -> bool:
    """Whether only the tensor's own operators can reach its values."""
    tensor = local(tensor)
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not is_strided(
        tensor
    )


def check_tensor(tensor: Any, name: str, lenient: bool = False) -> None:
    """Raises unless `tensor` has values in memory, or is a DTensor of one that has.

    With `lenient`, it may also be opaque.
    """
    tensor = local(tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is not a tensor, but {type(tensor).__name__} {tensor!r:.60}")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy and has no values yet; run one forward pass first")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not lenient:
        kind = type(tensor).__name__
        raise TypeError(f"{name} is a {kind}, whose memory tadema cannot reach; {_LEAVE_OUT}")
    if tensor.is_meta:
        raise ValueError(
            f"{name} is on the meta device and has no values; load or initialise it first"
        )
    if not is_opaque(tensor):
        if not has_memory(tensor):
            raise ValueError(f"{name} has no memory behind it; its storage may have been freed")
    elif not lenient:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else "sparse"
        raise TypeError(
            f"{name} is a {kind} tensor ({tensor.layout}), and tadema takes only dense ones; "
            f"{_LEAVE_OUT}"
        )


def _check_not_expanded(tensor: Tensor, name: str) -> bool:
    """Raises if elements share a place. Returns whether they also leave no gaps."""
    covered = 1
    for step, n in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if n > 1 and step < covered and tensor.numel():
            if name:
                raise ValueError(f"{name} overlaps itself, as an expanded tensor does; clone it")
            return False
        covered += (n - 1) * step
    return covered == tensor.numel()


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a range of memory, each once, in any order of dimensions."""
    return tensor.is_contiguous() or _check_not_expanded(tensor, "")


def _check_dtypes(shadow: Tensor, param: Tensor, names: list[str], copying: bool) -> None:
    for tensor, name, float8_ok in zip((shadow, param), names, (copying, True), strict=True):
        is_float8 = str(tensor.dtype).startswith("torch.float8")
        if tensor.dtype not in KERNEL_DTYPES and not (is_float8 and float8_ok):
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, which cannot hold an average; {_LEAVE_OUT}"
            )
    real = shadow.is_floating_point() and param.is_floating_point()
    if not (real or (shadow.is_complex() and param.is_complex()) or shadow.dtype == param.dtype):
        raise TypeError(f"{names[0]} has dtype {shadow.dtype}, but {names[1]} has {param.dtype}")


def _long_strides(tensor: Tensor) -> list[int]:
    return [step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n != 1]


def check_overlaps(
    pairs: Mapping[int, tuple[Tensor, Tensor]], label: Label, lenient: bool
) -> set[int]:
    """Raises if a shadow shares memory. Views with gaps may interleave, and are updated in turn.

    With `lenient`, a pair may be a view into another. Returns those, which need no update.
    """
    extents, covered = [], set()
    for i, (shadow, param) in pairs.items():
        dense = _check_not_expanded(shadow, label(i, True)), is_dense(param)
        places = [(*place(t), _long_strides(t), t.dtype) for t in (shadow, param)]
        for tensor, written in ((shadow, True), (param, False)):
            if dense[not written] and tensor.numel() and places[0] != places[1]:
                space, begin = places[not written][:2]
                shift = str(places[1][0]), places[1][1] - places[0][1]
                extents.append((str(space), begin, -tensor.nbytes, i, written, shift))
    furthest: dict[tuple[str, bool], tuple[int, int, object]] = {}
    for space, begin, minus_size, i, written, shift in sorted(extents):
        for other_written in (True, False) if written else (True,):
            end, other, other_shift = furthest.get((space, other_written), (0, 0, 0))
            is_inside = written and other_written and begin - minus_size <= end
            if lenient and is_inside and shift == other_shift:
                covered.add(i)
            elif begin < end:
                raise ValueError(
                    f"{label(i, written)} shares memory with {label(other, other_written)}; "
                    "each shadow needs memory of its own, so list tied tensors once"
                )
        if begin - minus_size > furthest.get((space, written), (0,))[0]:
            furthest[space, written] = begin - minus_size, i, shift
    return covered


def check_shape(one: Any, other: Any, one_name: str, other_name: str, remedy: str = "") -> None:
    if one != other:
        raise ValueError(
            f"{one_name} has shape {tuple(one)}, but {other_name} has {tuple(other)}{remedy}"
        )


def check_pair(
    shadow: Tensor, param: Tensor, shadow_name: str, name: str, copying: bool, lenient: bool
) -> None:
    check_tensor(param, name, lenient)
    check_tensor(shadow, shadow_name, lenient)
    check_shape(shadow.shape, getattr(param, "ds_shape", param.shape), shadow_name, name)
    if not (is_opaque(shadow) or is_opaque(param)):
        _check_dtypes(shadow, param, [shadow_name, name], copying or lenient)


def check_sharded_alike(one: Any, other: Any, one_name: str, other_name: str) -> None:
    if isinstance(one, Tensor) and isinstance(other, Tensor) and sharding(one) != sharding(other):
        first, second = (sharding(tensor) or "a plain tensor" for tensor in (one, other))
        raise ValueError(
            f"{one_name} and {other_name} are not sharded alike: {first}, and {second}; "
            "redistribute one of them"
        )


def check_step(param: Tensor, grad: Tensor, states: Sequence[Tensor], name: str) -> None:
    """Raises unless an optimizer can step `param`."""
    check_tensor(param, name)
    if param.dtype not in (*FLOATS, *_COMPLEX):
        raise TypeError(f"{name} has dtype {param.dtype}, which cannot be optimized")
    for tensor in (param, *states):
        _check_not_expanded(local(tensor), f"{name}, or its optimizer state,")
    for i, tensor in enumerate((grad, *states)):
        part = f"the {'optimizer state' if i else 'gradient'} of {name}"
        check_tensor(tensor, part)
        if tensor.shape != param.shape or tensor.device != param.device:
            raise ValueError(
                f"{part} has shape {tuple(tensor.shape)} on {tensor.device}, "
                f"but the parameter has {tuple(param.shape)} on {param.device}"
            )
        _check_dtypes(tensor, param, [part, name], copying=False)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Never starts CUDA."""
    return is_initialized() and is_current_stream_capturing()


def check_capturable(tensor: Tensor, name: str) -> None:
    """Call it during a capture. Work on any other device would run now, and never in a replay."""
    device = torch.device("cuda", torch.cuda.current_device())
    if tensor.numel() and local(tensor).device != device:
        where = "the CPU" if tensor.is_cpu else tensor.device
        raise RuntimeError(
            f"{name} is on {where}, and a CUDA graph on {device} cannot replay work there; "
            "move it, or make this call outside the graph"
        )
