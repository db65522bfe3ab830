"""Which of a model's tensors an EMA tracks."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn

from tadema_kernels import is_strided

from .pairing import SAME_NAMES, listed, pair_by_name
from .patterns import Patterns
from .tensors import ModelTensors

Include = str | Iterable[str] | Callable[[str], bool] | None
Filter = list[str] | Callable[[str], bool] | None
_CODES = frozenset({torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32})
RESET = "; reset() starts again on a changed model, and reset(keep=True) keeps what still fits"
BUFFER_MODES = ("average", "copy", "ignore")


def is_packed(tensor: Any) -> bool:
    """bitsandbytes' weights may have a float dtype, but their bytes are codes."""
    return hasattr(tensor, "quant_state") or hasattr(tensor, "SCB")


def trains(tensor: Any) -> bool:
    return (tensor.requires_grad or tensor.grad is not None) and not is_packed(tensor)


def _quantized_buffers(model: ModelTensors, places: list[int]) -> set[int]:
    """Those of layers that keep their weight as a matrix of integers, as GPTQ's do."""
    buffers = {i: model.names[i].rpartition(".")[0] for i in places if i in model.buffers}
    layers = {
        layer
        for i, layer in buffers.items()
        if model.tensor(i).dtype in _CODES and model.tensor(i).dim() > 1
    }
    if layers:  # one with a parameter that trains may be changing its own buffers
        layers -= {
            name.rpartition(".")[0]
            for name, i in model.index.items()
            if model.declared(i).requires_grad
        }
    return {i for i, layer in buffers.items() if layer in layers}


def checked_filter(option: str, given: Include) -> Filter:
    if given is None or callable(given):
        return given
    many = isinstance(given, Iterable) and not isinstance(given, str)
    patterns: list[Any] = list(given) if many else [given]
    if not all(isinstance(item, str) for item in patterns):
        raise TypeError(f"{option} takes name patterns, or a function of a name")
    return patterns


def refuse_unused(option: str, patterns: Filter, names: Collection[str]) -> None:
    if isinstance(patterns, list):
        used = set().union(*map(Patterns(patterns).matching, names))
        if unused := [pattern for pattern in patterns if pattern not in used]:
            raise ValueError(f"{option} pattern {unused[0]!r} matches none of {listed(names)}")


class Selection:
    """Unless `trainable_only` is False, a parameter waits to be tracked until it trains.

    A filter matches a tied tensor if it matches any of its names.
    """

    def __init__(
        self, buffers: str, include: Include, trainable_only: bool | None, exclude: Include = None
    ) -> None:
        if buffers not in BUFFER_MODES:
            raise ValueError(f"buffers must be one of {BUFFER_MODES}, not {buffers!r}")
        self.buffers, self.trainable_only = buffers, trainable_only
        self.left_out: set[str] = set()  # the names that were frozen at the start
        self.include = checked_filter("include", include)
        self.exclude = checked_filter("exclude", exclude)

    def options(self) -> dict[str, Any]:
        options = {key: vars(self)[key] for key in ("buffers", "include", "trainable_only")}
        return options if self.exclude is None else {**options, "exclude": self.exclude}

    def _admitted(self, model: ModelTensors, places: Iterable[int]) -> list[int]:
        """Those that the filters other than `trainable_only` let through."""
        ignored = model.buffers
        if self.buffers != "ignore":  # a sparse one is structure, such as a graph, and stays live
            ignored = {i for i in ignored if not is_strided(model.tensor(i))}
        places = [i for i in places if i not in ignored] if ignored else list(places)
        for names, stays in ((self.include, True), (self.exclude, False)):
            if names is not None:
                matches = names if callable(names) else Patterns(names).matching
                places = [i for i in places if any(map(matches, model.names_of(i))) is stays]
        return places

    def copied(self, model: ModelTensors) -> set[int]:
        """The places that are copied rather than averaged."""
        return model.exact | model.buffers if self.buffers == "copy" else model.exact

    def first_choice(
        self, model: ModelTensors, keep: Collection[str] = ()
    ) -> tuple[list[int], list[int]]:
        """The places to track, and those that wait to be trained. Raises if a filter is empty."""
        if not model.names:
            raise ValueError("there is no tensor to average; was the iterator already used up?")
        refuse_unused("include", self.include, model.index)
        refuse_unused("exclude", self.exclude, model.index)
        chosen = self._admitted(model, range(len(model.names)))
        waiting = [i for i in self._frozen(model, chosen) if model.names[i] not in keep]
        chosen = sorted(set(chosen).difference(waiting)) if waiting else chosen
        self.left_out = {name for i in waiting for name in model.names_of(i)}
        if not chosen:
            raise ValueError(f"include, exclude and buffers leave none of {listed(model.index)}")
        return chosen, waiting

    def _frozen(self, model: ModelTensors, places: list[int]) -> list[int]:
        parameters = {i: model.declared(i) for i in places if i not in model.buffers}
        frozen = [i for i, tensor in parameters.items() if not tensor.requires_grad]
        is_any_trainable = len(frozen) < len(parameters)
        if self.trainable_only and not is_any_trainable:
            raise ValueError(
                "trainable_only leaves no parameter: none selected requires a gradient; "
                "unfreeze some, or leave the option out"
            )
        if self.trainable_only is False or not is_any_trainable:
            return [i for i in frozen if is_packed(parameters[i])]
        if self.trainable_only is None and not model.modules:  # a plain tensor may be a buffer
            frozen = [i for i in frozen if isinstance(parameters[i], nn.Parameter)]
        frozen = [i for i in frozen if not trains(parameters[i])]
        return sorted([*frozen, *_quantized_buffers(model, places)])

    def match(
        self, tracked: Collection[str], model: ModelTensors, where: str
    ) -> tuple[list[int], list[int]]:
        """The places of the tracked names, and of those that still wait."""
        waiting: list[int] = []

        def unexpected(others: list[int]) -> list[int]:
            admitted = self._admitted(model, others)
            waiting.extend(
                i
                for i in admitted
                if model.names[i] in self.left_out
                or (self.trainable_only and i not in model.buffers)
            )
            return sorted(set(admitted).difference(waiting))

        remedy = RESET if where == "the model" else SAME_NAMES
        places = pair_by_name(tracked, model.index, model.names, where, unexpected, remedy)
        return list(dict.fromkeys(places)), waiting
