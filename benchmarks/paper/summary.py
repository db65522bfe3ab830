"""The figures of one experiment, from the records of its runs."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import stats

from tadema.schedules import Tanh

from .arms import ADEMA, ARMS, EMA, PAPER_DECAY, SCHEDULES, SGD, TADEMA, TANH_VARIANTS, candidates
from .presets import EVALUATED
from .store import Store
from .study import chosen, records, validation_score
from .training import METRICS


def spread(values: Sequence[float]) -> dict[str, Any]:
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return {"mean": float(np.mean(values)), "sd": deviation, "seeds": list(values)}


def lead(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """The mean of paired differences, and half the width of its 95% t interval."""
    gaps = np.subtract(ours, theirs)
    margin = None
    if len(gaps) > 1:
        margin = float(stats.t.ppf(0.975, len(gaps) - 1) * gaps.std(ddof=1) / math.sqrt(len(gaps)))
    return {"mean": float(gaps.mean()), "margin": margin}


def _reading(store: Store, reading: str) -> dict[str, Any]:
    experiment, arms = store.experiment, {}
    for arm in ARMS:
        schedule = chosen(store, reading, arm)
        own = records(store, reading, arm, schedule, range(experiment.seeds))
        tried = candidates(experiment, reading, arm) if arm in SCHEDULES else ()
        arms[arm] = {
            "decay": schedule and schedule.decay,
            "tried": {str(s.decay): validation_score(store, reading, arm, s)[0] for s in tried},
            "test": {metric: spread([r["test"][metric] for r in own]) for metric in METRICS},
            "loss": {step: spread([r["loss"][step] for r in own]) for step in own[0]["loss"]},
        }
        if schedule and reading == EVALUATED:
            untuned = records(store, reading, arm, SCHEDULES[arm](PAPER_DECAY), range(len(own)))
            arms[arm]["accuracy_at_paper_decay"] = spread([r["test"]["accuracy"] for r in untuned])
    ours = arms[TADEMA]["test"]
    for arm in set(ARMS) - {TADEMA}:
        theirs = arms[arm]["test"]
        arms[arm]["tadema_lead"] = {m: lead(ours[m]["seeds"], theirs[m]["seeds"]) for m in METRICS}
    return arms


def _tanh_settings(store: Store) -> dict[str, Any]:
    """Validation accuracy along the run, and its gap to the default's."""

    def accuracies(arm: str, schedule: Any) -> dict[str, list[float]]:
        own = records(store, EVALUATED, arm, schedule, range(store.experiment.seeds))
        return {at: [r["validation"][at]["accuracy"] for r in own] for at in own[0]["validation"]}

    default = accuracies(TADEMA, Tanh())
    others = [(TADEMA, schedule) for schedule in (Tanh(), *TANH_VARIANTS)]
    others += [(arm, SCHEDULES[arm]()) for arm in (ADEMA, EMA)] + [(SGD, None)]
    return {
        repr(schedule) if schedule else "live weights": {
            at: {"accuracy": spread(own), "lead": lead(own, default[at])}
            for at, own in accuracies(arm, schedule).items()
        }
        for arm, schedule in others
    }


def _median_gap(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, float]:
    """With its 95% interval. A median, as the machine's hiccups would swamp a mean."""
    gaps = np.subtract(ours, theirs)
    low, high = stats.quantile_test(gaps).confidence_interval(0.95)
    return {"median": float(np.median(gaps)), "low": float(low), "high": float(high)}


def _times(store: Store) -> dict[str, Any]:
    times = store.read("times")
    return {
        arm: {
            part: {
                "median": float(np.median(own)),
                "tadema_gap": None if arm == TADEMA else _median_gap(times[TADEMA][part], own),
            }
            for part, own in parts.items()
        }
        for arm, parts in times.items()
    }


def summarize(store: Store) -> dict[str, Any]:
    experiment, data = store.experiment, store.data()
    settings = asdict(experiment)
    del settings["source"]  # a path of this machine's
    return {
        "settings": settings,
        "images": {part: len(getattr(data, part)) for part in ("train", "validation", "test")},
        "readings": {reading: _reading(store, reading) for reading in experiment.readings},
        "tanh_settings": _tanh_settings(store) if experiment.tuned else {},
        "milliseconds": _times(store),
    }
