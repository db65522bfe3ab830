"""Each class is torch's own, with its arguments and state, and our `step`."""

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
