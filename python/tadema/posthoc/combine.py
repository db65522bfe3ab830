"""Adds up the averages in a run's snapshots, a part of the model at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .snapshot import Snapshot, opened

_PARTS = 6  # each costs opening every file; beside the result, memory holds about four of them
_NEGLIGIBLE = 1e-3  # of eps: smaller terms are not read

Terms = list[tuple[Snapshot, dict[int, float]]]  # the coefficient of each average to be read


def _is_averaged(name: str, run: Sequence[Snapshot]) -> bool:
    """False for what EMA copies or ignores, since no snapshot has several versions of it."""
    last = run[-1]
    if all(name not in each.keys or each.is_shared(name) for each in run):
        return False
    dtype = last.layout[name][1]
    if not (dtype.is_floating_point or dtype.is_complex):
        return False
    for each in run:
        if each.shapes.get(name) != last.shapes[name]:
            raise ValueError(
                f"{each.path} has no {name!r} of shape {tuple(last.shapes[name])}; "
                "move the snapshots from before the model changed out of the folder"
            )
    return True


def _parts(sizes: dict[str, int]) -> Iterator[list[str]]:
    limit = sum(sizes.values()) / _PARTS
    part: list[str] = []
    size = 0
    for name in sizes:
        if part and size + sizes[name] > limit:
            yield part
            part, size = [], 0
        part.append(name)
        size += sizes[name]
    yield part


def _restored(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(stored.to(dtype.to_real()))
    return stored.to(dtype)


def _weighted_sums(bases: dict[str, Tensor], terms: Terms, bar: tqdm) -> dict[str, Tensor]:
    """Sums differences from `bases`, which keeps constants exact and cancellation small."""
    sums = {name: torch.zeros_like(base) for name, base in bases.items()}
    size = max((base.numel() for base in bases.values()), default=0)
    dtypes = {base.dtype for base in bases.values()}
    room = {dtype: torch.empty(size, dtype=dtype, device="cpu") for dtype in dtypes}
    scratch = {name: room[base.dtype][: base.numel()].view_as(base) for name, base in bases.items()}
    for snapshot, coefficients in terms:
        with opened(snapshot.path) as file:
            for name, base in bases.items():
                for i, coefficient in coefficients.items():
                    torch.sub(file.get_tensor(snapshot.keys[name][i]), base, out=scratch[name])
                    sums[name].add_(scratch[name], alpha=coefficient)
        bar.update()
    # Where a snapshot is not finite the last one stands, so that a -inf mask stays -inf.
    return {name: sums[name].nan_to_num_(0, 0, 0).add_(base) for name, base in bases.items()}


def combine(run: Sequence[Snapshot], coefficients: Tensor, progress: bool) -> dict[str, Tensor]:
    """The weighted sum, in the model's dtypes. The coefficients must sum to 1."""
    last, lead = run[-1], int(coefficients[-1].argmax())
    floor = _NEGLIGIBLE * min(torch.finfo(torch.float32).eps, *(each.eps for each in run))
    terms: Terms = []
    for snapshot, row in zip(run, coefficients.tolist(), strict=True):
        if snapshot is last:
            row[lead] = 0  # it is the base
        if wanted := {i: value for i, value in enumerate(row) if abs(value) > floor}:
            terms.append((snapshot, wanted))

    sizes = {key: math.prod(last.shapes[key]) for key, _ in last.layout.values()}
    averaged = {name for name in sizes if _is_averaged(name, run)}
    parts = list(_parts(sizes))
    result = {}
    with tqdm(
        total=len(parts) * len(terms), desc="synthesising", disable=not (progress and terms)
    ) as bar:
        for part in parts:
            with opened(last.path) as file:
                stored = {name: file.get_tensor(last.keys[name][lead]) for name in part}
            bases = {
                name: tensor.to(torch.promote_types(tensor.dtype, torch.float32))
                for name, tensor in stored.items()
                if name in averaged
            }
            sums = _weighted_sums(bases, terms, bar)
            for name in part:
                tensor = sums.pop(name) if name in sums else stored[name].clone()
                result[name] = _restored(tensor, last.layout[name][1])
    return {name: result[key] for name, (key, _) in last.layout.items()}
