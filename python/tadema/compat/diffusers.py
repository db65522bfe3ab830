"""Drop-in for `diffusers.training_utils.EMAModel`."""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from tadema_kernels.rate import Rate

from ..interrupts import to_the_end
from ..schedules import Schedule
from ._counting import optional_schedule, scheduled_decay, weight_of
from ._extras import needs_extra
from ._update import ReleasingUpdater, check_saved, copy_into, quick_to_copy, undone_on_error

with needs_extra("diffusers"):
    from diffusers import training_utils

__all__ = ["EMAModel"]

_requires_grad = attrgetter("requires_grad")
_NEGATED = bytes.maketrans(b"\0\1", b"\1\0")


class EMAModel(training_utils.EMAModel):
    """diffusers' `EMAModel` with a fused update. `schedule` replaces the decay and its warm-up."""

    def __init__(
        self, parameters: Any, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
    ) -> None:
        self.schedule = optional_schedule(schedule)
        self._update = ReleasingUpdater()  # first, as the original may call to()
        super().__init__(parameters, *args, **kwargs)

    @classmethod
    def from_pretrained(
        cls, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
    ) -> Any:
        ema: Any = super().from_pretrained(*args, **kwargs)
        ema.schedule = optional_schedule(schedule)
        return ema

    def get_decay(self, optimization_step: int) -> float:
        if self.schedule is None:
            return super().get_decay(optimization_step)
        return scheduled_decay(self.schedule, optimization_step - self.update_after_step)

    def step(self, parameters: Iterable[Tensor] | nn.Module) -> None:
        live = tuple(parameters.parameters() if isinstance(parameters, nn.Module) else parameters)
        try:
            frozen = bytes(map(_requires_grad, live)).translate(_NEGATED)
        except AttributeError:  # the update names the item that is no tensor
            frozen = None
        step = self.optimization_step + 1
        decay = self.get_decay(step)
        self._update(self.shadow_params, live, Rate(weight_of(decay), 0, step), copied=frozen)
        self.optimization_step = step
        self.cur_decay_value: Any = decay

    def to(self, *args: Any, **kwargs: Any) -> None:
        self._update.release()  # or the old shadows would stay on their device
        super().to(*args, **kwargs)

    def pin_memory(self) -> None:
        self._update.release()
        super().pin_memory()

    def copy_to(self, parameters: Iterable[Tensor]) -> None:
        to_the_end(partial(copy_into, list(parameters), self.shadow_params, "the average"))

    def restore(self, parameters: Iterable[Tensor]) -> None:
        if self.temp_stored_params is None:
            raise RuntimeError("there is nothing to restore; call store() first")
        to_the_end(partial(copy_into, list(parameters), self.temp_stored_params, "the stored copy"))
        self.temp_stored_params: Any = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.shadow_params and state_dict.get("shadow_params") is not None:
            check_saved(state_dict["shadow_params"], self.shadow_params)
        to_the_end(partial(self._load, state_dict))

    def _load(self, state_dict: dict[str, Any]) -> None:
        with undone_on_error(self):
            super().load_state_dict(quick_to_copy(state_dict))
        self._update = ReleasingUpdater()  # the new shadows may be laid out differently
