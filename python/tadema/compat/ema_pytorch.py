"""Drop-in for `ema_pytorch.EMA`."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tadema_kernels import COPY, Rate

from .._extras import needs_extra
from .._torch.modules import tree_leaves
from ..schedules import Schedule
from ._base import DropIn, extending, optional_schedule, scheduled_decay, weight_of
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
        """The decay at the present count."""
        t = self._count.read(self.step) - self.update_after_step
        if self.schedule is not None:
            return scheduled_decay(self.schedule, t)
        if t <= 1:
            return 0.0
        warmed: float = 1 - (1 + (t - 1) / self.inv_gamma) ** -self.power
        return min(max(warmed, self.min_value), self.beta)

    def update(self) -> None:
        """Counts a call, and moves the average if one is due."""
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

    if TYPE_CHECKING:

        def __init__(
            self,
            model: Any,
            ema_model: nn.Module | Callable[[], nn.Module] | None = None,
            beta: float = 0.9999,
            update_after_step: int = 100,
            update_every: int = 10,
            inv_gamma: float = 1.0,
            power: float = 2 / 3,
            min_value: float = 0.0,
            param_or_buffer_names_no_ema: Collection[str] = ...,
            ignore_names: Collection[str] = ...,
            ignore_startswith_names: Collection[str] = ...,
            include_online_model: bool = True,
            allow_different_devices: bool = False,
            use_foreach: bool = False,
            update_model_with_ema_every: int | None = None,
            update_model_with_ema_beta: float = 0.0,
            forward_method_names: tuple[str, ...] = (),
            move_ema_to_online_device: bool = False,
            coerce_dtype: bool = False,
            lazy_init_ema: bool = False,
            *,
            schedule: Schedule | float | None = None,
        ) -> None: ...

    else:

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if args or "model" in kwargs:  # a copy or a pickle passes nothing
                model = args[0] if args else kwargs.pop("model")
                if not isinstance(model, nn.Module):
                    return EMAPytree(model, *args[1:], **kwargs)
            return object.__new__(cls)

        @extending(ema_pytorch.EMA.__init__)
        def __init__(
            self,
            model: nn.Module,
            *args: Any,
            schedule: Schedule | float | None = None,
            **kwargs: Any,
        ) -> None:
            super().__init__(model, *args, **kwargs)
            self.schedule = optional_schedule(schedule)

        __new__.__signature__ = __init__.__signature__  # that of the class is read from either

    def init_ema(self, ema_model: nn.Module | None = None) -> None:
        """Makes the averaged module: `ema_model`, or else a copy of the live one."""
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
        """Overwrites the average with the live model."""
        self._copy(into_model=False)

    def copy_params_from_ema_to_model(self) -> None:
        """Overwrites the live model with the average."""
        self._copy(into_model=True)

    def update_moving_average(
        self, ma_model: nn.Module, current_model: nn.Module, current_decay: float | None = None
    ) -> None:
        """Moves the first argument towards the second, by default with the present decay."""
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

    if TYPE_CHECKING:

        def __init__(
            self,
            pytree: Any,
            ema_pytree: Any = None,
            beta: float = 0.9999,
            update_after_step: int = 100,
            update_every: int = 10,
            inv_gamma: float = 1.0,
            power: float = 2 / 3,
            min_value: float = 0.0,
            allow_different_devices: bool = False,
            coerce_dtype: bool = False,
            *,
            schedule: Schedule | float | None = None,
        ) -> None: ...

    else:

        @extending(ema_pytorch.EMAPytree.__init__)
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
        """Overwrites the average with the live tensors."""
        self._move(self.ema_pytree, self.pytree, COPY)

    def update_moving_average(
        self, ma_pytree: Any, current_pytree: Any, current_decay: float | None = None
    ) -> None:
        """Moves the first argument towards the second, by default with the present decay."""
        if not self.is_frozen:
            self._move(ma_pytree, current_pytree, self._rate(current_decay))
