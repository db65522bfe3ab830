"""The drop-ins that keep an averaged module, which they pair with the live one by name."""

import weakref
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import nn

from tadema_kernels import Link, Rate, Table, tensors_in

from .._core.average import name_label
from .._core.background import wait_for_readers
from .._model.pairing import pair_by_name
from .._model.tensors import ModelTensors
from .._weights.blocks import OPEN, refuse_inside
from ._lists import follow_layouts


class Rules(NamedTuple):
    """Which tensors an update takes. The names are those that torch gives the averaged module."""

    all_buffers: bool = True  # the non-persistent ones too
    copy_buffers: bool = False
    # The rest are ema-pytorch's. With `filters`, buffers that only the model has are passed over.
    filters: bool = False
    is_part: bool = False  # the average may be of only a part of the model
    into_model: bool = False  # the model's counters are then not set back to the average's
    copied: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()
    ignored_prefixes: tuple[str, ...] = ()

    def ignores(self, name: str) -> bool:
        return name in self.ignored or name.startswith(self.ignored_prefixes)


def _choose(average: nn.Module, own: ModelTensors, rules: Rules) -> dict[int, bool]:
    """The places to update, and whether each is copied rather than averaged."""
    copied = own.exact | own.buffers if rules.copy_buffers else own.exact
    if not rules.filters:
        return {i: i in copied for i in range(len(own.names))}
    own.forget_derived()  # or FSDP2's slots may hold temporary tensors
    names = {id(t): name for name, t in chain(average.named_buffers(), average.named_parameters())}
    saved = set() if rules.into_model else set(map(id, tensors_in(ModelTensors(average).cells)))
    return {
        i: i in copied or names[id(tensor)] in rules.copied
        for i, tensor in enumerate(tensors_in(own.cells))
        # Each module keeps its integer caches for itself.
        if (tensor.is_floating_point() or tensor.is_complex() or id(tensor) in saved)
        and not rules.ignores(names[id(tensor)])
    }


def _wrapper_prefix(outer: ModelTensors, inner: ModelTensors) -> str:
    """What a wrapper of unknown kind has put before all the names of `inner`, if anything."""
    if inner.names and not inner.index.keys() <= outer.index.keys():
        first = inner.names[0]
        for prefix in (n.removesuffix(first) for n in outer.index if n.endswith(f".{first}")):
            if all(prefix + name in outer.index for name in inner.names):
                return prefix
    return ""


class _Built(NamedTuple):
    parts: tuple[Table]
    written: ModelTensors
    live: list[Any]  # the cells


def _pair(average: nn.Module, reference: Any, rules: Rules) -> _Built:
    model = reference()
    proxy: Any = weakref.proxy(model)
    own = ModelTensors(average, rules.all_buffers)
    live = ModelTensors(proxy, rules.all_buffers)
    added, removed = _wrapper_prefix(live, own), _wrapper_prefix(own, live)
    index = {  # of the live model, under the first name that each tensor has in the average
        own.names[place]: live.index[there]
        for name, place in reversed(own.index.items())
        if (there := added + name.removeprefix(removed)) in live.index
    }
    # The live model may have the drop-in as a submodule.
    holders = (m for m in model.modules() if m is not model and average in m.children())
    held = {id(t) for holder in holders for t in chain(holder.parameters(), holder.buffers())}

    def unexpected(others: list[int]) -> list[int]:
        passed_over = {*index.values(), *(live.buffers if rules.filters else ())}
        return [
            i
            for i in ([] if rules.is_part else others)
            if not (i in passed_over or id(live.tensor(i)) in held or rules.ignores(live.names[i]))
        ]

    chosen = _choose(average, own, rules)
    names = [own.names[i] for i in chosen]
    places = pair_by_name(names, index, live.names, "the model", unexpected)
    columns = [tuple([own.cells[i] for i in chosen]), tuple([live.cells[i] for i in places])]
    sides = "the average", "the model"
    if rules.into_model:
        columns, sides = columns[::-1], sides[::-1]
    else:
        follow_layouts(*map(tensors_in, columns))
    options: Any = {"copied": bytes(chosen.values()), "guards": [own.guard, live.guard]}
    table = Table(
        columns[:1], columns[1], partial(name_label, names, *sides), lenient=True, **options
    )
    return _Built((table,), live if rules.into_model else own, live.cells)


class ModuleLinks(weakref.WeakKeyDictionary[nn.Module, dict[bool, Any]]):
    """A link for each live module and direction. None keeps its live module alive."""

    def update_pair(self, average: nn.Module, model: nn.Module, rules: Rules, rate: Rate) -> None:
        try:
            known_average, known_rules, link = self[model][rules.into_model]
        except (KeyError, TypeError):
            known_average = known_rules = None
        if known_average is not average or known_rules != rules:
            if not isinstance(model, nn.Module):
                raise TypeError(f"expected the live module, not a {type(model).__name__}")
            link = Link(partial(_pair, average, weakref.ref(model), rules))
            self.setdefault(model, {})[rules.into_model] = average, rules, link
        (table,), written, live = link.current()
        if OPEN:
            refuse_inside("a drop-in's update", tensors_in(live))
        if rules.into_model:
            wait_for_readers()
        table.launch(rate)
        written.forget_derived()
