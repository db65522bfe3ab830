"""A model's tensors by name, and a quick way to learn that they are still the same ones."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, count, repeat
from operator import is_, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm

from . import fsdp
from .watch import Slot, SlotWatch, StructureWatch

Model = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
Found = tuple[str, Slot, bool, bool]  # a name, its slot, and `is_buffer` and `is_exact`
_WRAPPER_KEYS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module"})


@dataclass(slots=True)
class Entry:
    """One tensor's place in the model. A tied tensor has several names."""

    names: list[str]
    slots: list[Slot]
    is_buffer: bool
    is_exact: bool  # its average would be meaningless


def _leads_to_wrapped(module: nn.Module | None, key: str) -> bool:
    if key == "module":
        return isinstance(module, DistributedDataParallel | nn.DataParallel)
    return key in _WRAPPER_KEYS


def _list_modules(
    module: nn.Module, prefix: str, modules: list[nn.Module], prefixes: list[str]
) -> None:
    """Appends a module and its descendants, once for each way to them."""
    modules.append(module)
    prefixes.append(prefix)
    for key, child in module._modules.items():
        if child is not None:
            unnamed = key in _WRAPPER_KEYS and _leads_to_wrapped(module, key)
            _list_modules(child, prefix if unnamed else f"{prefix}{key}.", modules, prefixes)


def plain_names(model: nn.Module, names: Iterable[str]) -> list[str]:
    """State-dict keys as they would be without DDP, compile and checkpoint wrappers."""
    return [_plain_name(model, n) if "module" in n or "_orig_mod" in n else n for n in names]


def _plain_name(model: nn.Module, name: str) -> str:
    module: nn.Module | None = model
    kept = []
    for key in name.split("."):
        if not _leads_to_wrapped(module, key):
            kept.append(key)
        module = module._modules[key] if module is not None and key in module._modules else None
    return ".".join(kept)


def _exact_buffers(module: nn.Module) -> list[str]:
    """Spectral norm's vectors must keep length 1, and a pruning mask must stay 0 or 1."""
    keys = ["_u", "_v"] if isinstance(module, _SpectralNorm) else []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            keys += [f"{hook.name}_u", f"{hook.name}_v"]
        elif isinstance(hook, BasePruningMethod):
            keys.append(f"{hook._tensor_name}_mask")
    return keys


def _by_name(tensors: Any) -> dict[str, Tensor]:
    if isinstance(tensors, Tensor | str) or not isinstance(tensors, Iterable):
        raise TypeError(
            f"expected a module or an iterable of tensors, not a {type(tensors).__name__}"
        )
    named: dict[str, Tensor] = {}
    for i, item in enumerate(tensors.items() if isinstance(tensors, Mapping) else tensors):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (i, item)
        if str(name) in named:
            raise ValueError(f"two tensors have the name {name!r}")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"item {name!r} is not a tensor, but a {type(tensor).__name__}")
        named[str(name)] = tensor
    return named


