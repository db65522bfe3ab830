"""Each class is torch's own, with its arguments and state, and our `step`."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tadema_kernels import rules

from ..ema import EMA
from ..group import EMAGroup
from .fused import Fused, Group
from .saved import with_optional_steps


class SGD(Fused, torch.optim.SGD):
    """`torch.optim.SGD`, whose step also updates `ema`, in the same pass over the weights.

    `backend` names the kernel, as for `EMA`. The other arguments are torch's.
    """

    _rule = staticmethod(rules.sgd)
    _keeps_step = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        ema: EMA | EMAGroup | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            ema=ema,
            backend=backend,
        )

    def _rule_settings(self, group: Group) -> tuple[list[str], tuple[Any, ...]]:
        keys = ["momentum_buffer"] if group["momentum"] != 0 else []
        return keys, (group["momentum"], group["dampening"], group["nesterov"], 0)

    def _started(self, states: dict[Any, Any]) -> dict[Any, Any]:
        """Without the buffers that no step has reached: once loaded, they would count as begun."""
        if self._states is None or not any(group["dampening"] for group in self.param_groups):
            return states  # undamped, a buffer of zeros is as good as none
        counts, started = self._states.buffer_counts(), copy(states)
        for key, state in states.items():
            if counts.get(id(state.get("momentum_buffer")), 1) == 0:
                started[key] = {**state, "momentum_buffer": None}
        return started

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with a `step` for each 16-bit parameter, which keys its rounding."""
        saved = super().state_dict()
        return {**saved, "state": with_optional_steps(self._started(saved["state"]))}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "state": self._started(self.state)}


class RMSprop(Fused, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, whose step also updates `ema`, in the same pass over the weights.

    `backend` names the kernel, as for `EMA`. The other arguments are torch's.
    """

    _rule = staticmethod(rules.rmsprop)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        ema: EMA | EMAGroup | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            ema=ema,
            backend=backend,
        )

    def _rule_settings(self, group: Group) -> tuple[list[str], tuple[Any, ...]]:
        keys = ["square_avg", "grad_avg"] if group["centered"] else ["square_avg"]
        keys += ["momentum_buffer"] if group["momentum"] > 0 else []
        return keys, (group["alpha"], group["eps"], group["momentum"], bool(group["centered"]))


class _Adam(Fused):
    _rule = staticmethod(rules.adam)

    def _rule_settings(self, group: Group) -> tuple[list[str], tuple[Any, ...]]:
        keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
        return keys, (*group["betas"], group["eps"], 0)


class Adam(_Adam, torch.optim.Adam):
    """`torch.optim.Adam`, whose step also updates `ema`, in the same pass over the weights.

    `backend` names the kernel, as for `EMA`. The other arguments are torch's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        ema: EMA | EMAGroup | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            ema=ema,
            backend=backend,
        )


class AdamW(_Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, whose step also updates `ema`, in the same pass over the weights.

    `backend` names the kernel, as for `EMA`. The other arguments are torch's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        ema: EMA | EMAGroup | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            ema=ema,
            backend=backend,
        )
