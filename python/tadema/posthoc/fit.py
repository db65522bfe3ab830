"""The combination of recorded averages whose weight profile is nearest to a target's.

An average, less what it carries over from the previous snapshot, depends only on the steps between
the two. These increments span the same space as the snapshots, and those of different intervals do
not overlap. So one large, nearly singular problem becomes a small one for each interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.profiles import FLOAT64, Weighting, shares, surviving

_ROUNDING = 0.3  # the deviation of one stochastic rounding, in eps; rounding to nearest has less
_TOTAL = 1e3  # how much more an interval's total share counts than its shape


@dataclass(frozen=True)
class Fit:
    coefficients: Tensor  # a row for each snapshot and a column for each average; they sum to 1
    error: float  # the share of the target's profile that lands on the wrong steps
    noise: float  # the averages' rounding as the combination amplifies it, relative to a weight

    @property
    def total(self) -> float:
        return self.error + self.noise


def _solve(basis: Tensor, wanted: Tensor, noise: Tensor) -> Tensor:
    """Least squares that keeps the total, and counts amplified rounding as error (a ridge)."""
    scale = math.sqrt(len(wanted))  # so that the residual's norm bounds its absolute sum
    left = torch.cat([_TOTAL * basis.sum(0, keepdim=True), scale * basis, noise.diag()])
    right = torch.cat([_TOTAL * wanted.sum(0, keepdim=True), scale * wanted, 0 * noise])
    solution: Tensor = torch.linalg.lstsq(left, right[:, None], rcond=1e-14, driver="gelsd")[0]
    return solution[:, 0]


def fit(recorded: Sequence[Weighting], steps: Sequence[int], target: Weighting, eps: float) -> Fit:
    """Fits `target` at the last of the snapshots' `steps`. `eps` is that of the averages' dtype."""
    logs = torch.stack([average.log_decays(steps[-1]) for average in recorded], 1)
    wanted = shares(target.log_decays(steps[-1]))
    coefficients = torch.zeros(len(steps), len(recorded), **FLOAT64)
    profiles = shares(logs)
    distances = (profiles - wanted[:, None]).abs().sum(0) / 2
    if distances.min() < 1e-12:
        coefficients[-1, distances.argmin()] = 1
        return Fit(coefficients, 0.0, 0.0)
    if (profiles - profiles[:, :1]).abs().sum() < 1e-9:  # nor could copied tensors be told apart
        raise ValueError(
            f"at step {steps[-1]} the recorded averages do not differ from each "
            "other; choose a later step, or record schedules that are further apart"
        )

    misplaced = variance = total = 0.0
    for i, last in enumerate(steps):
        span = slice(steps[i - 1] + 1 if i else 0, last + 1)
        basis = shares(logs[span])
        roundings = (surviving(logs[span]).square() * (logs[span] != 0)).sum(0)
        noise = _ROUNDING * eps * roundings.sqrt()
        amounts = _solve(basis, wanted[span], noise)
        coefficients[i] += amounts
        if i:
            coefficients[i - 1] -= amounts * logs[span].sum(0).exp()
        fitted = basis @ amounts
        misplaced += float((fitted - wanted[span]).abs().sum())
        variance += float((noise * amounts).square().sum())
        total += float(fitted.sum())
    error = (misplaced + abs(1 - total)) / 2  # the second term covers the division below
    return Fit(coefficients / (total or 1), error, math.sqrt(variance))
