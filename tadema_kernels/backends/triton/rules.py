# mypy: ignore-errors
# Triton reads annotations as instructions to its compiler, so the kernels carry only its own.
"""The optimizers' rules: csrc/optimizers.h in Triton.

A rule is two functions. The first runs once a row, and does all the fp64 arithmetic: it turns a
pointer to the rule's own settings, and the count of this step, into constants of the type `real`.
The second takes the gradient, a tuple of states, and those constants, and returns what the learning
rate multiplies. It stores each state as soon as it can, which frees registers for the division.
"""

import triton
import triton.language as tl

from .element import BFLOAT16, divide, root, round_stochastically


@triton.jit
def store(places, i: tl.constexpr, value, STORED: tl.constexpr):
    pointers, mask, noise = places
    if STORED >= BFLOAT16:
        value = round_stochastically(value, STORED, noise)
    tl.store(pointers[i], value, mask)


@triton.jit
def _lerp(mean, grad, from_mean, factor):
    return tl.where(from_mean, mean, grad) + factor * (grad - mean)


@triton.jit
def sgd_constants(own, count, real: tl.constexpr):
    gain = tl.where(count == 1, 1.0, 1 - tl.load(own + 1))
    return tl.load(own).to(real), gain.to(real), tl.load(own + 2).to(real) != 0


@triton.jit
def sgd(grad, states, constants, places, STORED: tl.constexpr):
    momentum, gain, nesterov = constants
    if len(states) == 1:
        buffer = momentum * states[0] + gain * grad
        store(places, 0, buffer, STORED)
        grad = tl.where(nesterov, grad + momentum * buffer, buffer)
    return grad


@triton.jit
def rmsprop_constants(own, count, real: tl.constexpr):
    alpha, eps, momentum = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    centered = tl.load(own + 3).to(real) != 0
    return alpha.to(real), (1 - alpha).to(real), eps.to(real), momentum.to(real), centered


@triton.jit
def rmsprop(grad, states, constants, places, STORED: tl.constexpr):
    """The states are the mean square, the mean if centered, and the momentum buffer if any."""
    alpha, gain, eps, momentum, centered = constants
    variance = alpha * states[0] + gain * grad * grad
    store(places, 0, variance, STORED)
    if len(states) > 1:
        if centered:
            mean = _lerp(states[1], grad, alpha > 0.5, tl.where(alpha > 0.5, gain, -alpha))
            store(places, 1, mean, STORED)
            least = 2.0**-7 * variance
            variance -= mean * mean
            if STORED == BFLOAT16:
                variance = tl.where(variance < least, least, variance)
    direction = divide(grad, root(variance) + eps)
    if len(states) > 1:
        if ~centered | (len(states) == 3):
            direction = momentum * states[len(states) - 1] + direction
            store(places, len(states) - 1, direction, STORED)
    return direction


@triton.jit
def _power(base, count):
    """By squaring. `exp` and `log` would take more fp64 instructions, and far more registers."""
    result, bits = tl.full((), 1, tl.float64), count.to(tl.int64)
    while bits > 0:
        result = tl.where(bits & 1 != 0, result * base, result)
        base, bits = base * base, bits >> 1
    return result


@triton.jit
def adam_constants(own, count, real: tl.constexpr):
    beta1, beta2, eps = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    unbias1 = (1 / (1 - _power(beta1, count))).to(real)
    unbias2 = (1 / tl.sqrt(1 - _power(beta2, count))).to(real)
    factor1, gain2 = tl.where(beta1 > 0.5, 1 - beta1, -beta1).to(real), (1 - beta2).to(real)
    return factor1, beta2.to(real), gain2, eps.to(real), unbias1, unbias2


@triton.jit
def adam(grad, states, constants, places, STORED: tl.constexpr):
    """The states are the mean, the mean square and, for AMSGrad, its maximum so far."""
    factor1, beta2, gain2, eps, unbias1, unbias2 = constants
    mean = _lerp(states[0], grad, factor1 > 0, factor1)
    square = beta2 * states[1] + gain2 * grad * grad
    store(places, 0, mean, STORED)
    store(places, 1, square, STORED)
    if len(states) == 3:
        square = tl.where(states[2] > square, states[2], square)
        store(places, 2, square, STORED)
    return divide(unbias1 * mean, root(square) * unbias2 + eps)


# Each rule's two functions, and a bit for each number of states that it can have.
BY_NUMBER = (
    (None, None, 0),
    (sgd_constants, sgd, 0b0011),
    (rmsprop_constants, rmsprop, 0b1110),
    (adam_constants, adam, 0b1100),
)
