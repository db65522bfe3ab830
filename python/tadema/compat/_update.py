"""The one update behind all the drop-ins: lists of tensors that belong to the original."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tadema_kernels.checks import Label
from tadema_kernels.lists import Lists, Tensors
from tadema_kernels.plan import Plan
from tadema_kernels.rate import COPY, Rate

from .. import fsdp
from ..copying import Copier, allocate_like
from ..inventory import Inventory
from . import _irregular

# Where some pair is not flat, a survey costs about as much as a few updates.
_SURVEY_EVERY = 256


def by_position(i: int, written: bool) -> str:
    return f"parameter {i} of the {'average' if written else 'model'}"


def _match_layouts(shadows: Sequence[Tensor], live: Sequence[Tensor]) -> None:
    """Follows a model that became channels_last, which would leave the kernels' path."""
    for shadow, tensor in zip(shadows, live, strict=True):
        if (
            _irregular.is_regular(shadow, tensor)
            and shadow.dim() >= 4
            and shadow.shape == tensor.shape
            and shadow.stride() != allocate_like(tensor, device="meta").stride()
            and shadow.untyped_storage().nbytes() == shadow.nbytes
        ):
            shadow.data = allocate_like(tensor, shadow.dtype).copy_(shadow.detach())


class Updater:
    """Moves one list towards another, or raises and changes nothing.

    Unless `holding`, it keeps no tensor alive. With `owning`, the shadows are the average itself
    and not aliases of it, so they may be given new memory.
    """

    def __init__(self, holding: bool = False, owning: bool = True, copying: bool = False) -> None:
        self._settings = (holding, owning, copying)
        self._plan = Plan(copying=copying, holding=holding)
        self._owning = owning
        self._regular = True
        self._until_survey = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Updater, self._settings

    def _survey(self, shadows: Tensors, live: Tensors, copied: bytes | None) -> bool:
        """Whether the plan can take every pair as it is."""
        leftovers = self._plan.read(Lists.of_pairs(shadows, live, copied)).leftovers
        if not leftovers and not _irregular.any_partitioned(live):
            return True
        if self._owning:
            _match_layouts(shadows, live)
        return all(map(_irregular.is_regular, shadows, live))

    def __call__(
        self,
        shadows: Sequence[Tensor],
        live: Sequence[Tensor],
        rate: Rate,
        label: Label = by_position,
        copied: bytes | None = None,
    ) -> None:
        shadows, live = tuple(shadows), tuple(live)
        surveyed = self._regular and self._until_survey > 0
        if not (surveyed and self._plan.repeat(shadows, live, copied, rate)):
            self._prepare(shadows, live, label, copied)(rate)
        torch.clear_autocast_cache()

    def _prepare(
        self, shadows: Tensors, live: Tensors, label: Label, copied: bytes | None
    ) -> Callable[[Rate], None]:
        if len(shadows) != len(live):
            raise ValueError(f"the average has {len(shadows)} tensors, but got {len(live)}")
        if self._until_survey <= 0:  # below it only where threads share a copier
            self._until_survey = _SURVEY_EVERY
            self._regular = self._survey(shadows, live, copied)
        self._until_survey -= 1
        if self._regular:
            try:
                return self._plan.prepare(shadows, live, label, copied)
            except (TypeError, ValueError):  # raised again below, if the input is at fault
                self._regular = False
        try:
            return _irregular.prepare(self._plan, shadows, live, label, copied)
        except (TypeError, ValueError):
            self._until_survey = 0
            raise


class ReleasingUpdater(Updater):
    """Holds its tensors, which makes them quicker to recheck, until a full garbage collection.

    A bare list has no module whose end would show that the user is done with the parameters.
    """

    def __init__(self) -> None:
        super().__init__(holding=True)
        _releasing.add(self)
        if _release_all not in gc.callbacks:
            gc.callbacks.append(_release_all)

    def __reduce__(self) -> tuple[Any, ...]:
        return ReleasingUpdater, ()

    def release(self) -> None:
        self._plan = Plan(holding=True)


_releasing: weakref.WeakSet[ReleasingUpdater] = weakref.WeakSet()


def _release_all(phase: str, info: dict[str, int]) -> None:
    if phase == "start" and info["generation"] == 2:
        for updater in list(_releasing):
            updater.release()


@lru_cache(maxsize=8)
def _copier_for(length: int, what: str) -> Updater:
    """The key only guesses whose table will still fit; a plan checks that itself."""
    return Updater(owning=False, copying=True)


def copy_into(parameters: Sequence[Tensor], values: Sequence[Tensor], what: str) -> None:
    """Overwrites a model's parameters with `values`, which are `what`."""
    if len(parameters) != len(values):
        raise ValueError(f"{what} has {len(values)} tensors, but got {len(parameters)}")

    def label(i: int, written: bool) -> str:
        return f"parameter {i} of {'the model' if written else what}"

    if fsdp.managed_tensors().keys().isdisjoint(map(id, parameters)):
        return _copier_for(len(values), what)(parameters, values, COPY, label)
    # After a forward pass, FSDP2's `parameters()` gives temporary tensors in place of some shards.
    model = Inventory(parameters)
    names = list(map(str, range(len(parameters))))
    shards = [model.tensors[model.index[name]] for name in names]
    Copier(None, "the model", what)(shards, values, names)
    model.forget_derived()


@contextmanager
def undone_on_error(owner: object) -> Iterator[None]:
    """The originals assign each part of a checkpoint before they check it."""
    before = dict(vars(owner))
    try:
        yield
    except Exception:
        vars(owner).update(before)
        raise


def check_saved(saved: Any, shadows: Sequence[Tensor]) -> None:
    """Raises unless a checkpoint's list of tensors can take the place of `shadows`."""
    if not isinstance(saved, list) or len(saved) != len(shadows):
        found = f"{len(saved)}" if isinstance(saved, list) else f"a {type(saved).__name__}"
        raise ValueError(f"the average has {len(shadows)} tensors, but the checkpoint has {found}")
    for i, (shadow, tensor) in enumerate(zip(shadows, saved, strict=True)):
        _irregular.check_shapes(
            shadow, tensor, by_position(i, True), f"parameter {i} of the checkpoint"
        )


class _Cloned(list[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return [
            item.clone()
            if type(item) is Tensor and not item.requires_grad
            else deepcopy(item, memo)
            for item in self
        ]


def quick_to_copy(state: dict[str, Any]) -> dict[str, Any]:
    """The originals deep-copy a checkpoint, which takes ten times as long a tensor as a clone."""
    saved = state.get("shadow_params")
    return {**state, "shadow_params": _Cloned(saved)} if isinstance(saved, list) else state
