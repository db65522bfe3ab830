"""Makes, from a run's snapshots, an average that the run did not keep."""

import os
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tadema_kernels import checked_count, checked_number

from .._disk.saving import save_state_dict
from ..schedules import PowerFunction, Schedule, as_schedule
from .combine import combine
from .fit import fit
from .folder import check_output, read_run
from .snapshot import read_others


@dataclass(frozen=True, eq=False)
class Synthesis:
    """A synthesised average, and how well the snapshots could represent it."""

    state_dict: dict[str, Any] = field(repr=False)  # loads into the plain model
    schedule: Schedule
    step: int
    error: float  # the share of the weight profile that lands on the wrong steps
    noise: float  # an estimate of the amplified rounding, relative to a weight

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
    run = read_run(Path(source), None if step is None else checked_count("step", step, 0))
    last = run[-1]
    target = replace(last.averages[0], schedule=schedule)
    best = fit(last.averages, [each.step for each in run], target, max(each.eps for each in run))
    if not best.error + best.noise <= max_error:
        raise ValueError(
            f"the {len(run)} snapshots up to step {last.step} cannot represent {schedule}: the fit "
            f"error is {best.error:.2g} and the rounding noise {best.noise:.1g}, together above "
            f"max_error={max_error:g}. Record more often, in fp32, or averages nearer to this one"
        )
    others, versions = read_others(last.path)
    state: Any = OrderedDict(combine(run, best.coefficients, progress), **others)
    state._metadata = OrderedDict(versions)
    return Synthesis(state, schedule, last.step, best.error, best.noise)
