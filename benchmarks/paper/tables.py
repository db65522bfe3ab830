"""An experiment's summary as Markdown."""

from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from .arms import PAPER_DECAY
from .presets import EACH_EPOCH, EACH_STEP, EVALUATED
from .training import METRICS

TITLES = {
    EVALUATED: "Average only evaluated",
    EACH_STEP: "Written back at each step",
    EACH_EPOCH: "Written back once an epoch",
}
LEGEND = """\
Test metrics are per cent, as mean ± standard deviation over seeds; precision, recall and F1 are
macro averages. A lead is a mean of paired differences ± its 95% t interval; a gap in time is their
median and its 95% interval. The intervals cover the training seeds alone, not the split or the GAN,
and are not corrected for the number of comparisons. Losses are on fixed training images, without
augmentation. SGD's and Adam's learning rates are not tuned.
"""


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True)


def _with_spread(figure: dict[str, Any]) -> str:
    return f"{figure['mean']:.1f}" + ("" if figure["sd"] is None else f" ± {figure['sd']:.1f}")


def _with_margin(gap: dict[str, Any], digits: int = 1) -> str:
    margin = "" if gap["margin"] is None else f" ± {gap['margin']:.{digits}f}"
    return f"{gap['mean']:+.{digits}f}{margin}"


def _arm_row(arm: str, own: dict[str, Any]) -> dict[str, Any]:
    losses = {int(step): figure["mean"] for step, figure in own["loss"].items()}
    first, last = min(losses), max(losses)
    early, late = (min(losses, key=lambda step: abs(step - k * last / 3)) for k in (1, 2))
    leads, untuned = own.get("tadema_lead"), own.get("accuracy_at_paper_decay")
    return {
        "arm": arm,
        "decay": own["decay"],
        **{metric: _with_spread(own["test"][metric]) for metric in METRICS},
        "T-ADEMA's lead in accuracy": leads and _with_margin(leads["accuracy"]),
        **({f"accuracy at {PAPER_DECAY}": _with_spread(untuned)} if untuned else {}),
        f"loss at {first}": f"{losses[first]:.3f}",
        f"fall, {early} to {late}": f"{losses[early] - losses[late]:.3f}",
        f"loss at {last}": f"{losses[last]:.3f}",
    }


def _time_row(arm: str, parts: dict[str, Any]) -> dict[str, Any]:
    row = {"arm": arm}
    for part, figure in parts.items():
        gap = figure["tadema_gap"]
        row[f"{part}, median ms"] = f"{figure['median']:.3f}"
        row[f"T-ADEMA's {part} takes more by"] = (
            gap and "{median:+.3f} ({low:+.3f} to {high:+.3f})".format(**gap)
        )
    return row


def _setting_row(name: str, steps: dict[str, Any]) -> dict[str, Any]:
    cells = {
        f"step {at}": f"{figure['accuracy']['mean']:.1f} ({_with_margin(figure['lead'])})"
        for at, figure in steps.items()
    }
    return {"weights": name, **cells}


def sections(name: str, summary: dict[str, Any]) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {part}" for part, count in summary["images"].items())
    settings = summary["settings"]
    decays = "chosen on the validation split" if settings["tuned"] else "not tuned"
    yield (
        f"## {name}\n\nImages: {counts}. Seeds: {settings['seeds']}. SGD's rate is "
        f"{settings['lr']} and its momentum {settings['momentum']}. Decays are {decays}."
    )
    for reading, arms in summary["readings"].items():
        yield f"### {TITLES[reading]}\n\n{_table([_arm_row(*item) for item in arms.items()])}"
    if summary["tanh_settings"]:
        rows = [_setting_row(*item) for item in summary["tanh_settings"].items()]
        yield f"### Validation accuracy (and lead over the default `Tanh`)\n\n{_table(rows)}"
    rows = [_time_row(*item) for item in summary["milliseconds"].items()]
    yield f"### Time\n\n{_table(rows)}"
