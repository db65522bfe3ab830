"""The base of both callbacks: their settings, what they log, and how they are pickled."""

import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from .._core.clock import Every
from .._core.memory import Device
from .._core.settings import ONE, ZERO
from .._model.selection import Include
from ..ema import EMA
from ..schedules import Schedule
from ._keeper import TIMING, Keeper

LIVE = "_live"  # ends the name of a metric of the live weights
_SETTINGS = ("decay", "schedule", *TIMING)
_PICKLED = ("_supplied", "_decay", "_options", "_ema", "_averaged", "model", "_fingerprint")
_SET_BY_LIGHTNING = ("log", "log_dict")


def keepers_of(callbacks: Iterable[object]) -> list[Keeper]:
    return [callback._keeper for callback in callbacks if isinstance(callback, BaseCallback)]


def same_random_numbers() -> AbstractContextManager[Any]:
    """An extra evaluation must not change the batches or the dropout of the training after it."""
    return torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    )


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options of `EMA` that differ from its defaults, or are a number in place of `Unsaid`."""
    options = [p for p in inspect.signature(EMA).parameters.values() if p.kind is p.KEYWORD_ONLY]
    return {
        option.name: value
        for option in options
        if type(value := arguments[option.name]) is not type(option.default)
        or value != option.default
    }


def evaluates_live(callbacks: Iterable[object]) -> bool:
    return any(isinstance(c, BaseCallback) and c._evaluates_live for c in callbacks)


class BaseCallback:
    _logs, _evaluates_live = True, False  # also for a pickle from before these options

    def __init__(
        self,
        decay: float | Schedule | EMA | None = None,
        *,
        log_stats: bool = True,
        evaluate_live: bool = False,
        dtype: torch.dtype | None = None,
        buffers: str = "average",
        include: Include = None,
        exclude: Include = None,
        trainable_only: bool | None = None,
        start_after: int = ZERO,
        every: Every = ONE,
        target: nn.Module | None = None,
        sync_every: int | None = None,
        backend: str | None = None,
        device: Device = None,
        shard: Any = False,
        background: bool | None = None,
    ) -> None:
        """The options from `dtype` on are those of `tadema.EMA`.

        Args:
            decay: As for `tadema.EMA`; or a ready-made EMA, which has its own options.
            log_stats: Log `ema_decay` and `ema_distance` whenever the trainer logs a step.
            evaluate_live: Evaluate the live weights too, which doubles an evaluation's time. The
                names of their metrics end in `_live`.
        """
        self._keeper = Keeper(decay, _given(locals()))
        self._logs, self._evaluates_live = log_stats, evaluate_live

    def _stats(self, callbacks: Iterable[object]) -> dict[str, Any]:
        """What to log, among a trainer's `callbacks`. Every rank must ask."""
        ema = self._keeper.ema
        if not self._logs or (decay := ema.last_decay) is None:
            return {}
        place = keepers_of(callbacks).index(self._keeper)
        prefix = f"ema{place + 1}" if place else "ema"
        return {f"{prefix}_decay": decay, f"{prefix}_distance": ema.distance()}

    def __getattr__(self, name: str) -> Any:
        if name in _SETTINGS:
            return self._keeper.setting(name)
        return object.__getattribute__(self, name)  # raises the usual error

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting goes to the EMA. A subclass may have attributes of its own."""
        if name in _SETTINGS and "_keeper" in vars(self):
            return self._keeper.assign(name, value)
        is_known = name.startswith("_") or name in _SET_BY_LIGHTNING or hasattr(type(self), name)
        if not is_known and BaseCallback in type(self).__bases__:
            raise AttributeError(
                f"assigning {name!r} would have no effect: a callback's settings are "
                f"{', '.join(_SETTINGS)}. Give other options to EMACallback()"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """The keeper becomes a plain dict, which follows no optimizer."""
        return {**vars(self), "_keeper": {key: vars(self._keeper)[key] for key in _PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keeper = Keeper(None, {})
        vars(keeper).update({key: state["_keeper"].get(key) for key in _PICKLED})
        vars(self).update(state, _keeper=keeper)
