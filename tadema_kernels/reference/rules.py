"""The optimizers' rules in plain PyTorch. csrc/optimizers.h has the same ones, and says more.

Each takes the gradient, the states, its own four settings, the count of this step, and the relative
error of a stored state, or 0 if that is negligible. It replaces the states in their list, and
returns what the learning rate multiplies.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..scalars import Scalar, where

Rule = Callable[[Tensor, list[Tensor], Sequence[Scalar], Scalar, float], Tensor]


def _lerp(mean: Tensor, grad: Tensor, decay: Scalar) -> Tensor:
    factor = where(decay > 0.5, 1 - decay, -decay)
    moved: Tensor = where(decay > 0.5, mean, grad) + factor * (grad - mean)
    return moved


def sgd(
    grad: Tensor, states: list[Tensor], own: Sequence[Scalar], count: Scalar, resolution: float
) -> Tensor:
    momentum, dampening, nesterov, _ = own
    if not states:
        return grad
    states[0] = momentum * states[0] + where(count == 1, grad, (1 - dampening) * grad)
    return grad + momentum * states[0] if nesterov else states[0]


def rmsprop(
    grad: Tensor, states: list[Tensor], own: Sequence[Scalar], count: Scalar, resolution: float
) -> Tensor:
    alpha, eps, momentum, centered = own
    variance = states[0] = alpha * states[0] + (1 - alpha) * grad * grad
    if centered:
        states[1] = _lerp(states[1], grad, alpha)
        variance = variance - states[1] * states[1]
        if resolution:
            variance = torch.maximum(variance, resolution * states[0])
    scaled: Tensor = grad / (variance.sqrt() + eps)
    if len(states) == 1 + centered:
        return scaled
    states[-1] = momentum * states[-1] + scaled
    return states[-1]


def adam(
    grad: Tensor, states: list[Tensor], own: Sequence[Scalar], count: Scalar, resolution: float
) -> Tensor:
    beta1, beta2, eps, _ = own
    states[0] = _lerp(states[0], grad, beta1)
    states[1] = beta2 * states[1] + (1 - beta2) * grad * grad
    if len(states) == 3:
        states[2] = torch.maximum(states[2], states[1])
    unbias1, unbias2 = 1 / (1 - beta1**count), (1 - beta2**count) ** -0.5
    direction: Tensor = unbias1 * states[0] / (states[-1].sqrt() * unbias2 + eps)
    return direction


NUMBERS: dict[Rule, int] = {sgd: 1, rmsprop: 2, adam: 3}  # as the kernels know them
