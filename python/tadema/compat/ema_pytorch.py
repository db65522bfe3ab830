"""Drop-in for `ema_pytorch.EMA`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tadema_kernels.rate import COPY, Rate

from ..inventory import Entry, Inventory
from ..schedules import Schedule
from ._counting import Mirror, Rates, optional_schedule, scheduled_decay, weight_of
from ._extras import needs_extra
from ._pairing import Pairings, Rules
from ._update import Updater

with needs_extra("ema-pytorch"):
    import ema_pytorch

__all__ = ["EMA", "EMAPytree"]


@dataclass(frozen=True)
class _Names(Rules):
    """The original's filters, which use the names that torch gives the averaged module."""

    partial: bool = False  # the user supplied the average, perhaps of only a part of the model
    copied: frozenset[str] = frozenset()
    ignored: frozenset[str] = frozenset()
    ignored_prefixes: frozenset[str] = frozenset()

    def _takes_integers(self) -> bool:
        return True

    def _ignores(self, name: str) -> bool:
        return name in self.ignored or name.startswith(tuple(self.ignored_prefixes))

    def chooser(self, average: nn.Module) -> Callable[[Entry, Tensor], bool | None]:
        named = chain(average.named_buffers(), average.named_parameters())
        names = {id(tensor): name for name, tensor in named}
        saved = set(map(id, Inventory(average).tensors)) if self._takes_integers() else set()

        def choose(entry: Entry, tensor: Tensor) -> bool | None:
            name = names[id(tensor)]
            if self._ignores(name):
                return None
            if not (tensor.is_floating_point() or tensor.is_complex() or id(tensor) in saved):
                return None  # an integer cache, which each module keeps for itself
            return entry.is_exact or name in self.copied

        return choose

    def tolerates(self, extra: Entry) -> bool:
        return self.partial or extra.is_buffer or self._ignores(extra.names[0])


class _IntoModel(_Names):
    """The live model's counters must not be set back to the average's older copies."""

    def _takes_integers(self) -> bool:
        return False


class _HostClock:
    """The original's timing, from the host's copies of `step` and `initted`."""

    step: Tensor
    initted: Tensor
    update_every: int
    update_after_step: int
    beta: float
    min_value: float
    inv_gamma: float
    power: float

    def _start_clock(self, schedule: Schedule | float | None) -> None:
        self.schedule = optional_schedule(schedule)
        self._steps, self._started, self._rates = Mirror(), Mirror(), Rates()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rates = Rates()  # steps that come again after a load must round as they did
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[misc]

    def _copy_live(self) -> None:
        raise NotImplementedError

    def _advance(self, calls: int, due: bool) -> None:
        raise NotImplementedError

    def _rate(self, decay: Any) -> Rate:
        decay = self.get_current_decay() if decay is None else decay
        return self._rates.next(weight_of(decay), self._steps.read(self.step))

    def get_current_decay(self) -> float:
        t = self._steps.read(self.step) - self.update_after_step
        if self.schedule is not None:
            return scheduled_decay(self.schedule, t)
        if t <= 1:
            return 0.0
        warmed: float = 1 - (1 + (t - 1) / self.inv_gamma) ** -self.power
        return min(max(warmed, self.min_value), self.beta)

    def update(self) -> None:
        counter, initted = self.step, self.initted
        calls = self._steps.read(counter)
        due = calls % self.update_every == 0
        self._steps.write(counter, calls + 1)  # first, as get_current_decay() counts this call
        try:
            if not self._started.read(initted):
                self._copy_live()
                self._started.write(initted, True)
            elif due and calls <= self.update_after_step:
                self._copy_live()
            else:
                self._advance(calls, due)
        except Exception:
            self._steps.write(counter, calls)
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
        self._start_clock(schedule)
        self._pairings = Pairings()

    def init_ema(self, ema_model: nn.Module | None = None) -> None:
        self._partial = ema_model is not None
        super().init_ema(ema_model)

    def _filters(self, kind: type[_Names]) -> _Names:
        return kind(
            partial=self._partial,
            copied=frozenset(self.param_or_buffer_names_no_ema),
            ignored=frozenset(self.ignore_names),
            ignored_prefixes=frozenset(self.ignore_startswith_names),
        )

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

    def copy_params_from_model_to_ema(self) -> None:
        rules = _Names(partial=self._partial or self._ignores_some())
        self._pairings.of(self.ema_model, self.model, rules).update_average(COPY)

    def copy_params_from_ema_to_model(self) -> None:
        rules = _IntoModel(partial=self._partial or self._ignores_some())
        self._pairings.of(self.ema_model, self.model, rules).update_model(COPY)

    def _ignores_some(self) -> bool:
        return bool(self.ignore_names or self.ignore_startswith_names)

    def update_moving_average(
        self, ma_model: nn.Module, current_model: nn.Module, current_decay: float | None = None
    ) -> None:
        if self.is_frozen:
            return
        if self.move_ema_to_online_device:
            device = next(current_model.parameters()).device
            if next(ma_model.parameters()).device != device:
                ma_model.to(device)
        if current_model is self.ema_model:
            pairing = self._pairings.of(current_model, ma_model, self._filters(_IntoModel))
            pairing.update_model(self._rate(current_decay))
        else:
            pairing = self._pairings.of(ma_model, current_model, self._filters(_Names))
            pairing.update_average(self._rate(current_decay))


class EMAPytree(_HostClock, ema_pytorch.EMAPytree):  # type: ignore[misc]
    """What `EMA` gives for a tensor or a nest of tensors, as the original does."""

    def __init__(
        self, pytree: Any, *args: Any, schedule: Schedule | float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(pytree, *args, **kwargs)
        self._start_clock(schedule)
        self._update = Updater()

    def _move(self, average: Any, live: Any, rate: Rate) -> None:
        shadows, tensors = (
            [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
            for tree in (average, live)
        )
        self._update(shadows, tensors, rate)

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
