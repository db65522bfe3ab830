"""The drop-ins that keep a list of shadows, which they pair with the parameters by position."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import COPY, Link, Rate, Table, check_pair, is_strided, tensors_in

from .._core.background import wait_for_readers
from .._core.memory import allocate, fits, holds
from .._model.tensors import ModelLink
from .._torch import fsdp
from .._weights.blocks import OPEN, refuse_inside
from .._weights.interrupts import uninterrupted
from .._weights.shards import refuse_foreign_shards

_PLAIN = (Tensor, torch.nn.Parameter)


def by_position(into: str, out_of: str, i: int, written: bool) -> str:
    return f"parameter {i} of {into if written else out_of}"


def follow_layouts(shadows: Sequence[Any], live: Sequence[Any]) -> None:
    """Follows a model that became channels_last, which would leave the kernels' path."""
    for shadow, tensor in zip(shadows, live, strict=True):
        if (
            all(type(t) in _PLAIN and is_strided(t) for t in (shadow, tensor))
            and shadow.dim() >= 4
            and (shadow.shape, shadow.device) == (tensor.shape, tensor.device)
            and not fits(shadow, tensor, shadow.dtype, shadow.device)
            and shadow.untyped_storage().nbytes() == shadow.nbytes
        ):
            shadow.data = allocate([tensor], [shadow.dtype])[0].copy_(shadow.detach())


class ListLink(Link[Table]):
    """Moves one list towards another, or raises and changes nothing. It keeps no tensor alive.

    With `owning`, the shadows are the average itself and no aliases, so they may get new memory.
    """

    def __init__(
        self, owning: bool = False, into: str = "the average", out_of: str = "the model"
    ) -> None:
        super().__init__(self._build)
        self._owning, self._sides = owning, (into, out_of)
        self._copied: bytes | None = None

    def _build(self, shadows: tuple[Tensor, ...], live: tuple[Tensor, ...]) -> Table:
        copying = self._sides[0] == "the model"
        if len(shadows) != len(live):
            own, given = (live, shadows) if copying else (shadows, live)
            raise ValueError(
                f"{self._sides[copying]} has {len(own)} tensors, but got {len(given)}; pass the "
                "parameters that the average was built with, in the same order"
            )
        if self._owning:
            follow_layouts(shadows, live)
        options: Any = {"copied": self._copied, "copying": copying}
        label = partial(by_position, *self._sides)
        return Table([shadows], live, label, loose=True, lenient=True, **options)

    def update(
        self, shadows: Iterable[Tensor], live: Iterable[Tensor], rate: Rate, copied: Any = None
    ) -> None:
        if copied != self._copied:
            self.built, self._copied = None, copied
        pairs = tuple(shadows), tuple(live)
        if OPEN:
            refuse_inside("a drop-in's update or copy", pairs[0] + pairs[1])
        self.current(pairs).launch(rate, pairs)
        torch.clear_autocast_cache()

    def overwrite(self, parameters: Iterable[Tensor], values: Sequence[Tensor]) -> None:
        """Copies `values` into a model's parameters."""
        parameters = tuple(parameters)
        wait_for_readers()
        if fsdp.managed_tensors().keys().isdisjoint(map(id, parameters)):
            return uninterrupted(partial(self.update, parameters, values, COPY))
        # After a forward pass, FSDP2's `parameters()` gives temporary tensors in place of shards.
        model = ModelLink(parameters).current()
        shards = tensors_in([model.cells[place] for place in model.index.values()])
        uninterrupted(partial(self.update, shards, values, COPY), model.forget_derived)


def store_live(owner: Any, key: str, parameters: list[Tensor], store: Callable[..., None]) -> None:
    """The original's `store`, unless the model still holds the average from an earlier one."""
    is_swapped = owner._swapped and getattr(owner, key) is not None
    if not (is_swapped and all(map(holds, parameters, owner.shadow_params))):
        store(parameters)
        owner._swapped = False


def load_list(
    owner: Any, state: Any, load: Callable[[Any], None], keep: Callable[..., Any]
) -> None:
    """All or nothing. `load` is the original's, and `keep(i, saved)` makes each new shadow."""
    saved, shadows = state["shadow_params"], owner.shadow_params
    if not isinstance(saved, list) or len(saved) != len(shadows):
        found = f"{len(saved)}" if isinstance(saved, list) else f"a {type(saved).__name__}"
        raise ValueError(
            f"the average has {len(shadows)} tensors, but the checkpoint has {found}; build it "
            "with the parameters that the saved one had"
        )
    for i, (shadow, tensor) in enumerate(zip(shadows, saved, strict=True)):
        if getattr(tensor, "is_meta", True) or shadow.shape != tensor.shape:
            names = partial(by_position, "the average", "the checkpoint", i)
            check_pair(shadow, tensor, names(True), names(False), copying=True, lenient=True)
    refuse_foreign_shards(saved, shadows)
    loaded = [keep(i, tensor.detach()) for i, tensor in enumerate(saved)]

    def commit() -> None:
        before = dict(vars(owner))
        try:  # it assigns each part before it checks it, and would slowly deep-copy the shadows
            load({**state, "shadow_params": [torch.empty(0)] * len(saved)})
        except Exception:
            vars(owner).update(before)
            raise
        owner.shadow_params = loaded

    uninterrupted(commit)
