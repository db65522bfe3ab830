"""Single numbers: their checks, and arithmetic that serves numbers and tensors alike."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Scalar = Any  # a number, or a tensor of them


def where(condition: Scalar, chosen: Scalar, other: Scalar) -> Scalar:
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, chosen, other)
    return chosen if condition else other


class Math(NamedTuple):
    """A formula takes its functions from one of these, and so is written once."""

    at_least: Callable[[Scalar, float], Scalar]
    exp: Callable[[Scalar], Scalar]
    expm1: Callable[[Scalar], Scalar]
    log1p: Callable[[Scalar], Scalar]
    sin: Callable[[Scalar], Scalar]
    where: Callable[[Scalar, Scalar, Scalar], Scalar] = where


_ON_NUMBERS = Math(max, math.exp, math.expm1, math.log1p, math.sin)
_ON_TENSORS = Math(torch.clamp_min, torch.exp, torch.expm1, torch.log1p, torch.sin)


def math_for(x: Scalar) -> Math:
    return _ON_TENSORS if isinstance(x, torch.Tensor) else _ON_NUMBERS


def checked_number(
    name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False
) -> float:
    """`value` as a finite float from `low` (excluded, with `above`) to `high`."""
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} {value!r}")
    number = float(value)
    if not (low <= number <= high and math.isfinite(number)) or (above and number == low):
        bounds = f"{'(' if above else '['}{low:g}, {high:g}{']' if math.isfinite(high) else ')'}"
        raise ValueError(f"{name} must be in {bounds}, not {value!r}")
    return number


def checked_count(name: str, value: Any, low: int) -> int:
    """`value` as an int of at least `low`."""
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral)
    ):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__} {value!r}")
    count = int(value)
    if not low <= count < 2**63:
        raise ValueError(f"{name} must be from {low} to 2**63 - 1, not {value!r}")
    return count
