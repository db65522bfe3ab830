"""Drop-in for `diffusers.training_utils.EMAModel`."""

from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tadema_kernels import Rate

from .._extras import needs_extra
from ..schedules import Schedule
from ._base import DropIn, extending, optional_schedule, refuse_capture, scheduled_decay, weight_of
from ._lists import load_list, store_live

with needs_extra("diffusers"):
    from diffusers import training_utils

__all__ = ["EMAModel"]

_requires_grad = attrgetter("requires_grad")
_NEGATED = bytes.maketrans(b"\0\1", b"\1\0")


class EMAModel(DropIn, training_utils.EMAModel):
    """diffusers' `EMAModel` with a fused update. `schedule` replaces the decay and its warm-up."""

    schedule: Schedule | None
    temp_stored_params: Any

    if TYPE_CHECKING:

        def __init__(
            self,
            parameters: Iterable[Tensor] | nn.Module,
            decay: float = 0.9999,
            min_decay: float = 0.0,
            update_after_step: int = 0,
            use_ema_warmup: bool = False,
            inv_gamma: float = 1.0,
            power: float = 2 / 3,
            foreach: bool = False,
            model_cls: Any = None,
            model_config: dict[str, Any] | None = None,
            *,
            schedule: Schedule | float | None = None,
        ) -> None: ...

    else:

        @extending(training_utils.EMAModel.__init__)
        def __init__(
            self,
            parameters: Any,
            *args: Any,
            schedule: Schedule | float | None = None,
            **kwargs: Any,
        ) -> None:
            self.schedule = optional_schedule(schedule)
            super().__init__(parameters, *args, **kwargs)

    if TYPE_CHECKING:

        @classmethod
        def from_pretrained(
            cls,
            path: Any,
            model_cls: Any,
            foreach: bool = False,
            *,
            schedule: Schedule | float | None = None,
        ) -> "EMAModel": ...

    else:

        @classmethod
        @extending(training_utils.EMAModel.from_pretrained.__func__)
        def from_pretrained(
            cls, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
        ) -> Any:
            """Reads what `save_pretrained` wrote. A schedule is not saved, so give it again."""
            ema = super().from_pretrained(*args, **kwargs)
            ema.schedule = optional_schedule(schedule)
            return ema

    def get_decay(self, optimization_step: int) -> float:
        if self.schedule is None:
            return super().get_decay(optimization_step)
        return scheduled_decay(self.schedule, optimization_step - self.update_after_step)

    def step(self, parameters: Iterable[Tensor] | nn.Module) -> None:
        """One update towards the parameters. Frozen ones are copied."""
        live = tuple(parameters.parameters() if isinstance(parameters, nn.Module) else parameters)
        try:
            frozen = bytes(map(_requires_grad, live)).translate(_NEGATED)
        except AttributeError:  # the update names the item that is no tensor
            frozen = None
        refuse_capture()
        step = self.optimization_step + 1
        decay = self.get_decay(step)
        self._list_link.update(self.shadow_params, live, Rate((weight_of(decay),), step), frozen)
        self.optimization_step = step
        self.cur_decay_value: Any = decay

    def store(self, parameters: Iterable[Tensor]) -> None:
        store_live(self, "temp_stored_params", list(parameters), super().store)

    def copy_to(self, parameters: Iterable[Tensor]) -> None:
        self._swapped = True
        self._copy_link.overwrite(parameters, self.shadow_params)

    def restore(self, parameters: Iterable[Tensor]) -> None:
        if self.temp_stored_params is None:
            raise RuntimeError("there is nothing to restore; call store() first")
        self._restore_link.overwrite(parameters, self.temp_stored_params)
        self._swapped, self.temp_stored_params = False, None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.shadow_params or state_dict.get("shadow_params") is None:
            return super().load_state_dict(state_dict)
        load_list(self, state_dict, super().load_state_dict, lambda i, saved: saved.clone())
