"""One walk of a model: its tensors by name, their ties, and a guard that notices any change."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from operator import is_, ne
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import Cell, Guard, Link

from .._torch import fsdp, modules, zero

Model = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
Slot = tuple[Any, str]  # a dict, and a key in it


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


class ModelTensors:
    """A module's parameters and persistent buffers, or a container's tensors. Never changed.

    Each tensor has one place, even if it is tied. A buffer's cell is its slot, so that a forward
    pass may rebind it without making this untrue.
    """

    def __init__(self, model: Any, all_buffers: bool = False) -> None:
        self.model = model
        self.modules: list[nn.Module] = []
        self.prefixes: list[str] = []
        self.slots: dict[str, Slot] = {}  # by name
        self.cells: list[Cell] = []
        self.buffers: set[int] = set()
        self.exact: set[int] = set()  # those whose average would be meaningless
        self.ties: dict[int, list[str]] = {}
        self._sharders: dict[int, Any] = {}
        self._uploads_to: set[torch.device] = set()
        exact, keys_only, alarms = self._walk(model, all_buffers)
        if self._uploads_to:  # every write to a model follows a walk of it, or a check of its guard
            alarms.append(partial(fsdp.wait_for_uploads, self._uploads_to))
            fsdp.wait_for_uploads(self._uploads_to)
        self.names = list(self.slots)  # the first of each place
        self.index: dict[str, int] = dict(zip(self.names, count()))
        tensors = [owner[key] for owner, key in self.slots.values()]
        if len(set(map(id, tensors))) < len(tensors):
            exact += self._merge_ties(tensors)
        alarms += zero.alarms_for(tensors)
        self.partitions: dict[int, zero.Partition] = {}  # by place; the cell is the rank's part
        for name, partition in zero.partitions_in(self.slots, tensors):
            self.partitions[self.index[name]] = partition
            self.cells[self.index[name]] = self.slots[name] = partition.slot
        self.guard = Guard(exact, keys_only, alarms)
        self.parts = (self.guard,)

    def _sharded(self, name: str, sharder: Any, record: Any) -> Slot:
        self._sharders[id(sharder)] = weakref.proxy(sharder)
        if device := fsdp.upload_device(record):
            self._uploads_to.add(device)
        slot = self.slots[name] = fsdp.slot_of(record)
        return slot

    def _list(self, container: Any) -> tuple[list[Any], list[Any], list[Any]]:
        managed = fsdp.managed_tensors()
        own = _by_name(container)
        for name, tensor in own.items():
            self.slots[name] = own, name
            found = managed.get(id(tensor))
            self.cells.append(self._sharded(name, *found) if found else tensor)
        fsdp.refuse_replaced({n: t for n, t in own.items() if id(t) not in managed})
        return [container], fsdp.registry(), []

    def _walk(self, model: Any, all_buffers: bool) -> tuple[list[Any], list[Any], list[Any]]:
        """Fills in a slot and a cell for every name. Returns the arguments of the guard."""
        slots, cells = self.slots, self.cells
        if not isinstance(model, nn.Module):
            return self._list(model)
        members, prefixes = self.modules, self.prefixes
        modules.list_modules(model, "", members, prefixes)
        fsdp.refuse_flattened(members, prefixes)
        sharded = fsdp.managed_slots()
        exact, unsaved_sets = list(map(modules.children_of, members)), []
        keys_only: list[Any] = []
        dicts = map(modules.parameters_of, members), map(modules.buffers_of, members)
        for module, prefix, parameters, buffers in zip(members, prefixes, *dicts, strict=True):
            # FSDP2 puts temporary tensors into a module's slots, and takes them out again.
            records = sharded and sharded.get(id(parameters))
            (keys_only if records else exact).append(parameters)
            for key, parameter in parameters.items() if parameters else ():
                if parameter is not None:
                    slot = slots[prefix + key] = parameters, key
                    if records and key in records:
                        slot = self._sharded(prefix + key, *records[key])
                    cells.append(slot if records else parameter)
            keys_only.append(buffers)
            if buffers:
                unsaved = () if all_buffers else modules.unsaved_buffers_of(module)
                unsaved_sets += [unsaved] if unsaved else []
                is_exact = modules.exact_buffers(module)
                for key, buffer in buffers.items():
                    if buffer is not None and key not in unsaved:
                        if key in is_exact:
                            self.exact.add(len(cells))
                        self.buffers.add(len(cells))
                        slot = slots[prefix + key] = buffers, key
                        cells.append(slot)
        # An unsaved buffer may become one to track.
        alarms = [partial(ne, unsaved_sets, list(map(set, unsaved_sets)))] if unsaved_sets else []
        return exact, keys_only, alarms

    def _merge_ties(self, tensors: list[Tensor]) -> list[Any]:
        """Gives tied names one place. Returns the dicts in which a rebinding would break a tie."""
        first: dict[int, int] = {}
        kept: list[int] = []
        parameters, shared = set(), []
        for old, (name, tensor) in enumerate(zip(self.slots, tensors, strict=True)):
            place = self.index[name] = first.setdefault(id(tensor), len(kept))
            if place == len(kept):
                kept.append(old)
            else:
                self.ties.setdefault(place, [self.names[kept[place]]]).append(name)
                shared += [i for i in (old, kept[place]) if i in self.buffers]
            if old not in self.buffers:
                parameters.add(place)
        owners = [self.cells[old][0] for old in shared]
        self.buffers = set(range(len(kept))) - parameters
        self.exact = {place for place, old in enumerate(kept) if old in self.exact}
        self.names, self.cells = [self.names[i] for i in kept], [self.cells[i] for i in kept]
        return owners

    @cached_property
    def has_wrappers(self) -> bool:
        """A wrapper, such as DDP, adds nothing to the names of what it wraps."""
        return len(set(self.prefixes)) < len(self.prefixes)

    @cached_property
    def load_hooks(self) -> list[dict[Any, Any]]:
        """Of the modules that have tensors of their own."""
        owners = [m for m in self.modules if modules.parameters_of(m) or modules.buffers_of(m)]
        return list(map(modules.load_hooks_of, owners))

    @cached_property
    def merging(self) -> list[nn.Module]:
        """The modules with parameters of their own and a `train` that could rewrite those."""
        own = {id(m): m for m in self.modules if type(m).train is not nn.Module.train}
        return [module for module in own.values() if modules.parameters_of(module)]

    @cached_property
    def flags(self) -> list[Slot]:
        """The bool attributes of modules that torch did not write."""
        own = [vars(m) for m in self.modules if not type(m).__module__.startswith("torch.")]
        return [(d, k) for d in own for k, v in d.items() if type(v) is bool and k != "training"]

    def names_of(self, place: int) -> list[str]:
        return self.ties.get(place) or [self.names[place]]

    def tensor(self, place: int) -> Tensor:
        cell = self.cells[place]
        return cell[0][cell[1]] if type(cell) is tuple else cell  # type: ignore[no-any-return]

    def declared(self, place: int) -> Tensor:
        """The tensor that says whether a place trains. Under ZeRO-3 another has its values."""
        return self.partitions[place].parameter if place in self.partitions else self.tensor(place)

    def shape(self, place: int) -> torch.Size:
        return (self.partitions[place] if place in self.partitions else self.tensor(place)).shape

    def unpartitioned(self, place: int) -> Tensor:
        """The values in their own shape. Under ZeRO-3 they are gathered: every rank must ask."""
        tensor = self.tensor(place)
        return self.partitions[place].gather(tensor) if place in self.partitions else tensor

    def forget_derived(self) -> None:
        """After a write: drops what autocast, FSDP2 and ZeRO-3 have copied of the old values."""
        torch.clear_autocast_cache()
        if self.partitions:
            zero.release(self.partitions.values(), self.modules)
        for sharder in self._sharders.values():
            with suppress(ReferenceError):  # freed, and with it any forward pass
                sharder.reshard()


class ModelLink(Link[ModelTensors]):
    """A model, and its tensors as they are now. The user's own dict or list is followed too."""

    def __init__(self, model: Model) -> None:
        self.model: Any = (
            model if isinstance(model, nn.Module | Mapping | list) else _by_name(model)
        )
        super().__init__(partial(ModelTensors, self.model))

    def is_of(self, other: "ModelLink") -> bool:
        one, two = self.model, other.model
        if one is two or isinstance(one, nn.Module) or isinstance(two, nn.Module):
            return one is two
        one, two = _by_name(one), _by_name(two)
        return list(one) == list(two) and all(map(is_, one.values(), two.values()))
