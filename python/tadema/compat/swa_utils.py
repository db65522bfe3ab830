"""Drop-in for `torch.optim.swa_utils`."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils
from torch.optim.swa_utils import SWALR, get_ema_avg_fn, get_swa_avg_fn, update_bn

from tadema_kernels import COPY, Rate

from ..schedules import Constant, Schedule, Tanh, Uniform, as_schedule, is_built_in, weight_at
from ._base import DropIn, optional_schedule
from ._lists import ListLink
from ._modules import Rules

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
_RULES = {copies: Rules(copy_buffers=copies) for copies in (False, True)}


class _FusedAvgFn(DropIn):
    _list_link = cached_property(lambda self: ListLink())  # torch hands it aliases

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(get_ema_multi_avg_fn, schedule=self.schedule), (), self.__getstate__()

    def _rate(self, averaged: Tensor | int | None) -> Rate:
        schedule: Any = self.schedule
        if isinstance(averaged, Tensor) and averaged.is_cuda and is_built_in(schedule):
            t = averaged.reshape(()) + 1
            return Rate((), decay=schedule(t.double()), device_step=t)
        if averaged is None and type(schedule) is Constant:  # torch's EMA ignores the count
            return self._keyed_rate(weight_at(schedule, 1), None)
        if averaged is None:
            raise TypeError(
                "this averaging function needs the number of models averaged so far; pass it "
                "as the third argument"
            )
        step = int(averaged) + 1
        return self._keyed_rate(weight_at(schedule, step), step)

    def __call__(
        self, shadows: Sequence[Tensor], live: Sequence[Tensor], averaged: Tensor | int | None
    ) -> None:
        self._list_link.update(shadows, live, self._rate(averaged))


def get_ema_multi_avg_fn(decay: float = 0.999, *, schedule: Schedule | None = None) -> MultiAvgFn:
    """A `multi_avg_fn` with a constant decay, or with `schedule` in its place."""
    return _FusedAvgFn(Constant(decay) if schedule is None else as_schedule(schedule))


def get_swa_multi_avg_fn() -> MultiAvgFn:
    """A `multi_avg_fn` that gives every model the same weight."""
    return _FusedAvgFn(Uniform())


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
        return Uniform()
    inner = getattr(function, "__wrapped__", None)  # inside torch.no_grad, and nothing else
    code = getattr(inner, "__code__", None)
    if code in _TORCH_EMA:
        return Constant(float(inspect.getclosurevars(inner).nonlocals["decay"]))  # type: ignore[arg-type]
    return Uniform() if code in _TORCH_SWA else None


class AveragedModel(DropIn, swa_utils.AveragedModel):
    """torch's `AveragedModel` with a fused update. `schedule` replaces the averaging function."""

    def __init__(
        self,
        model: nn.Module,
        device: int | torch.device | None = None,
        avg_fn: Callable[[Tensor, Tensor, Tensor | int], Tensor] | None = None,
        multi_avg_fn: Callable[..., None] | None = None,
        use_buffers: bool = False,
        *,
        schedule: Schedule | float | None = None,
    ) -> None:
        super().__init__(model, device, avg_fn, multi_avg_fn, use_buffers)
        self.schedule = optional_schedule(schedule)
        self._recognised: tuple[Any, Schedule | None] = (None, Uniform())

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
        rate = COPY if step == 1 else Rate((weight_at(schedule, step),), step)
        self._module_links.update_pair(self.module, model, _RULES[not self.use_buffers], rate)
        self._count.write(counter, step)
