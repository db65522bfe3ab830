"""Drop-in for `timm.utils.ModelEmaV3`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tadema_kernels import COPY

from .._extras import needs_extra
from ..schedules import Schedule
from ._base import DropIn, extending, optional_schedule, refuse_capture, scheduled_decay, weight_of
from ._modules import Rules

with needs_extra("timm"):
    from timm.utils import model_ema

__all__ = ["ModelEmaV3"]

_STATE_DICT = Rules(all_buffers=False)
_BUFFERS_COPIED = Rules(copy_buffers=True)


class ModelEmaV3(DropIn, model_ema.ModelEmaV3):
    """timm's `ModelEmaV3` with a fused update. `schedule` replaces the decay and its warm-up."""

    schedule: Schedule | None
    _step: list[int | None]  # a list, since assigning to a module's attribute is slow

    if TYPE_CHECKING:

        def __init__(
            self,
            model: nn.Module,
            decay: float = 0.9999,
            min_decay: float = 0.0,
            update_after_step: int = 0,
            use_warmup: bool = False,
            warmup_gamma: float = 1.0,
            warmup_power: float = 2 / 3,
            device: torch.device | None = None,
            dtype: torch.dtype | None = None,
            stochastic_rounding: bool = True,
            stochastic_rounding_seed: int = 0,
            foreach: bool = True,
            exclude_buffers: bool = False,
            *,
            schedule: Schedule | float | None = None,
        ) -> None: ...

    else:

        @extending(model_ema.ModelEmaV3.__init__)
        def __init__(
            self,
            model: nn.Module,
            *args: Any,
            schedule: Schedule | float | None = None,
            **kwargs: Any,
        ) -> None:
            super().__init__(model, *args, **kwargs)
            self.schedule = optional_schedule(schedule)
            self._step = [None]

    def get_decay(self, step: int | None = None) -> float:
        if self.schedule is None:
            return super().get_decay(step)
        if step is None:
            raise ValueError(
                "a schedule needs update(model, step=...): timm's checkpoints hold no count, so a "
                "resumed run would warm up again and overwrite the average"
            )
        return scheduled_decay(self.schedule, step - self.update_after_step)

    def update(self, model: nn.Module, step: int | None = None) -> None:
        """One update towards `model`. A warm-up or a schedule needs the training `step`."""
        if step is not None:
            refuse_capture()
        self._step[0] = step if isinstance(step, int) else None
        super().update(model, step)

    def _apply_update(self, model: nn.Module, decay: float, rules: Rules) -> None:
        seed = getattr(self, "stochastic_rounding_seed", 0)  # only recent releases have it
        rate = self._keyed_rate(weight_of(decay), self._step[0], seed)
        self._module_links.update_pair(self.module, model, rules, rate)

    def apply_update_(self, model: nn.Module, decay: float) -> None:
        """One update of the parameters and the buffers, with this decay."""
        self._apply_update(model, decay, _STATE_DICT)

    def apply_update_no_buffers_(self, model: nn.Module, decay: float) -> None:
        """One update of the parameters, with this decay. The buffers are copied."""
        self._apply_update(model, decay, _BUFFERS_COPIED)

    def set(self, model: nn.Module) -> None:
        """Overwrites the average with `model`."""
        self._module_links.update_pair(self.module, model, _STATE_DICT, COPY)
