"""Drop-in for `torch_ema.ExponentialMovingAverage`."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import Rate

from .._extras import needs_extra
from .._weights.interrupts import Action, Swap
from ..schedules import Adaptive, Schedule, weight_at
from ._base import DropIn, optional_schedule, refuse_capture, weight_of
from ._lists import load_list, store_live

with needs_extra("torch-ema"):
    import torch_ema

__all__ = ["ExponentialMovingAverage"]

Parameters = Iterable[Tensor] | None
_warm_up = lru_cache(maxsize=16)(Adaptive)  # checking the decay would add half to a small update


class ExponentialMovingAverage(DropIn, torch_ema.ExponentialMovingAverage):  # type: ignore[misc]
    """torch-ema's class with a fused update. `schedule` replaces the decay and its warm-up."""

    num_updates: int | None
    shadow_params: list[Tensor]
    collected_params: list[Tensor] | None

    def __init__(
        self,
        parameters: Iterable[Tensor],
        decay: float,
        use_num_updates: bool = True,
        *,
        schedule: Schedule | float | None = None,
    ) -> None:
        super().__init__(parameters, decay, use_num_updates)
        self.schedule = optional_schedule(schedule)
        self._require_count(self.num_updates)
        self._applied = False

    def _require_count(self, count: int | None) -> None:
        if count is None and self.schedule is not None:
            raise ValueError(
                "a schedule needs the count of updates, which use_num_updates=False does not keep; "
                "leave out one of the two"
            )

    def _refuse_if_applied(self, action: str) -> None:
        if self._applied:
            raise RuntimeError(
                f"{action} inside average_parameters() is refused: the model holds the average; "
                "move it after the block"
            )

    def update(self, parameters: Parameters = None) -> None:
        self._refuse_if_applied("update()")
        self._require_count(self.num_updates)
        live = self._get_parameters(parameters)
        if self.num_updates is None:
            rate = self._keyed_rate(weight_of(self.decay), None)
            return self._list_link.update(self.shadow_params, live, rate)
        refuse_capture()
        step = self.num_updates + 1
        schedule = _warm_up(float(self.decay)) if self.schedule is None else self.schedule
        self._list_link.update(self.shadow_params, live, Rate((weight_at(schedule, step),), step))
        self.num_updates = step

    def store(self, parameters: Parameters = None) -> None:
        store_live(self, "collected_params", self._get_parameters(parameters), super().store)

    def copy_to(self, parameters: Parameters = None) -> None:
        self._swapped = True
        self._copy_link.overwrite(self._get_parameters(parameters), self.shadow_params)

    def restore(self, parameters: Parameters = None) -> None:
        if self.collected_params is None:
            raise RuntimeError("there is nothing to restore; call store() first")
        self._restore_link.overwrite(self._get_parameters(parameters), self.collected_params)
        self._swapped = False

    def average_parameters(self, parameters: Parameters = None) -> Swap:
        return Swap(partial(self._prepare_swap, parameters))

    def _prepare_swap(self, parameters: Parameters) -> tuple[Action, Action]:
        live = self._get_parameters(parameters)
        nested, outer = self._applied, self.collected_params if self._applied else None
        with torch.no_grad():
            super().store(live)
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
        self._require_count(state_dict["num_updates"])
        load_list(self, state_dict, super().load_state_dict, self._loaded)

    def _loaded(self, i: int, saved: Tensor) -> Tensor:
        """Placed as the original does, but that would round an fp32 average of a bf16 model."""
        param, old = self._params_refs[i](), self.shadow_params[i]
        like = saved if param is None else param
        return saved.to(
            like.device, (old if old.itemsize > like.itemsize else like).dtype, copy=True
        )
