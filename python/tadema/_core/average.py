"""Shadows by name, with a clock. They follow the dtype, device and layout of a model's tensors."""

import copy
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from itertools import chain, repeat
from operator import attrgetter, gt, is_not
from sys import getrefcount
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tadema_kernels import (
    COPY,
    FLOATS,
    Cell,
    Guard,
    Link,
    Table,
    check_capturable,
    check_shape,
    check_tensor,
    is_capturing,
    tensors_in,
)

from .._model.selection import RESET, Selection, is_packed, trains
from .._model.tensors import ModelLink, ModelTensors
from .._torch import fsdp, zero
from .clock import Clock
from .memory import Device, alias_of, allocate, checked_device, fits, holders_of_memory
from .partitions import follow_partitions

_dtype, _requires_grad, _grad = map(attrgetter, ("dtype", "requires_grad", "grad"))
_DOUBLES = (torch.float64, torch.complex128)
_REFIT_BYTES = 64 << 20  # laid out anew at a time, so that the old shadows are freed on the way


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


def name_label(names: list[str], into: str, out_of: str, i: int, written: bool) -> str:
    return f"{names[i]!r} in {into if written else out_of}"


def refuse_under_graph(change: str) -> NoReturn:
    raise RuntimeError(
        f"{change} is refused: a CUDA graph has captured this average's update, and its replays "
        "would go on with the old settings and memory. Drop the graph and call ema.release(); if "
        "an optimizer made the updates, then give it the average again"
    )


def _any_trains(parameters: list[Tensor]) -> bool:
    has_grad = map(is_not, map(_grad, parameters), repeat(None))
    return any(map(_requires_grad, parameters)) or any(has_grad)


def guard_frozen(model: ModelTensors, waiting: list[int]) -> list[Guard]:
    """The model's guard, and one that fails when a waiting parameter starts to train."""
    frozen = [model.declared(i) for i in waiting if i not in model.buffers]
    frozen = [tensor for tensor in frozen if not is_packed(tensor)]
    return [model.guard, Guard([], [], [partial(_any_trains, frozen)])] if frozen else [model.guard]


def joins(model: ModelTensors, place: int, adopt: Collection[str]) -> bool:
    """Whether a waiting tensor is tracked from now on."""
    if adopt and any(name in adopt for name in model.names_of(place)):
        return True
    return place not in model.buffers and trains(model.declared(place))


class Pairs(NamedTuple):
    """An average's shadows beside a model's tensors, for as long as the guards hold."""

    model: ModelTensors
    places: list[int]
    waiting: list[int]  # frozen parameters, to be tracked once they train
    names: list[str]
    shadows: tuple[Tensor, ...]
    cells: tuple[Cell, ...]
    copied: bytes
    guards: list[Guard]


