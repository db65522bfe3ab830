"""Several averages of one model, updated in one pass over its weights."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from tadema_kernels import MAX_SHADOWS

from ._core.claim import Claim
from ._core.clock import Every
from ._core.engine import Averager, Engine
from ._core.memory import Device
from ._core.settings import ONE, ZERO, timing_property
from ._model.selection import Include
from ._model.tensors import Model, ModelLink
from ._weights import checkpoint
from ._weights.interrupts import uninterrupted
from .ema import EMA
from .schedules import Schedule


class EMAGroup(Averager):
    """One average for each decay or schedule. `group[i]` is an EMA, to evaluate, export or save.

    The options are those of `EMA`, less `target` and `sync_every`, which need a single average.
    """

    def __init__(
        self,
        model: Model,
        decays: Iterable[float | Schedule],
        *,
        dtype: torch.dtype | None = None,
        buffers: str = "average",
        include: Include = None,
        exclude: Include = None,
        trainable_only: bool | None = None,
        start_after: int = ZERO,
        every: Every = ONE,
        backend: str | None = None,
        device: Device = None,
        shard: Any = False,
        background: bool | None = None,
    ) -> None:
        options: dict[str, Any] = {"dtype": dtype, "buffers": buffers, "backend": backend}
        options |= {"include": include, "exclude": exclude}
        options |= {"trainable_only": trainable_only, "start_after": start_after, "every": every}
        options |= {"device": device, "shard": shard, "background": background}
        if not isinstance(decays, Iterable):
            raise TypeError(f"decays must be a list of decays or schedules, not {decays!r}")
        decays = list(decays)
        if not 1 <= len(decays) <= MAX_SHADOWS:
            raise ValueError(f"a group has 1 to {MAX_SHADOWS} averages, not {len(decays)}")
        shared: Any = ModelLink(model)  # so that the model is walked once
        self.__setstate__({"members": [EMA(shared, decay, **options) for decay in decays]})

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self._members, "attributes": self._attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._members: list[EMA] = state["members"]
        vars(self).update(state.get("attributes", {}))
        for member in self:
            member._claim = Claim(self)

    @cached_property
    def _engine(self) -> Engine:  # type: ignore[override]
        first = self[0]._engine
        return Engine([member._average for member in self], first.model, first.backend)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, i: int) -> EMA:
        return self._members[i]

    def __iter__(self) -> Iterator[EMA]:
        return iter(self._members)

    def __repr__(self) -> str:
        return f"EMAGroup({[member.schedule for member in self]}, step={self.step})"

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self[0].step

    @step.setter
    def step(self, step: int) -> None:
        for member in self:
            member.step = step

    start_after = timing_property("start_after", "That of the first member; it is assigned to all.")
    every = timing_property("every", "That of the first member; it is assigned to all.")

    def reset(self, keep: bool = False) -> None:
        """As `EMA.reset`, for every member."""
        uninterrupted(*[member._prepare_reset(keep) for member in self])

    def state_dict(self) -> dict[str, Any]:
        """The members' checkpoints. Its tensors are theirs, and not copies."""
        return checkpoint.encode_group([member.state_dict() for member in self])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores every member, or raises and changes none."""
        states = checkpoint.decode_group(state_dict, len(self))
        uninterrupted(*map(EMA._prepare_load, self, states))
