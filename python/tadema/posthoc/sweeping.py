"""Tries a range of averages on a recorded run, and keeps the best."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from tadema_kernels import checked_number

from .._extras import needs_extra
from ..schedules import PowerFunction, Schedule, as_schedule
from .folder import check_output, read_run
from .synthesis import Synthesis, assemble, fit_to, refusal

WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25)


class Trial(NamedTuple):
    """A row of a sweep's table. `score` is None if the snapshots cannot represent the schedule."""

    schedule: Schedule
    score: float | None
    error: float
    noise: float


@dataclass(frozen=True, eq=False)
class Sweep:
    """What `sweep` found. Printing it shows the table.

    Attributes:
        best: The synthesis with the best score; of several, the first.
        score: Its score.
        table: A `Trial` for each schedule, in the order that they were given.
    """

    best: Synthesis
    score: float
    table: list[Trial]

    def __str__(self) -> str:
        room = max(len(str(trial.schedule)) for trial in self.table)
        lines = [f"{'schedule':<{room}}  {'score':>11}  {'fit error':>9}"]
        for schedule, score, error, _ in self.table:
            shown = "-" if score is None else f"{score:.6g}"
            remark = "  skipped: above max_error" if score is None else ""
            remark = "  best" if schedule is self.best.schedule else remark
            lines.append(f"{schedule!s:<{room}}  {shown:>11}  {error:>9.2g}{remark}")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the scores, in the format that the suffix names, such as .png or .svg."""
        with needs_extra("posthoc"):
            from matplotlib.figure import Figure

        check_output(Path(path))
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        scored: list[Any] = [trial for trial in self.table if trial.score is not None]
        if all(type(trial.schedule) is PowerFunction for trial in scored):
            best: Any = self.best.schedule
            points = sorted((trial.schedule.width, trial.score) for trial in scored)
            axes.plot(*zip(*points, strict=True), "o-")
            axes.plot(best.width, self.score, "*", markersize=16, label=f"best: {best.width:g}")
            axes.set(xlabel="width", ylabel="score")
        else:  # their names are long, so each gets a line
            place = [trial.schedule for trial in scored].index(self.best.schedule)
            axes.plot([trial.score for trial in scored], range(len(scored)), "o")
            axes.plot(self.score, place, "*", markersize=16, label="best")
            axes.set_yticks(range(len(scored)), [str(trial.schedule) for trial in scored])
            axes.invert_yaxis()
            axes.set(xlabel="score")
        axes.set(title=f"Averages at step {self.best.step}")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=150)


def _schedules(
    decays: Iterable[float | Schedule] | None, widths: Iterable[float] | None
) -> list[Schedule]:
    if decays is not None and widths is not None:
        raise TypeError("give either decays (or schedules) or widths")
    given: Any = decays if decays is not None else WIDTHS if widths is None else widths
    if not isinstance(given, Iterable):
        raise TypeError(f"a sweep takes a list to choose from, not {given!r}; or use synthesize()")
    schedules = [(PowerFunction if decays is None else as_schedule)(each) for each in given]
    if not schedules:
        raise ValueError("there is nothing to sweep over; give at least one width or schedule")
    return schedules


def _score(result: Any) -> float:
    try:
        return float(result.item() if isinstance(result, Tensor) else result)
    except (RuntimeError, TypeError, ValueError):
        raise TypeError(f"evaluate must return one number, not {result!r:.80}") from None


def sweep(
    source: str | os.PathLike[str],
    evaluate: Callable[[dict[str, Any]], float | Tensor],
    decays: Iterable[float | Schedule] | None = None,
    *,
    widths: Iterable[float] | None = None,
    higher_is_better: bool = False,
    step: int | None = None,
    max_error: float = 0.05,
    progress: bool = True,
) -> Sweep:
    """Synthesises each of several averages and scores it, with one in memory at a time.

    Args:
        source: A Recorder's folder, or one snapshot in it, for the run that led to that one.
        evaluate: Takes a state dict and returns its score, such as the validation loss.
        decays: The schedules to try. A number is the ceiling of the Tanh schedule.
        widths: Instead of `decays`, the widths of PowerFunctions. By default ten, 0.01 to 0.25.
        higher_is_better: True for a score such as accuracy.
        step: The step of one of the snapshots. By default the last.
        max_error: Skip a schedule whose error and noise add up to more than this.
        progress: Show a progress bar.
    """
    if not callable(evaluate):
        raise TypeError(f"evaluate must be a function of a state dict, not {evaluate!r:.80}")
    schedules, max_error = _schedules(decays, widths), checked_number("max_error", max_error, 0)
    run = read_run(Path(source), step)
    fits = [fit_to(run, schedule) for schedule in schedules]
    usable = [i for i, fit in enumerate(fits) if fit.total <= max_error]
    if not usable:
        nearest = min(range(len(fits)), key=lambda i: fits[i].total)
        raise refusal(run, schedules[nearest], fits[nearest], max_error)

    scores: dict[int, float] = {}
    with tqdm(usable, desc="sweeping", disable=not progress) as bar:
        for i in bar:
            scores[i] = _score(evaluate(assemble(run, schedules[i], fits[i]).state_dict))
            bar.set_postfix_str(f"{schedules[i]}: {scores[i]:.6g}", refresh=False)
    ranked = [i for i in usable if not math.isnan(scores[i])]
    if not ranked:
        raise ValueError("evaluate returned NaN for every average; try it on the live weights")
    best = (max if higher_is_better else min)(ranked, key=scores.__getitem__)
    table = [Trial(schedules[i], scores.get(i), fit.error, fit.noise) for i, fit in enumerate(fits)]
    # Made again, since keeping the best so far would double the memory.
    return Sweep(assemble(run, schedules[best], fits[best]), scores[best], table)
