"""Each class is torch's own, with its arguments and state, and our `step`."""

from copy import copy
from typing import Any

import torch

from tadema_kernels import rules

from .fused import Fused, Group


class SGD(Fused, torch.optim.SGD):
    """`torch.optim.SGD`, with the further keywords `ema` and `backend`."""

    _rule = staticmethod(rules.sgd)
    _keeps_step = False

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
        saved = super().state_dict()
        return {**saved, "state": self._started(saved["state"])}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "state": self._started(self.state)}


class RMSprop(Fused, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, with the further keywords `ema` and `backend`."""

    _rule = staticmethod(rules.rmsprop)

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
    """`torch.optim.Adam`, with the further keywords `ema` and `backend`."""


class AdamW(_Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the further keywords `ema` and `backend`."""
