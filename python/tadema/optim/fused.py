"""What the fused optimizers share: all but their settings and the names of their states."""

import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tadema_kernels import Step, choice, is_capturing, rules

from .._core.claim import Claim, after_each_step
from .._core.engine import Averager, Engine
from .._torch.steps import is_asked_by_scaler, is_real_step, outside_compiler, running_wrapper
from ..ema import EMA
from ..group import EMAGroup
from .states import OptimizerStates, is_16_bit, placed_like, state_dtype

Group = dict[str, Any]
_grad, _params = attrgetter("grad"), itemgetter("params")
_CPU = torch.device("cpu")


class Fused(Optimizer):
    _rule: rules.Rule
    _keeps_step = True

    def __init__(
        self,
        *args: Any,
        ema: EMA | EMAGroup | None = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._start(ema, backend)

    def _start(self, ema: EMA | EMAGroup | None, backend: str | None) -> None:
        choice.check_name(backend)
        self._backend, self._claim = backend, Claim(self)
        self._states: OptimizerStates | None = None
        self._captured: list[Tensor] = []  # counts that a CUDA graph may still advance
        # What the states were gathered for. The first is in their guard, and is kept up to date.
        self._containers: list[Any] = []
        self._keys: list[list[str]] = []
        self._count_device = _CPU
        self.ema = ema

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler then hands over its scale and overflow flag, and need not sync.

        Lightning refuses to clip the gradients of such an optimizer, and torch's are that only with
        `fused`. So for `capturable` we tell the scaler alone, which sees if Lightning has unscaled.
        """
        options = self.defaults
        return bool(options.get("fused") or (options.get("capturable") and is_asked_by_scaler()))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, fused: bool) -> None:
        """torch's constructors assign it."""

    def _rule_settings(self, group: Group) -> tuple[list[str], tuple[Any, ...]]:
        """The keys of the rule's states, in its order, and its four settings."""
        raise NotImplementedError

    @property
    def ema(self) -> EMA | EMAGroup | None:
        """The average that each step updates. Assign None to release it."""
        return self._ema if self._claim else None

    @ema.setter
    def ema(self, ema: EMA | EMAGroup | None) -> None:
        if ema is not None and not isinstance(ema, Averager):
            raise TypeError(f"ema must be a tadema.EMA or EMAGroup, not a {type(ema).__name__}")
        if ema is not None and ema._claim is not self._claim:
            ema._refuse_if_attached(
                "give it only to the optimizer that steps last, or call ema.release() first"
            )
        self._claim.remove()
        self._ema, self._claim = ema, Claim(self)
        self._fused_ema = ema  # None once the update has to wait for a wrapper's step
        self._engine: Engine | None = None
        if ema is not None:
            ema._claim = self._claim

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ema": self.ema, "_backend": self._backend}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also the last part of `load_state_dict`."""
        super().__setstate__(state)
        if "_ema" in state:
            self._start(state["_ema"], state["_backend"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, which would cast the fp32 states of an fp16 parameter to fp16."""
        given: list[dict[str, Any]] = []  # as the user's own hooks leave it

        def restore(_: Optimizer) -> None:
            saved = given[0]
            ids = chain.from_iterable(map(_params, saved["param_groups"]))
            params = chain.from_iterable(map(_params, self.param_groups))
            for i, param in zip(ids, params, strict=True):
                if (dtype := state_dtype(param)) != param.dtype:
                    for key, value in saved["state"].get(i, {}).items():
                        if key != "step" and isinstance(value, Tensor):
                            self.state[param][key] = value.to(param.device, dtype)

        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: given.append(saved)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def add_param_group(self, param_group: Group) -> None:
        if {**self.defaults, **param_group}.get("differentiable"):
            raise ValueError(_NOT_DIFFERENTIABLE)
        if param_group.get("ema") is not None:  # ZeroRedundancyOptimizer copies keywords there
            raise ValueError(
                "ema cannot be a group's option, nor that of an optimizer inside one that shards "
                "the step, as it would miss the other ranks' updates; attach() the outer one"
            )
        super().add_param_group(param_group)

    def _gather(self, grads: tuple[Any, ...]) -> OptimizerStates:
        self._states = OptimizerStates(self, grads, self._states)
        return self._states

    def _new_engine(self, ema: Averager | None) -> Engine:
        gather = partial(Fused._gather, weakref.proxy(self))
        if ema is None:
            return Engine([], None, self._backend, gather)
        own = ema._engine
        return Engine(own.averages, own.model, self._backend or own.backend, gather)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The optimizer's update and the EMA's, in one launch a device."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_dynamo_compiling():
            outside_compiler(self._step)
        else:
            self._step()
        return loss

    def _step(self) -> None:
        keys, settings, capturable = [], [], False
        for group in self.param_groups:
            if group.get("differentiable"):
                raise ValueError(_NOT_DIFFERENTIABLE)
            own_keys, own = self._rule_settings(group)
            decoupled = group.get("decoupled_weight_decay", False)
            settings += [group["lr"], group["weight_decay"], decoupled, group["maximize"], *own]
            keys.append(own_keys)
            capturable |= bool(group.get("capturable") or group.get("fused"))
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if not isinstance(found_inf, Tensor):  # a scaler gives 0 where there was no gradient
            found_inf = None
        if capturing := is_capturing():
            _check_capturable(settings, capturable or not self._keeps_step)
        lists = list(map(_params, self.param_groups))
        self._containers[:] = self.state, *lists
        params = list(chain.from_iterable(lists))
        grads = tuple(map(_grad, params))
        if self._states is None or self._states.sharded:
            grads = tuple(map(placed_like, grads, params))

        # The counts are on the host, as long as the host can know them.
        device = params[0].device if params else _CPU
        if device != self._count_device or device == _CPU:
            if device != _CPU and not self._keeps_step:  # a graph must not freeze SGD's noise
                known = self._states
                capturable |= known.has_16_bit if known else any(map(is_16_bit, params))
            device = found_inf.device if found_inf is not None else device if capturable else _CPU
            device = device if device.type == "cuda" else _CPU  # no other has graphs or our kernels
        if self._ema is not None and not self._claim:  # the EMA has been released
            self.ema = None
        if self._fused_ema is not None and running_wrapper(self):  # it has the final weights
            self._claim.undo.append(after_each_step(self, self._fused_ema._engine.update).remove)
            self._fused_ema = self._engine = None
        if self._engine is None or keys != self._keys or device != self._count_device:
            self._engine = self._new_engine(self._fused_ema)
            self._keys, self._count_device = keys, device
        engine = self._engine if self.state or is_real_step() else self._new_engine(None)
        step = partial(Step, self._rule, settings, scale, found_inf)
        plan: Any = engine.update(found_inf, None, (grads,), step)
        if capturing:
            self._captured.append(plan.optimizer.counts)


_NOT_DIFFERENTIABLE = (
    "differentiable=True is not supported: autograd cannot see into the kernel; use torch's "
    "optimizer, and ema.attach() it"
)


def _check_capturable(settings: list[Any], counts_follow: bool) -> None:
    if not counts_follow:
        raise RuntimeError("a CUDA graph would freeze the step count; pass capturable=True")
    if any(isinstance(value, Tensor) and value.is_cpu for value in settings):
        raise RuntimeError(
            "a CUDA graph would freeze a learning rate in a CPU tensor; move it to the GPU"
        )
