"""The two public update functions."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .checks import check_capturable, check_tensor, is_capturing
from .link import Link
from .rate import DITHER_BELOW, WORD, Rate, TanhSettings, scramble
from .scalars import checked_count, checked_number, math_for
from .table import Table

_calls = itertools.count()  # seeds a call that has none, alike on ranks that make the same calls


@functools.lru_cache(maxsize=16)
def _idle_links(first_address: int, length: int, backend: str | None) -> list[Link[Table]]:
    """The key only guesses which link will fit. A thread takes one out while it uses it."""
    return []


def _table(backend: str | None, shadows: tuple[Tensor, ...], params: tuple[Tensor, ...]) -> Table:
    return Table([shadows], params, backend=backend, loose=True)


def _iterable(name: str, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be a list of tensors, not a {type(tensors).__name__}")
    return tensors


def _number_if_on_host(name: str, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, Tensor):
        return value
    check_tensor(value, name)
    if value.numel() != 1 or value.is_complex():
        raise ValueError(
            f"{name} must be one real number, not {value.dtype} of shape {tuple(value.shape)}"
        )
    if is_capturing():
        check_capturable(value, name)
    return value.item() if value.is_cpu else value.detach().reshape(()).resolve_neg()


def _count_replays() -> Tensor:
    """Kept in pinned memory, since a graph may reuse its device memory for other nodes."""
    kept = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=True)
    count = kept.to("cuda", non_blocking=True).add_(1)
    kept.copy_(count, non_blocking=True)
    return count


def _seed_bits(seed: int | None) -> int:
    if seed is None:
        return next(_calls) & WORD
    if isinstance(seed, int) and -(2**63) <= seed < 2**64:  # the range of torch.manual_seed
        seed %= 2**64
    else:
        seed = checked_count("seed", seed, 0)
    return int(seed ^ scramble(seed >> 32)) & WORD


def _update(
    shadows: Iterable[Tensor],
    params: Iterable[Tensor],
    rate: Rate,
    seeded: bool,
    backend: str | None,
) -> None:
    shadows = tuple(shadows if type(shadows) is list else _iterable("shadows", shadows))
    params = tuple(params if type(params) is list else _iterable("params", params))
    if len(shadows) != len(params):
        raise ValueError(f"got {len(shadows)} shadows but {len(params)} params")
    if not seeded and rate.device_step is None and is_capturing():
        # A replay cannot draw a new seed on the host.
        rounded = (torch.bfloat16, torch.float16, torch.complex32)
        dithers = not rate.weights or 0 < rate.weights[0] < DITHER_BELOW
        if dithers or any(getattr(shadow, "dtype", None) in rounded for shadow in shadows):
            rate.device_step = _count_replays()
    try:
        first_address = shadows[0].data_ptr() if type(shadows[0]) in (Tensor, Parameter) else 0
    except (IndexError, RuntimeError):  # no tensors, or one that the table will refuse
        first_address = 0
    idle, pairs = _idle_links(first_address, len(shadows), backend), (shadows, params)
    try:
        link = idle.pop()
    except IndexError:
        link = Link(functools.partial(_table, backend))
    link.current(pairs).launch(rate, pairs)
    idle.append(link)


def ema_update_(
    shadows: Iterable[Tensor],
    params: Iterable[Tensor],
    decay: float | Tensor,
    *,
    seed: int | None = None,
    backend: str | None = None,
) -> None:
    """`shadow += (1 - decay) * (param - shadow)` for every pair, in one launch a device.

    `decay` may be a 0-d tensor on the device. `seed` fixes the rounding, and must then differ at
    every step. A call that raises has changed nothing.
    """
    if torch.compiler.is_dynamo_compiling():
        with torch.no_grad():
            _ema_op(list(shadows), list(params), _traced(decay), seed, backend)
        return
    if type(decay) is not float and isinstance(decay := _number_if_on_host("decay", decay), Tensor):
        rate = Rate((), 0, _seed_bits(seed), decay)
    else:
        rate = Rate((1 - checked_number("decay", decay, 0, 1),), 0, _seed_bits(seed))
    _update(shadows, params, rate, seed is not None, backend)


def tadema_update_(
    shadows: Iterable[Tensor],
    params: Iterable[Tensor],
    step: int | Tensor,
    *,
    decay: float = 0.999,
    tau: float = 100,
    warmup: float = 9,
    seed: int | None = None,
    backend: str | None = None,
) -> None:
    """`ema_update_` with the Tanh schedule's decay at `step`, which counts from 1.

    `step` may be a 0-d tensor on the device. It is mixed into `seed`, so one seed serves a run.
    """
    if torch.compiler.is_dynamo_compiling():
        with torch.no_grad():
            settings = (decay, tau, warmup, seed, backend)
            _tadema_op(list(shadows), list(params), _traced(step), *settings)
        return
    tanh = TanhSettings(*TanhSettings(decay, tau, warmup)._checked())
    count = _number_if_on_host("step", step)
    if isinstance(count, Tensor):
        rate = Rate((), 0, _seed_bits(seed or 0), device_step=count, tanh=tanh)
    else:
        if isinstance(count, float) and count.is_integer():  # as torch's optimizers keep steps
            count = int(count)
        count = checked_count("step", count, 1)
        rate = Rate((tanh._weight(count, math_for(count)),), count, _seed_bits(seed or 0))
    _update(shadows, params, rate, seed is not None, backend)


# The same two as operators, for torch.compile alone: the dispatcher costs more than our checks.

# The compiler's own CUDA graphs claim all memory allocated while they warm up, and a link would
# keep its table there. The tag has them run the operator between graphs.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _traced(value: float | Tensor) -> Tensor:
    """In a tensor, a number can change without a new compilation."""
    if isinstance(value, Tensor):
        return value
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _untraced(value: Tensor) -> float | Tensor:
    """A number again, since a capture accepts one and refuses a CPU tensor."""
    return value.item() if value.is_cpu and value.numel() == 1 else value


@torch.library.custom_op("tadema::ema_update_", mutates_args=["shadows"], tags=_TAGS)
def _ema_op(
    shadows: list[Tensor],
    params: list[Tensor],
    decay: Tensor,
    seed: int | None,
    backend: str | None,
) -> None:
    ema_update_(shadows, params, _untraced(decay), seed=seed, backend=backend)


@torch.library.custom_op("tadema::tadema_update_", mutates_args=["shadows"], tags=_TAGS)
def _tadema_op(
    shadows: list[Tensor],
    params: list[Tensor],
    step: Tensor,
    decay: float,
    tau: float,
    warmup: float,
    seed: int | None,
    backend: str | None,
) -> None:
    count: Any = _untraced(step)
    tadema_update_(
        shadows, params, count, decay=decay, tau=tau, warmup=warmup, seed=seed, backend=backend
    )


for _op in (_ema_op, _tadema_op):
    _op.register_fake(lambda *args, **kwargs: None)
