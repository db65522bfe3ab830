"""Weight profiles: the share that each training step has in an average."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import checked_count

from ..schedules import Schedule, as_schedule, is_built_in, weight_at

FLOAT64: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}


@dataclass(frozen=True)
class Weighting:
    """All that decides an average's profile."""

    schedule: Schedule
    start_after: int = 0
    every: int = 1

    def __post_init__(self) -> None:
        checked_count("start_after", self.start_after, 0)
        if self.every == "auto":  # type: ignore[comparison-overlap]
            raise ValueError(
                'post-hoc synthesis does not take every="auto", since each average would skip '
                "other steps and a fit would amplify that; use a whole number, such as every=10"
            )
        checked_count("every", self.every, 1)

    def log_decays(self, steps: int) -> Tensor:
        """The log of the decay that EMA applies at steps 0 to `steps`. Step 0 is the first copy."""
        logs = torch.zeros(steps + 1, **FLOAT64)
        logs[: self.start_after + 1] = -torch.inf
        count = max(steps - self.start_after, 0) // self.every * self.every
        schedule: Any = self.schedule
        if is_built_in(schedule):
            weights = schedule.weight(torch.arange(1, count + 1, **FLOAT64))
        else:
            weights = torch.tensor([weight_at(schedule, t + 1) for t in range(count)], **FLOAT64)
        compounded = weights.clamp(max=1).neg().log1p().view(-1, self.every).sum(1)
        logs[self.start_after + self.every :: self.every] = compounded
        return logs


def surviving(log_decays: Tensor) -> Tensor:
    """For each row, how much of what is added at that step is left after the last."""
    later = torch.cat([log_decays[1:], torch.zeros_like(log_decays[:1])])
    return later.flip(0).cumsum(0).flip(0).exp()  # summed from the end, as a log may be -inf


def shares(log_decays: Tensor) -> Tensor:
    """For each row, that step's share of the average after the last."""
    return -log_decays.expm1() * surviving(log_decays)


def profile(decay: float | Schedule, steps: int, *, start_after: int = 0, every: int = 1) -> Tensor:
    """The shares, in an EMA after `steps` updates, of the initial weights and of each update's.

    `decay`, `start_after` and `every` are as for `EMA`. There are `steps + 1` shares, in float64.
    """
    average = Weighting(as_schedule(decay), start_after, every)
    return shares(average.log_decays(checked_count("steps", steps, 0)))
