"""Makes the runs that are still missing, and chooses each arm's decay on the validation split."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from joblib import Parallel, delayed
from tqdm import tqdm

from tadema.schedules import Schedule

from . import gan
from .arms import ARMS, SCHEDULES, Run, candidates, locate
from .presets import EVALUATED, Experiment
from .store import Store
from .timing import time_arms
from .training import train


def tuning_seeds(experiment: Experiment, reading: str) -> range:
    """A decay that is written back needs a run of its own, so those are tried on one seed."""
    return range(experiment.seeds if reading == EVALUATED else 1)


def records(
    store: Store, reading: str, arm: str, schedule: Schedule | None, seeds: range
) -> list[dict[str, Any]]:
    places = (locate(store.experiment, reading, arm, schedule, seed) for seed in seeds)
    return [store.read(run.name)[weights] for run, weights in places]


def validation_score(
    store: Store, reading: str, arm: str, schedule: Schedule
) -> tuple[float, float]:
    """Accuracy, and then a lower loss to break ties."""
    own = records(store, reading, arm, schedule, tuning_seeds(store.experiment, reading))
    accuracy, loss = (fmean(r["validation"]["last"][k] for r in own) for k in ("accuracy", "loss"))
    return round(accuracy, 9), -math.inf if math.isnan(loss) else -loss


def chosen(store: Store, reading: str, arm: str) -> Schedule | None:
    if arm not in SCHEDULES:
        return None
    tried = candidates(store.experiment, reading, arm)
    return max(tried, key=lambda schedule: validation_score(store, reading, arm, schedule))


def _tuning_runs(store: Store) -> list[Run]:
    experiment = store.experiment
    return [
        locate(experiment, reading, arm, schedule, seed)[0]
        for reading in experiment.readings
        for arm in SCHEDULES
        for schedule in candidates(experiment, reading, arm)
        for seed in tuning_seeds(experiment, reading)
    ]


def _final_runs(store: Store) -> list[Run]:
    experiment = store.experiment
    return [
        locate(experiment, reading, arm, chosen(store, reading, arm), seed)[0]
        for reading in experiment.readings
        for arm in ARMS
        for seed in range(experiment.seeds)
    ]


def _work_through(title: str, function: Callable[..., None], tasks: list[tuple], jobs: int) -> None:
    if tasks:
        calls = (delayed(function)(*task, quiet=jobs > 1) for task in tasks)
        finished = Parallel(jobs, return_as="generator_unordered", batch_size=1)(calls)
        for _ in tqdm(finished, title, len(tasks)):
            pass


def complete(stores: Sequence[Store], jobs: int) -> None:
    classes = []
    for store in stores:
        store.claim()
        labels = range(len(store.data().classes) if store.experiment.gan else 0)
        classes += [(store, i) for i in labels if not store.path(gan.file_name(i)).exists()]
    _work_through("GANs", gan.generate, classes, jobs)
    for title, runs in (("tuning runs", _tuning_runs), ("final runs", _final_runs)):
        missing = [
            (s, run) for s in stores for run in dict.fromkeys(runs(s)) if not s.has(run.name)
        ]
        _work_through(title, train, missing, jobs)
    for store in stores:  # last and alone, so that no run competes for the cores
        if not store.has("times"):
            store.write("times", time_arms(store))
