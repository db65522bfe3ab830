"""A model's state dict under its plain names, as copies."""

import inspect
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import is_dtensor, tensors_in, whole

from .._core.average import Pairs
from .._core.memory import allocate
from .._model.tensors import ModelTensors
from .._torch.modules import parameter_slots, plain_names
from .copier import Copier
from .interrupts import uninterrupted
from .partitioned import exports


@cache
def _takes_keep_vars(kind: Any) -> bool:
    parameters = inspect.signature(kind.state_dict).parameters.values()
    return any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)


def _raw_state(model: ModelTensors) -> dict[str, Any]:
    if not model.modules:
        return {name: model.tensor(place) for name, place in model.index.items()}
    kind: Any = type(model.model)
    state: dict[str, Any] = model.model.state_dict(
        **{"keep_vars": True} if _takes_keep_vars(kind) else {}
    )
    return state


def _state_with(model: ModelTensors, live: Sequence[Tensor], others: list[Tensor]) -> Any:
    """Rebinds the model's slots for a moment, and writes none of its tensors."""
    model.forget_derived()
    stand_ins, states = dict(zip(map(id, live), others, strict=True)), []
    if not model.modules:
        declared = {name: model.declared(place) for name, place in model.index.items()}
        return {name: stand_ins.get(id(tensor), tensor) for name, tensor in declared.items()}
    slots = [(o, k, o[k]) for o, k in parameter_slots(model.modules) if id(o[k]) in stand_ins]

    def read() -> None:
        try:
            for owner, key, tensor in slots:
                owner[key] = stand_ins[id(tensor)]
            states.append(_raw_state(model))
        finally:
            for owner, key, tensor in slots:
                owner[key] = tensor

    uninterrupted(read)
    return states[0]


def _substitutes(
    pairs: Pairs, sources: Sequence[Tensor], full: bool, device: Any, copier: Copier
) -> tuple[dict[str, Any], dict[int, Any]]:
    """A state dict, and by their ids the copies that are ready to stand for its tensors."""
    if pairs.model.partitions:
        declared, made = exports(pairs, sources, full, device)
        return _state_with(pairs.model, declared, made), {id(copy): copy for copy in made}
    live, state = tensors_in(pairs.cells), _raw_state(pairs.model)

    def gathering(tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device or tensor.device)
        return allocate([tensor], None, device)[0]

    # A state-dict hook may drop a tensor, or put something derived from it in its place.
    is_plain = set(map(id, state.values())).issuperset(map(id, live))
    if is_plain:
        averages = list(map(gathering, live)) if full else allocate(live, None, device)
    else:
        averages = allocate(live)
    copier.prepare(averages, sources, pairs.names)()
    if is_plain:
        return state, dict(zip(map(id, live), averages, strict=True))
    return _state_with(pairs.model, live, averages), {}


def averaged_state(
    pairs: Pairs, sources: Sequence[Tensor], full: bool, device: Any, copier: Copier
) -> dict[str, Any]:
    """With `sources` for the tracked tensors, in the dtypes of those. Ties are kept."""
    state, copies = _substitutes(pairs, sources, full, device, copier)
    for value in state.values():
        if id(value) not in copies and isinstance(value, Tensor):
            plain = (whole(value) if full else value).detach()
            copies[id(value)] = plain.clone() if device is None else plain.to(device, copy=True)
    values = map(copies.get, map(id, state.values()), state.values())

    model = pairs.model.model
    if not isinstance(model, nn.Module):
        return dict(zip(state, values, strict=True))
    # The modules' format versions. A wrapped module comes after its wrapper, and so wins.
    versions = getattr(state, "_metadata", {})
    rename: Any = partial(plain_names, model) if pairs.model.has_wrappers else iter
    result: Any = OrderedDict(zip(rename(state), values, strict=True))
    result._metadata = OrderedDict(zip(rename(versions), versions.values(), strict=True))
    return result  # type: ignore[no-any-return]
