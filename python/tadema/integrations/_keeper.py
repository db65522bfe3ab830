"""What the callbacks share: an EMA's life beside a trainer that loads and replaces models."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import is_dtensor, whole

from .._core.claim import Claim, after_each_step
from ..ema import EMA
from ..group import EMAGroup
from ..schedules import Schedule


class Keeper:
    """Builds the EMA when it is first needed, unless the user has supplied one."""

    def __init__(self, decay: float | Schedule | EMA | None, options: Mapping[str, Any]) -> None:
        if isinstance(decay, EMAGroup):
            raise TypeError("a callback keeps one average; attach a group to the optimizer instead")
        self._supplied = isinstance(decay, EMA)
        if self._supplied and options:
            raise TypeError(f"a ready-made EMA has its own options; remove {', '.join(options)}")
        inspect.signature(EMA).bind(None, decay, **options)  # a misspelt option fails now
        self._decay: Any = None if self._supplied else decay
        self._options = dict(options)
        self._ema = decay if isinstance(decay, EMA) else None
        self._averaged: nn.Module | None = None
        self.model: nn.Module | None = None  # the one that the trainer is running
        self._optimizers: list[Any] = []
        self._claims: list[Claim] = []
        self._skips: list[Tensor | None] = []  # of each step since the last `flush`

    @property
    def _existing(self) -> EMA | None:
        return self._ema if self._supplied or self._averaged is self.model else None

    @property
    def ema(self) -> EMA:
        ema = self._existing
        if ema is None:
            if self.model is None:
                raise RuntimeError(
                    "there is no EMA yet: no trainer has shown this callback a model"
                )
            ema = self._ema = EMA(self.model, self._decay, **self._options)
            self._averaged = self.model
        return ema

    @property
    def step(self) -> int:
        return 0 if self._existing is None else self._existing.step

    def restart(self) -> None:
        """Makes the model's present weights the average, at step 0."""
        ema = self._existing
        if ema is not None:
            ema.reset()

    def release(self) -> None:
        """Frees the EMA from an earlier run's optimizer, so that this run's can own it."""
        self.unfollow()
        if self._existing is not None:
            self._existing.release()

    def begin_training(self) -> None:
        """Weights may have been loaded since an EMA that has not yet moved was built."""
        if self._existing is not None and self.ema.step == 0:
            self.restart()
        else:
            _ = self.ema

    def applied(self) -> AbstractContextManager[None]:
        """The average, once there is one. Until then it could hold untrained weights."""
        ema = self._existing
        return ema.applied() if ema is not None and ema.step else nullcontext()

    def state_dict(self, writes: bool) -> dict[str, Any]:
        """Every rank must ask, since shards are gathered: trainers save this from one rank alone.

        A rank that `writes` nothing does not keep them.
        """
        ema = self._existing
        state = ema.state_dict() if ema is not None and ema.step else {}
        shadows = state.get("shadows", {})
        for name in [name for name, shadow in shadows.items() if is_dtensor(shadow)]:
            gathered = whole(shadows.pop(name))
            if writes:
                shadows[name] = gathered.cpu()
        return state

    def follow(self, optimizers: Sequence[Any], at_once: bool) -> None:
        """Updates after each real step: `at_once`, or else at the next `flush`."""
        if self._optimizers == optimizers:
            return
        self.unfollow()
        self._optimizers = list(optimizers)
        if self.ema.attached:
            return
        if at_once and len(optimizers) == 1:
            self._claims = [self.ema.attach(optimizers[0])]
            return
        self.ema._claim = Claim(self)
        self._claims = [
            self.ema._claim,
            *(after_each_step(o, self._skips.append) for o in optimizers),
        ]

    def flush(self) -> None:
        """One update for all the real steps since the last, with no wait for a scaler."""
        skips = self._skips.copy()
        self._skips.clear()
        flags = [skip.reshape(()) != 0 for skip in skips if skip is not None]
        if skips and self._claims[0]:
            skip = torch.stack(flags).all() if len(flags) == len(skips) else None
            self.ema._engine.update(skip)

    def unfollow(self) -> None:
        for claim in self._claims:
            claim.remove()
        self._optimizers, self._claims, self._skips = [], [], []


class HasKeeper:
    """Pickles a callback's keeper as a plain dict, which follows no optimizer."""

    _KEPT = ("_supplied", "_decay", "_options", "_ema", "_averaged", "model")
    _keeper: Keeper

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_keeper": {key: vars(self._keeper)[key] for key in self._KEPT}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keeper = Keeper(None, {})
        vars(keeper).update({key: state["_keeper"][key] for key in self._KEPT})
        vars(self).update(state, _keeper=keeper)
