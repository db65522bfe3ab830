"""Drop-in for `torch_ema.ExponentialMovingAverage`."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tadema_kernels.rate import Rate

from ..interrupts import Action, Swap, to_the_end
from ..schedules import Adaptive, Schedule, weight_at
from ._counting import Rates, optional_schedule, weight_of
from ._extras import needs_extra
from ._update import Updater, check_saved, copy_into, quick_to_copy, undone_on_error

with needs_extra("torch-ema"):
    import torch_ema

__all__ = ["ExponentialMovingAverage"]

Parameters = Iterable[Tensor] | None
_warm_up = lru_cache(maxsize=16)(Adaptive)  # checking the decay would add half to a small update


class ExponentialMovingAverage(torch_ema.ExponentialMovingAverage):  # type: ignore[misc]
    """torch-ema's class with a fused update. `schedule` replaces the decay and its warm-up."""

    num_updates: int | None
    shadow_params: list[Tensor]
    collected_params: list[Tensor] | None

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *args: Any,
        schedule: Schedule | float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(parameters, *args, **kwargs)
        self.schedule = optional_schedule(schedule)
        self._require_count(self.num_updates)
        self._update, self._rates = Updater(), Rates()
        self._applied = False

    def _require_count(self, count: int | None) -> None:
        if count is None and self.schedule is not None:
            raise ValueError(
                "a schedule needs the count of updates, which use_num_updates=False does not keep"
            )

    def _refuse_if_applied(self, action: str) -> None:
        if self._applied:
            raise RuntimeError(
                f"{action} inside average_parameters() is refused: the model holds the average"
            )

    def update(self, parameters: Parameters = None) -> None:
        self._refuse_if_applied("update()")
        self._require_count(self.num_updates)
        live = self._get_parameters(parameters)
        if self.num_updates is None:
            self._update(self.shadow_params, live, self._rates.next(weight_of(self.decay), None))
            return
        step = self.num_updates + 1
        schedule = _warm_up(float(self.decay)) if self.schedule is None else self.schedule
        self._update(self.shadow_params, live, Rate(weight_at(schedule, step), 0, step))
        self.num_updates = step

    def copy_to(self, parameters: Parameters = None) -> None:
        live = self._get_parameters(parameters)
        to_the_end(partial(copy_into, live, self.shadow_params, "the average"))

    def restore(self, parameters: Parameters = None) -> None:
        if self.collected_params is None:
            raise RuntimeError("there is nothing to restore; call store() first")
        live = self._get_parameters(parameters)
        to_the_end(partial(copy_into, live, self.collected_params, "the stored copy"))

    def average_parameters(self, parameters: Parameters = None) -> Swap:
        return Swap(partial(self._prepare_swap, parameters))

    def _prepare_swap(self, parameters: Parameters) -> tuple[Action, Action]:
        live = self._get_parameters(parameters)
        nested, outer = self._applied, self.collected_params if self._applied else None
        with torch.no_grad():
            self.store(live)
        # Held here, since a store() or a load inside the block replaces the attribute.
        stored: Any = self.collected_params

        def enter() -> None:
            self.copy_to(live)
            self._applied = True

        def leave() -> None:
            self._applied, self.collected_params = nested, stored
            self.restore(live)
            if nested:
                self.collected_params = outer

        return enter, leave

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_saved(state_dict["shadow_params"], self.shadow_params)
        self._require_count(state_dict["num_updates"])
        to_the_end(partial(self._load, state_dict, self.shadow_params))

    def _load(self, state_dict: dict[str, Any], before: list[Tensor]) -> None:
        saved = state_dict["shadow_params"]
        with undone_on_error(self):
            super().load_state_dict(quick_to_copy(state_dict))
        # The original casts to the model's dtype, which would round an fp32 average of bf16.
        for i, (old, new) in enumerate(zip(before, self.shadow_params, strict=True)):
            if old.itemsize > new.itemsize:
                self.shadow_params[i] = saved[i].detach().to(new.device, old.dtype, copy=True)
        self._update = Updater()  # the new shadows may be laid out differently