class Average:
    """Tied names share one shadow. Without a `device`, each shadow follows its tensor's."""

    is_whole = True

    def __init__(
        self,
        clock: Clock,
        selection: Selection,
        dtype: torch.dtype | None,
        backend: str | None,
        device: Device,
        background: bool | None = False,
    ) -> None:
        if background not in (None, False, True):
            raise TypeError(f"background must be True, False or None, not {background!r}")
        if dtype is not None and dtype not in FLOATS:
            raise ValueError(f"dtype must be None or one of {FLOATS}, not {dtype!r}")
        self.clock, self.selection, self.dtype, self.backend = clock, selection, dtype, backend
        self.device = checked_device(device)
        self.shadows: dict[str, Tensor] = {}
        self.partitions: dict[str, zero.Partition] = {}  # of the shadows that are ZeRO-3's parts
        self.links: weakref.WeakSet[Link[Any]] = weakref.WeakSet()  # those that hold the shadows
        self.source: ModelLink | None = None  # the model of the last update
        self.target: Any = None  # receives the average after each update
        self.syncer: Any = None  # writes it into `source`, for `sync_every`
        self.wants_background = background
        self.background: Any = None  # has the pass that may still be running
        self.lent = False  # whether the user may hold an alias of a sealed shadow
        self.heals_late = False  # whether the foreach back end has had it; see healing.py
        self.healed_at: object = None
        self._aliases: dict[str, Tensor] = {}
        self._walk: Callable[[], object] = object  # a weak reference to the last one fitted

    @property
    def filters(self) -> Selection:
        """What is tracked of the whole model."""
        return self.selection

    @property
    def first(self) -> Tensor:
        return next(iter(self.shadows.values()))

    @property
    def may_use_background(self) -> bool:
        if self.wants_background is None:
            return self.device is not None and self.target is None
        return self.wants_background

    def settle(self) -> None:
        """Waits for a pass in the background. It comes before every use of the shadows."""
        if self.background is not None:
            self.background.finish()

    def unlink(self) -> None:
        """Drops every table that holds the shadows, or a model's tensors that may be gone."""
        for link in list(self.links):
            link.built = None

    def lend(self) -> dict[str, Tensor]:
        """The shadows by name, as the user may have them."""
        self.settle()
        if not self._aliases:
            distinct = {id(shadow): shadow for shadow in self.shadows.values()}
            aliases = {key: s if s._base is None else alias_of(s) for key, s in distinct.items()}
            if self.may_use_background:  # it must know while the user holds any of them
                aliases |= {key: s.detach() for key, s in distinct.items() if s._base is None}
            self._sealed = [aliases[key] for key, s in distinct.items() if aliases[key] is not s]
            self._aliases = {name: aliases[id(shadow)] for name, shadow in self.shadows.items()}
            del aliases
            self._addresses = list(map(Tensor.data_ptr, self._sealed))
            self._references = list(self._count_holders())
        self.lent = True
        return self._aliases

    def take_back(self) -> None:
        """Follows a lent shadow that was given other memory, as by `share_memory_()`.

        Each update looks, for as long as anyone else holds one of them.
        """
        if self.lent and list(map(Tensor.data_ptr, self._sealed)) != self._addresses:
            self.replace(self._aliases)
        elif self.lent:
            self.lent = any(map(gt, self._count_holders(), self._references))

    def _count_holders(self) -> Iterator[int]:
        """Of the aliases, and for the background of their memory, which `detach()` also holds."""
        memory = map(holders_of_memory, self._sealed if self.may_use_background else ())
        return chain([getrefcount(self._aliases)], map(getrefcount, self._sealed), memory)

    def replace(self, shadows: dict[str, Tensor]) -> None:
        self.settle()
        self.unlink()
        self.shadows.update(shadows)
        self._aliases, self._sealed, self.lent = {}, [], False

    def follow(self, model: ModelTensors) -> Pairs:
        """`fit`, after which no idle link keeps the tensors that the model had before."""
        if self._walk() is not model:
            self.unlink()
            self._walk = weakref.ref(model)
        return self.fit(model)

    def whole(self, model: ModelTensors) -> "Average":
        """All of the average. Only a sharded one has anything to gather."""
        return self

    def wanted(self, model: ModelTensors) -> dict[str, Tensor]:
        """A tensor of the right shape for each tracked name."""
        return self.shadows

    def afresh(self) -> "Average":
        """An average with the same options that tracks nothing yet."""
        fresh = copy.copy(self)
        fresh.shadows, fresh.links = {}, weakref.WeakSet()
        fresh.replace({})
        fresh.selection = copy.copy(self.selection)
        return fresh

    def sources(self, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """What each shadow takes from a checkpoint."""
        return saved

    def check_capturable(self) -> None:
        for name, shadow in self.shadows.items():
            check_capturable(shadow, f"{name!r} in the average")

    def fit(self, model: ModelTensors, adopt: Collection[str] = ()) -> Pairs:
        """Pairs the shadows with the model, or raises. Frozen parameters in `adopt` get tracked.

        The first time, the caller fills the shadows.
        """
        self.settle()
        if self.shadows:
            places, left_out = self.selection.match(self.shadows, model, "the model")
            waiting: list[int] = []
            for i in left_out:
                (places if joins(model, i, adopt) else waiting).append(i)
        else:
            places, waiting = self.selection.first_choice(model, adopt)
        names = list(map(model.names.__getitem__, places))
        cells = tuple(map(model.cells.__getitem__, places))
        live, copied = tensors_in(cells), self.selection.copied(model)
        fsdp.refuse_flat_parameters(live, names)
        partitions = follow_partitions(self, model, places) if model.partitions else {}
        if self.shadows:
            self._refit(model, places, live, copied)
        else:
            self.shadows = dict(zip(names, self._allocate(model, places, live), strict=True))
        for place, tied in model.ties.items():
            if tied[0] in self.shadows:
                self.shadows.update(dict.fromkeys(model.names_of(place), self.shadows[tied[0]]))
        shadows, self.partitions = tuple(map(self.shadows.__getitem__, names)), partitions
        flags = bytes(map(copied.__contains__, places)) if copied else bytes(len(places))
        guards = guard_frozen(model, waiting)
        return Pairs(model, places, waiting, names, shadows, cells, flags, guards)

    def _allocate(
        self, model: ModelTensors, places: list[int], live: Any, old: Any = None
    ) -> list[Tensor]:
        if is_capturing():  # each replay would fill the shadow anew
            name = model.names[places[0]]
            raise RuntimeError(
                f"{name!r} changed since the last update before capture; update once more first"
            )
        is_buffer = map(model.buffers.__contains__, places)
        present = map(_dtype, live), map(_dtype, old or live)
        try:
            dtypes = list(map(shadow_dtype, repeat(self.dtype), is_buffer, *present))
            # A target's parameters take the place of most shadows, which would strand a slab.
            return allocate(live, dtypes, self.device, sealed=self.target is None)
        except (RuntimeError, TypeError, ValueError):  # otherwise the table does the checking
            for place, tensor in zip(places, live, strict=True):
                check_tensor(tensor, f"{model.names[place]!r} in the model")
            raise

    def _refit(self, model: ModelTensors, places: list[int], live: Any, copied: set[int]) -> None:
        """Makes shadows for tensors that have joined, and anew for those that no longer fit."""
        misfits, taken = [], set()
        for place, tensor in zip(places, live, strict=True):
            names, is_buffer = model.names_of(place), place in model.buffers
            old = next(filter(self.shadows.__contains__, names), None)
            label = f"{names[0]!r} in the model"
            if old is not None:
                shadow = self.shadows[old]
                dtype = shadow_dtype(self.dtype, is_buffer, tensor.dtype, shadow.dtype)
                # A shadow that is already taken belonged to tensors that are no longer tied.
                is_own = id(shadow) not in taken and all(
                    self.shadows.get(n) is shadow for n in names
                )
                taken.add(id(shadow))
                if is_own and _still_fits(shadow, tensor, dtype, self.device or tensor.device):
                    continue
            check_tensor(tensor, label)
            if old is not None and shadow.shape != tensor.shape:
                if place not in copied:
                    remedy = '; with buffers="copy" a buffer may be resized' if is_buffer else RESET
                    check_shape(
                        shadow.shape, tensor.shape, f"{old!r} in the average", label, remedy
                    )
                old = None
            # A graph ends when its own model changes. For any other model it keeps its shadows.
            if self.clock.captured is not None and self.clock.captured.model is not model.model:
                refuse_under_graph(f"following another model's {names[0]!r}")
            misfits.append((place, tensor, old))
        shadow = None  # type: ignore[assignment]
        while misfits:
            size, count = 0, 0
            while count < len(misfits) and size < _REFIT_BYTES:
                size, count = size + misfits[count][1].numel() * 4, count + 1
            self._move(model, *map(list, zip(*misfits[:count], strict=True)))
            del misfits[:count]

    def _move(self, model: ModelTensors, places: Any, live: Any, old_names: Any) -> None:
        old = [t if n is None else self.shadows[n] for t, n in zip(live, old_names, strict=True)]
        made, names = self._allocate(model, places, live, old), [model.names[i] for i in places]
        label = partial(name_label, names, "the average", "the model")
        Table([tuple(made)], tuple(old), label, backend=self.backend, copying=True).launch(COPY)
        self.replace(
            {n: new for i, new in zip(places, made, strict=True) for n in model.names_of(i)}
        )


def _still_fits(shadow: Tensor, live: Any, dtype: torch.dtype, device: torch.device) -> bool:
    try:
        return shadow.shape == live.shape and fits(shadow, live, dtype, device)
    except (RuntimeError, TypeError, ValueError):  # `check_tensor` says what kind of tensor it is
        return False
