"""Drop-in for `torch.optim.swa_utils`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils
from torch.optim.swa_utils import SWALR, get_ema_avg_fn, get_swa_avg_fn, update_bn

from tadema_kernels.rate import COPY, Rate

from ..schedules import Constant, Schedule, Tanh, Uniform, as_schedule, is_built_in, weight_at
from ._counting import Mirror, Rates, optional_schedule
from ._pairing import Pairings, Rules
from ._update import Updater

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "get_tadema_multi_avg_fn",
    "update_bn",
]

MultiAvgFn = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | int], None]
_equal_weights = Uniform()  # whole pickled models refer to this name


class _FusedAvgFn:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._update, self._rates = Updater(owning=False), Rates()

    def _rate(self, averaged: Tensor | int | None) -> Rate:
        schedule: Any = self.schedule
        if isinstance(averaged, Tensor) and not averaged.is_cpu and is_built_in(schedule):
            t = averaged.reshape(()) + 1
            return Rate(decay=schedule(t.double()), device_step=t)
        if averaged is None and type(schedule) is Constant:  # torch's EMA ignores the count
            return self._rates.next(weight_at(schedule, 1), None)
        if averaged is None:
            raise TypeError("this averaging function needs the number of models averaged so far")
        step = int(averaged) + 1
        return self._rates.next(weight_at(schedule, step), step)

    def __call__(
        self, shadows: Sequence[Tensor], live: Sequence[Tensor], averaged: Tensor | int | None
    ) -> None:
        self._update(shadows, live, self._rate(averaged))


def get_ema_multi_avg_fn(decay: float = 0.999, *, schedule: Schedule | None = None) -> MultiAvgFn:
    """A `multi_avg_fn` with a constant decay, or with `schedule` in its place."""
    return _FusedAvgFn(Constant(decay) if schedule is None else as_schedule(schedule))


def get_swa_multi_avg_fn() -> MultiAvgFn:
    """A `multi_avg_fn` that gives every model the same weight."""
    return _FusedAvgFn(_equal_weights)


def get_tadema_multi_avg_fn(
    decay: float = 0.999, tau: float = 100, warmup: float = 9
) -> MultiAvgFn:
    """A `multi_avg_fn` with the Tanh schedule. Like the others, it also serves torch's class."""
    return _FusedAvgFn(Tanh(decay, tau, warmup))


_TORCH_EMA = {swa_utils.get_ema_multi_avg_fn().__code__, get_ema_avg_fn().__code__}
_TORCH_SWA = {swa_utils.get_swa_multi_avg_fn().__code__, get_swa_avg_fn().__code__}


def _schedule_of(function: Any) -> Schedule | None:
    """What an averaging function computes, if it is ours or torch's."""
    if isinstance(function, _FusedAvgFn):
        return function.schedule
    if function is None:
        return _equal_weights
    inner = getattr(function, "__wrapped__", None)  # inside torch.no_grad, and nothing else
    code = getattr(inner, "__code__", None)
    if code in _TORCH_EMA:
        return Constant(float(inspect.getclosurevars(inner).nonlocals["decay"]))  # type: ignore[arg-type]
    return _equal_weights if code in _TORCH_SWA else None


class AveragedModel(swa_utils.AveragedModel):
    """torch's `AveragedModel` with a fused update. `schedule` replaces the averaging function."""

    def __init__(
        self, model: nn.Module, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model, *args, **kwargs)
        self.schedule = optional_schedule(schedule)
        self._pairings, self._count = Pairings(), Mirror()
        self._recognised: tuple[Any, Schedule | None] = (None, _equal_weights)

    def _current_schedule(self) -> Schedule | None:
        if self.schedule is not None:
            return self.schedule
        function = self.avg_fn if self.multi_avg_fn is None else self.multi_avg_fn
        if function is not self._recognised[0]:
            self._recognised = (function, _schedule_of(function))
        return self._recognised[1]

    def update_parameters(self, model: nn.Module) -> None:
        schedule = self._current_schedule()
        if schedule is None:  # no kernel can run the user's own function
            super().update_parameters(model)
            torch.clear_autocast_cache()
            return
        counter = self.n_averaged
        step = self._count.read(counter) + 1
        rate = COPY if step == 1 else Rate(weight_at(schedule, step), 0, step)
        rules = Rules(copy_buffers=not self.use_buffers)
        self._pairings.of(self.module, model, rules).update_average(rate)
        self._count.write(counter, step)
