"""Tells a model's weights from the rest of a file, such as the optimizer's state and the scores."""

import re
from dataclasses import dataclass, field
from typing import Any

from .._model.pairing import listed
from .stored import Leaves, Stored, Unreadable
from .torch_file import EXTRA_STATE

Keys = tuple[str, ...]
MAIN = ""
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module")
_TRAINING_STATE = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|rng)(_.*)?"
    r"|((train|val|valid|test|eval)_)?(metrics?|loss(es)?|history)"
    r"|loops|hyper_parameters|(ModelCheckpoint|EarlyStopping).*"
)


@dataclass
class Section:
    """One state dict in a checkpoint. `MAIN` is the model's; a GAN or timm's EMA adds another."""

    entries: dict[str, Any] = field(default_factory=dict)
    is_loose: bool = False  # one tensor beside the state dicts, which need not be a weight
    is_bare: bool = False  # the whole file, under no key

    @property
    def tensors(self) -> dict[str, Stored]:
        return {name: each for name, each in self.entries.items() if isinstance(each, Stored)}

    @property
    def size(self) -> int:
        return sum(tensor.numel for tensor in self.tensors.values() if tensor.is_float)


def _candidates(leaves: Leaves) -> Leaves:
    """The tensors and the modules' extra state, outside any optimizer."""
    optimizers = {keys[: keys.index("param_groups")] for keys in leaves if "param_groups" in keys}
    return {
        keys: value
        for keys, value in leaves.items()
        if isinstance(value, Stored | Unreadable) or "".join(keys).endswith(EXTRA_STATE)
        if not any(keys[:depth] in optimizers for depth in range(len(keys)))
    }


def _model_keys(leaves: Leaves) -> Keys:
    """The shortest way to a dict that is named as a model's. Without one, the whole file is it."""
    ways = {keys[:depth] for keys in leaves for depth in range(1, len(keys))}
    named = [way for way in ways if way[-1] in _MODEL_KEYS]
    return min(named, key=lambda way: (len(way), _MODEL_KEYS.index(way[-1]), way), default=())


def _under(leaves: Leaves, way: Keys) -> Section:
    inside = (keys for keys in leaves if keys[: len(way)] == way)
    return Section({".".join(keys[len(way) :]): leaves[keys] for keys in inside}, is_bare=not way)


def _chosen(leaves: Leaves, key: str) -> Section:
    ways = {".".join(keys[:n]): keys[:n] for keys in leaves for n in range(1, len(keys))}
    if ways and key not in ways:  # a bare state dict has no keys to choose from
        raise ValueError(f"it has no weights under the key {key!r}, but under {listed(ways)}")
    return _under(leaves, ways.get(key, ()))


def _is_scalar(value: object) -> bool:
    return isinstance(value, Stored) and value.numel == 1


def _without_scores(weights: Leaves) -> Leaves:
    """The file's dicts of tensors, unless a tensor beside them may be a weight too."""
    nested = {keys: value for keys, value in weights.items() if len(keys) > 1}
    only_scores = all(
        _is_scalar(value) or _TRAINING_STATE.fullmatch("".join(keys))
        for keys, value in weights.items()
        if len(keys) < 2
    )
    return nested if nested and only_scores else weights


def split(leaves: Leaves, key: str | None) -> dict[str, Section]:
    """With `key`, only what lies under it."""
    leaves = _candidates(leaves)
    if key is not None:
        return {MAIN: _chosen(leaves, key)}
    weights = {k: v for k, v in leaves.items() if not any(map(_TRAINING_STATE.fullmatch, k[:-1]))}
    model = _model_keys(weights)
    if not model:
        leaves = _without_scores(weights)
        ways = {keys[:1] if len(keys) > 1 else () for keys in leaves}
        if len(ways) != 1 or not (model := ways.pop()):  # a sole dict is the model's, by any name
            return {MAIN: _under(leaves, ())}
    sections = {MAIN: _under(leaves, model)}
    for keys, value in weights.items():
        shared = next((i for i, own in enumerate(model) if keys[i] != own), None)
        if shared is None or (len(keys) == shared + 1 and _is_scalar(value)):
            continue
        name, rest = ".".join(keys[: shared + 1]), keys[shared + 1 :]
        section = sections.setdefault(name, Section(is_loose=not rest))
        section.entries[".".join(rest)] = value
    return sections
