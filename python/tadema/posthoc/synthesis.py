"""Makes, from a run's snapshots, an average that the run did not keep."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tadema_kernels import checked_number

from .._disk.saving import save_state_dict
from ..schedules import PowerFunction, Schedule, as_schedule
from .combine import combine
from .fit import Fit, fit
from .folder import check_output, read_run
from .snapshot import Snapshot, read_others


@dataclass(frozen=True, eq=False)
class Synthesis:
    """A synthesised average, and how well the snapshots could represent it.

    Attributes:
        state_dict: Loads into the plain model.
        schedule: What was synthesised.
        step: The step at which the average stands.
        error: The share of the weight profile that lands on the wrong steps.
        noise: An estimate of the amplified rounding, relative to a weight.
    """

    state_dict: dict[str, Any] = field(repr=False)
    schedule: Schedule
    step: int
    error: float
    noise: float

    def __str__(self) -> str:
        return (
            f"{self.schedule} at step {self.step}, "
            f"fit error {self.error:.2g}, rounding noise {self.noise:.1g}"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state dict: as safetensors if the name ends so, or else with torch.save."""
        path = Path(path)
        check_output(path)
        save_state_dict(self.state_dict, path)


def fit_to(run: Sequence[Snapshot], schedule: Schedule) -> Fit:
    target = replace(run[-1].averages[0], schedule=schedule)
    return fit(run[-1].averages, [each.step for each in run], target, max(each.eps for each in run))


def refusal(run: Sequence[Snapshot], schedule: Schedule, best: Fit, max_error: float) -> ValueError:
    return ValueError(
        f"the {len(run)} snapshots up to step {run[-1].step} cannot represent {schedule}: the fit "
        f"error is {best.error:.2g} and the rounding noise {best.noise:.1g}, together above "
        f"max_error={max_error:g}. Record more often, in fp32, or averages nearer to this one"
    )


def assemble(
    run: Sequence[Snapshot], schedule: Schedule, best: Fit, progress: bool = False
) -> Synthesis:
    others, versions = read_others(run[-1].path)
    state: Any = OrderedDict(combine(run, best.coefficients, progress), **others)
    state._metadata = OrderedDict(versions)
    return Synthesis(state, schedule, run[-1].step, best.error, best.noise)


def synthesize(
    source: str | os.PathLike[str],
    decay: float | Schedule | None = None,
    *,
    width: float | None = None,
    step: int | None = None,
    max_error: float = 0.05,
    progress: bool = True,
) -> Synthesis:
    """The average that `EMA(model, decay)` would have held, with the recorded group's options.

    Args:
        source: A Recorder's folder, or one snapshot in it, for the run that led to that one.
        decay: The ceiling of the Tanh schedule, or any schedule.
        width: Instead of `decay`, the relative width of a PowerFunction.
        step: The step of one of the snapshots. By default the last.
        max_error: Refuse a target whose error and noise add up to more than this.
        progress: Show a progress bar.
    """
    if (decay is None) == (width is None):
        raise TypeError("give either a decay (or schedule) or a width")
    schedule = as_schedule(decay) if width is None else PowerFunction(width)
    max_error = checked_number("max_error", max_error, 0)
    run = read_run(Path(source), step)
    best = fit_to(run, schedule)
    if not best.total <= max_error:
        raise refusal(run, schedule, best, max_error)
    return assemble(run, schedule, best, progress)
