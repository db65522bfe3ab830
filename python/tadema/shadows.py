"""The averaged tensors: their dtype, device and layout, and their pairing with a model's."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import NoReturn

import torch
from torch import Tensor

from tadema_kernels.capture import check_capturable, is_capturing
from tadema_kernels.checks import SHADOW_FLOATS, check_shape, check_tensor
from tadema_kernels.dtensor import is_dtensor
from tadema_kernels.lists import Lists, Tensors
from tadema_kernels.plan import Plan, Work
from tadema_kernels.rate import COPY, Rate

from . import fsdp
from .copying import Copier, allocate_all, allocate_like, fits, unusual
from .inventory import Entry, Inventory, Model
from .selection import Selection, require_same_names

Device = torch.device | str | int | None
_dtype, _requires_grad, _is_buffer = map(attrgetter, ("dtype", "requires_grad", "is_buffer"))
_DOUBLES = (torch.float64, torch.complex128)


def checked_device(device: Device, what: str = "the average") -> torch.device | None:
    if isinstance(device, torch.dtype):
        raise TypeError("expected a device; the shadows' dtype is EMA(..., dtype=...)")
    # Making a tensor there gives "cuda" its index, and fails now if there is no such device.
    probe = None if device is None else torch.empty(0, device=device)
    if probe is not None and probe.is_meta:
        raise ValueError(f"on the meta device {what} would be lost")
    return None if probe is None else probe.device


@cache
def shadow_dtype(
    chosen: torch.dtype | None, is_buffer: bool, live: torch.dtype, old: torch.dtype
) -> torch.dtype:
    """`old` is the dtype of the present shadow, whose kind and precision stay, or else `live`."""
    if not (old.is_floating_point or old.is_complex):
        return old
    real = chosen
    # Buffers are small, and a constant one has to come back exactly.
    if real is None or is_buffer:
        double = live in _DOUBLES or old in _DOUBLES or real == torch.float64
        real = torch.float64 if double else torch.float32
    if old.is_complex:
        return torch.complex128 if real == torch.float64 else torch.complex64
    return real


def _refuse_capture(name: str) -> None:
    if is_capturing():  # each replay would fill the shadow anew
        raise RuntimeError(f"{name!r} changed since the last update before capture")


def refuse_under_graph(change: str) -> NoReturn:
    raise RuntimeError(
        f"{change} is refused: a CUDA graph has captured this average's update, and its replays "
        "would go on with the old settings and memory. Drop the graph and call ema.release(); if "
        "an optimizer made the updates, then give it the average again"
    )


def check_tracked_shape(name: str, own: torch.Size, live: torch.Size, remedy: str = "") -> None:
    check_shape(own, live, f"{name!r} in the average", f"{name!r} in the model", remedy)


def check_saved(
    wanted: Mapping[str, Tensor], saved: Mapping[str, Tensor], backend: str | None
) -> Copier:
    """Raises unless `saved` has just the names and shapes of `wanted`. Returns what loads them."""
    missing, extra = [n for n in wanted if n not in saved], [n for n in saved if n not in wanted]
    require_same_names("the checkpoint", missing, extra)
    load = Copier(backend, "the average", "the checkpoint")
    load.prepare(list(wanted.values()), [saved[name] for name in wanted], list(wanted))
    return load


@dataclass(frozen=True)
class Binding:
    """The shadows paired with the tensors of one inventory, and checked."""

    inventory: Inventory
    picked: list[int]  # each pair's place in the inventory
    waiting: list[int]  # frozen parameters, to be tracked once they train
    names: list[str]
    lists: Lists
    live_dtypes: list[torch.dtype]
    plan: Plan
    work: Work

    @property
    def shadows(self) -> Tensors:
        return self.lists.shadows[0]

    @property
    def live(self) -> Tensors:
        return self.lists.params

    def same_dtypes(self) -> bool:
        return list(map(_dtype, self.live)) == self.live_dtypes

    def has_thawed(self, inventory: Inventory) -> bool:
        return any(map(_requires_grad, map(inventory.tensors.__getitem__, self.waiting)))

    def label(self, i: int, written: bool) -> str:
        return f"{self.names[i]!r} in the {'average' if written else 'model'}"

    def run(self, rate: Rate) -> None:
        self.plan.run(self.work, self.lists, rate)


class Shadows:
    """Holds a shadow for each tracked name. Tied names share one."""

    captured: Model | None = None  # the model that a CUDA graph averages into these shadows

    def __init__(
        self,
        inventory: Inventory,
        selection: Selection,
        dtype: torch.dtype | None,
        backend: str | None,
        device: Device = None,
    ) -> None:
        if dtype is not None and dtype not in SHADOW_FLOATS:
            raise ValueError(f"dtype must be None or one of {SHADOW_FLOATS}, not {dtype!r}")
        self.selection = selection
        self.by_name: dict[str, Tensor] = {}
        self._dtype = dtype
        self._device = checked_device(device)  # without one, each follows its tensor
        self._plan = Plan(backend, holding=True)
        self._fill = Copier(backend, "the average", "the model")
        self._binding: Binding | None = None
        self._rebind(inventory, *selection.first_choice(inventory))

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_binding": None, "captured": None}  # both are about addresses

    @property
    def is_apart(self) -> bool:
        """Whether the shadows cannot share a table's rows with an optimizer or other averages."""
        return self._device is not None

    @property
    def first(self) -> Tensor:
        return next(iter(self.by_name.values()))

    def check_capturable(self) -> None:
        for name, shadow in self.by_name.items():
            check_capturable(shadow, f"{name!r} in the average")

    def bind(
        self, inventory: Inventory, adopt: Collection[str] = (), verify: bool = True
    ) -> Binding:
        """Pairs the shadows with the model as it is now. Frozen tensors in `adopt` get tracked.

        Without `verify`, the caller looks at the tensors itself, and must not use the `work`.
        """
        binding = self._binding
        if binding is not None and binding.inventory.entries is inventory.entries and not adopt:
            binding = self._still_valid(binding, inventory, verify)
            if binding is not None:
                self._binding = binding
                return binding
        del binding  # or it would keep the old shadows while new ones are made
        return self._rebind(inventory, *self.match(inventory, "the model", adopt))

    def repeat(self, inventory: Inventory, rate: Rate) -> bool:
        """`bind(inventory).run(rate)` where nothing has changed; otherwise False, and no effect."""
        binding, plan = self._binding, self._plan
        if (
            binding is None
            or binding.inventory is not inventory
            or binding.work is not plan.work
            or (binding.waiting and binding.has_thawed(inventory))
        ):
            return False
        lists = binding.lists
        return plan.repeat(lists.shadows[0], lists.params, lists.copied, rate)

    def _still_valid(self, binding: Binding, inventory: Inventory, verify: bool) -> Binding | None:
        tensor_at = inventory.tensors.__getitem__
        if binding.waiting and binding.has_thawed(inventory):
            return None
        if binding.inventory is not inventory:
            lists = replace(binding.lists, params=tuple(map(tensor_at, binding.picked)))
            binding = replace(binding, inventory=inventory, lists=lists)
        if not verify:
            return binding
        work = self._plan.read(binding.lists)
        if work is not binding.work:
            binding = replace(binding, work=work)
            if not binding.same_dtypes() or any(map(is_dtensor, binding.live)):
                return None
        if work.leftovers or is_capturing():
            if any(binding.shadows[i].shape != binding.live[i].shape for i in work.leftovers):
                return None
            self._plan.check(work, binding.lists, binding.label)
            for i in work.leftovers:
                entry = inventory.entries[binding.picked[i]]
                shadow, live_tensor = binding.shadows[i], binding.live[i]
                if not fits(shadow, live_tensor, *self._format(entry, live_tensor, shadow)):
                    return None
        return binding

    def match(
        self, inventory: Inventory, where: str, adopt: Collection[str] = ()
    ) -> tuple[list[int], list[int]]:
        """The entries to track, in the shadows' own order, and those that wait to be trained."""
        index = inventory.index
        picked = dict.fromkeys(index[name] for name in self.by_name if name in index)
        waiting, extra = [], []
        others = (i for i in range(len(inventory.entries)) if i not in picked)
        for i in self.selection.admitted(inventory, others):
            entry, tensor = inventory.entries[i], inventory.tensors[i]
            if not self.selection.may_wait(entry):
                extra.append(entry.names[0])
            elif tensor.requires_grad or any(name in adopt for name in entry.names):
                picked[i] = None
            else:
                waiting.append(i)
        require_same_names(where, [name for name in self.by_name if name not in index], extra)
        return list(picked), waiting

    def of(self, entry: Entry) -> Tensor | None:
        return next((self.by_name[name] for name in entry.names if name in self.by_name), None)

    def _format(self, entry: Entry, live: Tensor, old: Tensor) -> tuple[torch.dtype, torch.device]:
        dtype = shadow_dtype(self._dtype, entry.is_buffer, live.dtype, old.dtype)
        return dtype, self._device or live.device

    def _survivors(self, entries: list[Entry], live: Tensors) -> dict[int, Tensor]:
        """By place, the present shadows that are still of use. Raises for a changed shape."""
        survivors = {}
        for i, old in enumerate(map(self.of, entries) if self.by_name else ()):
            if old is not None and old.shape == live[i].shape:
                survivors[i] = old
            elif old is not None and not self.selection.copies(entries[i]):
                remedy = '; with buffers="copy" a buffer may be resized' * entries[i].is_buffer
                check_tracked_shape(entries[i].names[0], old.shape, live[i].shape, remedy)
        return survivors

    def _refit(self, shadows: dict[int, Tensor], entries: list[Entry], live: Tensors) -> None:
        """Lays out anew those that no longer fit, one at a time, so that the old ones are freed."""
        taken = set()
        # A graph ends when its own model changes. For any other model it must keep its shadows.
        graphed = None if self.captured is None else set(map(id, Inventory(self.captured).tensors))
        for i, old in shadows.items():
            entry, form = entries[i], self._format(entries[i], live[i], old)
            # A shadow already taken belonged to tensors that are no longer tied.
            if id(old) in taken or not fits(old, live[i], *form):
                _refuse_capture(entry.names[0])
                if graphed is not None and id(live[i]) not in graphed:
                    refuse_under_graph(f"following another model's {entry.names[0]!r}")
                shadows[i] = allocate_like(live[i], *form)
                self._fill([shadows[i]], [old], entry.names[:1])
            self.by_name.update(dict.fromkeys(entry.names, shadows[i]))
            taken.add(id(shadows[i]))

    def _allocate(self, entries: list[Entry], live: list[Tensor]) -> list[Tensor]:
        _refuse_capture(entries[0].names[0])
        own = list(map(_dtype, live))
        dtypes = list(map(shadow_dtype, repeat(self._dtype), map(_is_buffer, entries), own, own))
        return allocate_all(live, None if dtypes == own else dtypes, self._device)

    def _rebind(self, inventory: Inventory, picked: list[int], waiting: list[int]) -> Binding:
        entries = list(map(inventory.entries.__getitem__, picked))
        live = tuple(map(inventory.tensors.__getitem__, picked))
        names = [entry.names[0] for entry in entries]
        fsdp.refuse_partitioned(live, names)
        for i in unusual(live, self._plan.backend):
            check_tensor(live[i], f"{names[i]!r} in the model")
        shadows = self._survivors(entries, live)

        self._binding, self._plan = None, Plan(self._plan.backend, holding=True)
        self._refit(shadows, entries, live)
        new = [i for i in range(len(live)) if i not in shadows]
        at_first = not self.by_name  # then the update's own table can fill them all
        if new:
            sources = [live[i] for i in new]
            made = self._allocate([entries[i] for i in new], sources)
            if not at_first:
                self._fill(made, sources, [names[i] for i in new])
            shadows.update(zip(new, made, strict=True))
            self.by_name.update({name: shadows[i] for i in new for name in entries[i].names})

        ordered = tuple(map(shadows.__getitem__, range(len(live))))
        lists = Lists.of_pairs(ordered, live, bytes(map(self.selection.copies, entries)))
        work = self._plan.read(lists)
        binding = Binding(
            inventory, picked, waiting, names, lists, list(map(_dtype, live)), self._plan, work
        )
        self._plan.check(work, lists, binding.label)
        if at_first:
            binding.run(COPY)
        self._binding = binding
        return binding

    def move(self, device: Device) -> None:
        self._device, self._binding = checked_device(device), None

    def gathered(self, inventory: Inventory) -> "Shadows":
        """These themselves. Only `ShardedShadows` has anything to gather."""
        return self

    def prepare_load(self, inventory: Inventory, saved: Mapping[str, Tensor]) -> Callable[[], None]:
        """Checks a checkpoint's tensors, and returns the function that loads them."""
        # Parameters that the saved run had unfrozen, and this one has not yet.
        waiting = self.bind(inventory).waiting
        joining = {n: inventory.tensors[i] for i in waiting for n in inventory.entries[i].names}
        joining = {name: tensor for name, tensor in joining.items() if name in saved}
        load = check_saved({**self.by_name, **joining}, saved, self._plan.backend)

        def commit() -> None:
            binding = self.bind(inventory, adopt=joining)
            load(binding.shadows, [saved[name] for name in binding.names], binding.names)

        return commit

    def replace(self, homes: dict[int, Tensor]) -> None:
        """Swaps shadows, given by id, for tensors that already hold their values."""
        self.by_name.update({name: homes.get(id(old), old) for name, old in self.by_name.items()})
        self._binding = None
