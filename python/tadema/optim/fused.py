"""What the fused optimizers share: all but their settings and the names of their states."""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tadema_kernels.capture import is_capturing
from tadema_kernels.lists import Column, Tensors
from tadema_kernels.rules import Rule
from tadema_kernels.step import Step

from ..driven import Owner, outside_compiler
from ..ema import EMA
from ..group import EMAGroup
from ..joint import JointUpdate
from ..step_hook import is_dummy_step, is_observed
from .roster import Roster, all_params

Group = dict[str, Any]
_grad = attrgetter("grad")
_CPU = torch.device("cpu")


class Fused(Optimizer):
    _rule: Rule
    _keeps_step = True

    def __init__(
        self,
        *args: Any,
        ema: EMA | EMAGroup | None = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # A GradScaler then hands over its scale and overflow flag, and need not sync. As in torch,
        # that is asked for, since Lightning refuses to clip the gradients of such an optimizer.
        self._step_supports_amp_scaling = _counts_on_device(self.defaults)
        self._backend = backend
        self._roster: Roster | None = None
        self._captured: list[Roster] = []  # a CUDA graph may still advance their counts
        self._claim = Owner(None)
        self.ema = ema

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper costs a third of a small step, so it runs only where it has a use."""
        with_hooks = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            observed = args or kwargs or is_observed(self)  # a closure may register a hook
            return (with_hooks if observed else func)(self, *args, **kwargs)

        return step

    def _state_keys(self, group: Group) -> list[str]:
        """In the order of the rule's states."""
        raise NotImplementedError

    def _own_settings(self, group: Group) -> tuple[Any, ...]:
        """The rule's four."""
        raise NotImplementedError

    @property
    def ema(self) -> EMA | EMAGroup | None:
        """The average that each step updates. Assign None to release it."""
        return self._ema if self._claim else None

    @ema.setter
    def ema(self, ema: EMA | EMAGroup | None) -> None:
        if ema is not None and not isinstance(ema, EMA | EMAGroup):
            raise TypeError(f"ema must be a tadema.EMA or EMAGroup, not a {type(ema).__name__}")
        if ema is not None and ema._owner is not self._claim:
            ema._refuse_if_attached(
                "give it only to the optimizer that steps last, or call ema.release() first"
            )
        members = [ema] if isinstance(ema, EMA) else list(ema or ())
        self._joint = JointUpdate(members, self._backend or (ema._backend if ema else None))
        self._claim.release()
        self._ema, self._claim = ema, Owner(self)
        if ema is not None:
            ema._owner = self._claim

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ema": self.ema, "_backend": self._backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also the last part of `load_state_dict`."""
        super().__setstate__(state)
        self._roster = None
        if "_ema" in state:
            self._claim, self._captured = Owner(None), []
            self.ema = state["_ema"]

    def add_param_group(self, param_group: Group) -> None:
        _refuse_differentiable({**self.defaults, **param_group})
        if param_group.get("ema") is not None:  # ZeroRedundancyOptimizer copies keywords there
            raise ValueError(
                "ema cannot be a group's option, nor that of an optimizer inside one that shards "
                "the step, as it would miss the other ranks' updates; attach() the outer one"
            )
        super().add_param_group(param_group)

    def _settings(self, group: Group) -> tuple[Any, ...]:
        _refuse_differentiable(group)
        decoupled = group.get("decoupled_weight_decay", False)
        common = (group["lr"], group["weight_decay"], decoupled, group["maximize"])
        return *common, *self._own_settings(group)

    def _count_device(self, params: Tensors, found_inf: Tensor | None) -> torch.device:
        """The counts are on the host, as long as the host can know them."""
        home = params[0].device if params else _CPU
        if self._roster is not None and self._roster.counts.device == home != _CPU:
            return home
        capturable = any(map(_counts_on_device, self.param_groups))
        if is_capturing() and self._keeps_step and not capturable:
            raise RuntimeError("a CUDA graph would freeze the step count; pass capturable=True")
        if found_inf is not None:
            return found_inf.device
        return home if capturable else _CPU

    def _current_roster(self, params: Tensors, grads: Column, found_inf: Tensor | None) -> Roster:
        keys = [self._state_keys(group) for group in self.param_groups]
        device, roster = self._count_device(params, found_inf), self._roster
        if (
            roster is None
            or not roster.covers(grads)
            or roster.keys != keys
            or roster.counts.device != device
            or not roster.holds(self, params)
            or (self._joint.had_leftovers and not roster.stepped.states_fit())
        ):
            roster = self._roster = Roster(self, grads, keys, self._keeps_step, device, roster)
        return roster

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The optimizer's update and the EMA's, in one launch a device."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            outside_compiler(self._step)
        else:
            self._step()
        return loss

    def _step(self) -> None:
        groups = [self._settings(group) for group in self.param_groups]
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if not isinstance(found_inf, Tensor):  # a scaler gives 0 where there was no gradient
            found_inf = None
        if self._ema is not None and not self._claim:  # the EMA has been released
            self.ema = None
        joint = self._joint
        if self._ema is not None and not self.state and is_dummy_step():
            joint = JointUpdate([], self._backend)
        params = all_params(self)
        grads = tuple(map(_grad, params))
        roster = self._current_roster(params, grads, found_inf)
        if is_capturing():
            _refuse_host_tensors(groups)
            self._captured.append(roster)
        if not roster.stepped.params:
            joint.run(found_inf)
            return
        grads = roster.gradients(grads)
        step = Step(self._rule, groups, roster.counts, scale, found_inf)
        if joint.run(found_inf, None, roster.stepped, grads, step):
            roster.advance(grads, found_inf)
        else:
            self._step()  # `_current_roster` now sees the leftovers, and lays the states out anew


def _refuse_host_tensors(groups: list[tuple[Any, ...]]) -> None:
    if any(isinstance(value, Tensor) and value.is_cpu for group in groups for value in group):
        raise RuntimeError("a CUDA graph would freeze a learning rate in a CPU tensor; move it")


def _counts_on_device(group: Group) -> bool:
    return bool(group.get("capturable") or group.get("fused"))


def _refuse_differentiable(group: Group) -> None:
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True is not supported: autograd cannot see into the kernel"
        )
