"""Drop-in for `ema_pytorch.EMA`."""

from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import COPY, Rate

from .._extras import needs_extra
from .._torch.modules import tree_leaves
from ..schedules import Schedule
from ._base import DropIn, optional_schedule, scheduled_decay, weight_of
from ._modules import Rules

with needs_extra("ema-pytorch"):
    import ema_pytorch

__all__ = ["EMA", "EMAPytree"]


class _HostClock(DropIn):
    """The original's timing, from the host's copies of `step` and `initted`."""

    step: Tensor
    initted: Tensor
    update_every: int
    update_after_step: int
    beta: float
    min_value: float
    inv_gamma: float
    power: float
    schedule: Schedule | None

    def _copy_live(self) -> None:
        raise NotImplementedError

    def _advance(self, calls: int, due: bool) -> None:
        raise NotImplementedError

    def _rate(self, decay: Any) -> Rate:
        decay = self.get_current_decay() if decay is None else decay
        return self._keyed_rate(weight_of(decay), self._count.read(self.step))

    def get_current_decay(self) -> float:
        t = self._count.read(self.step) - self.update_after_step
        if self.schedule is not None:
            return scheduled_decay(self.schedule, t)
        if t <= 1:
            return 0.0
        warmed: float = 1 - (1 + (t - 1) / self.inv_gamma) ** -self.power
        return min(max(warmed, self.min_value), self.beta)

    def update(self) -> None:
        counter, initted = self.step, self.initted
        calls = self._count.read(counter)
        due = calls % self.update_every == 0
        self._count.write(counter, calls + 1)  # first, as get_current_decay() counts this call
        try:
            if not self._started.read(initted):
                self._copy_live()
                self._started.write(initted, True)
            elif due and calls <= self.update_after_step:
                self._copy_live()
            else:
                self._advance(calls, due)
        except Exception:
            self._count.write(counter, calls)
            raise


class EMA(_HostClock, ema_pytorch.EMA):  # type: ignore[misc]
    """ema-pytorch's `EMA` with a fused update. `schedule` replaces the decay and its warm-up."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if args or "model" in kwargs:  # a copy or a pickle passes nothing
            model = args[0] if args else kwargs.pop("model")
            if not isinstance(model, nn.Module):
                return EMAPytree(model, *args[1:], **kwargs)
        return object.__new__(cls)

    def __init__(
        self, model: nn.Module, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(model, *args, **kwargs)
        self.schedule = optional_schedule(schedule)

    def init_ema(self, ema_model: nn.Module | None = None) -> None:
        self._partial = ema_model is not None
        super().init_ema(ema_model)

    def _copy_live(self) -> None:
        if self.ema_model is None:
            self.init_ema()
        self.copy_params_from_model_to_ema()

    def _advance(self, calls: int, due: bool) -> None:
        if due:
            self.update_moving_average(self.ema_model, self.model)
        period = self.update_model_with_ema_every
        if period is not None and calls % period == 0:
            self.update_model_with_ema()

    def _copy(self, into_model: bool) -> None:
        is_part = bool(self._partial or self.ignore_names or self.ignore_startswith_names)
        rules = Rules(filters=True, is_part=is_part, into_model=into_model)
        self._module_links.update_pair(self.ema_model, self.model, rules, COPY)

    def copy_params_from_model_to_ema(self) -> None:
        self._copy(into_model=False)

    def copy_params_from_ema_to_model(self) -> None:
        self._copy(into_model=True)

    def update_moving_average(
        self, ma_model: nn.Module, current_model: nn.Module, current_decay: float | None = None
    ) -> None:
        if self.is_frozen:
            return
        if self.move_ema_to_online_device:
            device = next(current_model.parameters()).device
            if next(ma_model.parameters()).device != device:
                ma_model.to(device)
        into_model = current_model is self.ema_model
        rules = Rules(
            filters=True,
            is_part=self._partial,
            into_model=into_model,
            copied=frozenset(self.param_or_buffer_names_no_ema),
            ignored=frozenset(self.ignore_names),
            ignored_prefixes=tuple(self.ignore_startswith_names),
        )
        average, model = (current_model, ma_model) if into_model else (ma_model, current_model)
        self._module_links.update_pair(average, model, rules, self._rate(current_decay))


class EMAPytree(_HostClock, ema_pytorch.EMAPytree):  # type: ignore[misc]
    """What `EMA` gives for a tensor or a nest of tensors, as the original does."""

    def __init__(
        self, pytree: Any, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(pytree, *args, **kwargs)
        self.schedule = optional_schedule(schedule)

    def _move(self, average: Any, live: Any, rate: Rate) -> None:
        shadows, tensors = (
            [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
            for tree in (average, live)
        )
        self._list_link.update(shadows, tensors, rate)

    def _copy_live(self) -> None:
        self.copy_params_from_pytree_to_ema()

    def _advance(self, calls: int, due: bool) -> None:
        if due:
            self.update_moving_average(self.ema_pytree, self.pytree)

    def copy_params_from_pytree_to_ema(self) -> None:
        self._move(self.ema_pytree, self.pytree, COPY)

    def update_moving_average(
        self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None
    ) -> None:
        if not self.is_frozen:
            self._move(ma_pytree, current_pytree, self._rate(current_decay))