def _distinct(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(dict(zip(map(id, tensors), tensors, strict=True)).values())


class Inventory:
    """The parameters and persistent buffers of a module, or the tensors of an iterable.

    `entries[i]` describes `tensors[i]`. An inventory never changes; `current` gives its successor,
    which has the same `entries` list unless a name or a tie has changed.
    """

    def __init__(self, model: Model, all_buffers: bool = False) -> None:
        self.model = model if isinstance(model, nn.Module) else _by_name(model)
        self._all_buffers = all_buffers
        self._sharders: dict[int, Any] = {}
        if isinstance(self.model, nn.Module):
            found = self._walk(self.model)
        else:
            self._structure = StructureWatch([], [], [])
            managed = fsdp.managed_tensors()
            found = [
                (name, self._slot(self.model, name, managed.get(id(tensor))), False, False)
                for name, tensor in self.model.items()
            ]
        self._occupants = SlotWatch(list(map(itemgetter(1), found)))
        self.tensors = _distinct(self._occupants.values)
        self.entries: list[Entry] = []
        self._entry_of_slot = self._make_entries(found)
        self.index: dict[str, int] = dict(
            zip(map(itemgetter(0), found), self._entry_of_slot, strict=True)
        )

    def _slot(self, owner: Any, key: str, managed: tuple[Any, Any] | None) -> Slot:
        if managed is None:
            return owner, key
        sharder, record = managed
        self._sharders[id(sharder)] = weakref.proxy(sharder)
        return vars(record), "sharded_param"

    def _walk(self, model: nn.Module) -> list[Found]:
        modules: list[nn.Module] = []
        prefixes: list[str] = []
        _list_modules(model, "", modules, prefixes)
        fsdp.refuse_flattened(modules, prefixes)
        managed = fsdp.managed_slots()
        found: list[Found] = []
        vacant: list[Slot] = []
        left_out: list[set[str]] = []
        for module, prefix in zip(modules, prefixes, strict=True):
            parameters, buffers = module._parameters, module._buffers
            for key, parameter in parameters.items() if parameters else ():
                slot: Slot = parameters, key
                if parameter is None:
                    vacant.append(slot)
                    continue
                if managed:
                    slot = self._slot(*slot, managed.get((id(module), key)))
                found.append((prefix + key, slot, False, False))
            if buffers:
                exact = _exact_buffers(module)
                unsaved = set() if self._all_buffers else module._non_persistent_buffers_set
                if unsaved:
                    left_out.append(unsaved)
                for key, buffer in buffers.items():
                    if buffer is None:
                        vacant.append((buffers, key))
                    elif key not in unsaved:
                        found.append((prefix + key, (buffers, key), True, key in exact))
        self._structure = StructureWatch(modules, vacant, left_out)
        return found

    def _make_entries(self, found: list[Found]) -> list[int]:
        """Returns the place of each slot's entry."""
        place = dict(zip(map(id, self.tensors), count()))
        places = list(map(place.__getitem__, map(id, self._occupants.values)))
        entries = self.entries
        for i, (name, slot, is_buffer, is_exact) in zip(places, found, strict=True):
            if i == len(entries):
                entries.append(Entry([name], [slot], is_buffer, is_exact))
            else:
                entries[i].names.append(name)
                entries[i].slots.append(slot)
                entries[i].is_buffer &= is_buffer
        return places

    def current(self) -> "Inventory":
        """This inventory if it is still true, or else one that is."""
        try:
            if self._structure.holds():
                return self if self._occupants.holds() else self._with_new_occupants()
        except KeyError:
            pass
        return Inventory(self.model, self._all_buffers)

    def _with_new_occupants(self) -> "Inventory":
        """Spares the walk for a model that rebinds a buffer in every forward pass."""
        watch = copy.copy(self._occupants)
        watch.values = watch.present()
        tensors = _distinct(watch.values)
        if not (
            len(tensors) == len(self.tensors)
            and all(map(is_, watch.values, map(tensors.__getitem__, self._entry_of_slot)))
            and all(map(isinstance, tensors, repeat(Tensor)))
            # A new parameter may mean that the model has been sharded.
            and all(
                entry.is_buffer
                for entry in compress(self.entries, map(is_not, tensors, self.tensors))
            )
        ):
            return Inventory(self.model, self._all_buffers)
        successor = copy.copy(self)
        successor.tensors, successor._occupants = tensors, watch
        return successor

    def forget_derived(self) -> None:
        """After a write: drops the copies that autocast and FSDP2 have made of the old values."""
        torch.clear_autocast_cache()
        for sharder in self._sharders.values():
            with suppress(ReferenceError):  # freed, and with it any forward pass
                sharder.reshard()

    def for_model(self, model: Model) -> "Inventory":
        """An inventory of `model`: this one, brought up to date, if it is of the same tensors."""
        if model is self.model:
            return self.current()
        if not isinstance(model, nn.Module) and isinstance(self.model, dict):
            model = _by_name(model)
            same_names = list(model) == list(self.model)
            if same_names and all(map(is_, model.values(), self.model.values())):
                return self
        return Inventory(model, self._all_buffers)
