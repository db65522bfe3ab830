"""Collects what a snapshot holds from the running averages."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import whole

from .._disk.saving import is_dense
from .._model.patterns import Patterns
from .._model.selection import Filter, refuse_unused
from ..ema import EMA
from .snapshot import Contents


def _storable(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().contiguous()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _exports(value: Any, shadow: Tensor) -> bool:
    """Whether an entry of the averaged state dict is this shadow, in the model's dtype."""
    if not is_dense(value) or value.shape != shadow.shape:
        return False
    if type(value) is not Tensor or type(shadow) is not Tensor:
        return True  # the ranks must agree, and each sees only its shard
    rounded = shadow.to(value)
    return torch.equal(value, rounded) or torch.allclose(value, rounded, 0, 0, equal_nan=True)


def _excluded(state: Mapping[str, Any], exclude: Filter) -> set[str]:
    """A tied tensor is left out if any of its names matches."""
    if exclude is None:
        return set()
    refuse_unused("exclude", exclude, state)
    matches = exclude if callable(exclude) else Patterns(exclude).matching
    names = set(filter(matches, state))
    tied = {id(state[name]) for name in names if isinstance(state[name], Tensor)}
    names |= {name for name, value in state.items() if id(value) in tied}
    if len(names) == len(state):
        raise ValueError("exclude leaves nothing to record; narrow it")
    return names


def capture(members: Sequence[EMA], writes: bool, exclude: Filter = None) -> Contents:
    """Shards are gathered from every rank. Only for one that `writes` are the tensors kept."""
    state = members[0].averaged_state_dict()  # for the names, dtypes, ties and untracked values
    shadows: list[Mapping[str, Any]] = [member.shadows for member in members]
    if not all(_exports(state.get(name), shadow) for name, shadow in shadows[0].items()):
        # A hook renames or rearranges tensors, and the model expects them in that form.
        shadows = [state, *(member.averaged_state_dict() for member in members[1:])]
    contents = Contents(versions=getattr(state, "_metadata", {}))
    first_names: dict[int, str] = {}
    excluded = _excluded(state, exclude)
    for name, value in state.items():
        if name in excluded:
            continue
        if not is_dense(value):
            contents.others[name] = value
            continue
        first = first_names.setdefault(id(value), name)
        contents.layout[name] = first, value.dtype
        if first != name:
            continue
        sources = [by_name[name] for by_name in shadows] if name in shadows[0] else [value]
        kept = [_storable(tensor) for tensor in map(whole, sources) if writes]
        # Copied and frozen tensors are the same in every average, and this is how they are known.
        same = all(torch.equal(kept[0], other) for other in kept[1:])
        contents.tensors[name] = kept[:1] if same else kept
    return contents
