"""An experiment's summary as Markdown."""

from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from .presets import EACH_EPOCH, EACH_STEP, EVALUATED
from .training import METRICS

TITLES = {
    EVALUATED: "Average only evaluated",
    EACH_STEP: "Written back at each step",
    EACH_EPOCH: "Written back once an epoch",
}
LEGEND = """\
Test metrics are per cent, as mean ± standard deviation over seeds; precision, recall and F1 are
macro averages. A lead or gap is a mean of paired differences ± its 95% t interval. Losses are on
fixed training images, without augmentation. Each decay was chosen on the validation split.
"""


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, "keys", "github", disable_numparse=True)


def _with_spread(figure: dict[str, Any]) -> str:
    return f"{figure['mean']:.1f}" + ("" if figure["sd"] is None else f" ± {figure['sd']:.1f}")


def _with_margin(gap: dict[str, Any], digits: int = 1) -> str:
    margin = "" if gap["margin"] is None else f" ± {gap['margin']:.{digits}f}"
    return f"{gap['mean']:+.{digits}f}{margin}"


def _arm_row(arm: str, own: dict[str, Any]) -> dict[str, Any]:
    losses = [figure["mean"] for figure in own["loss"].values()]
    middle_fall = losses[len(losses) // 3] - losses[2 * len(losses) // 3]
    leads = own.get("tadema_lead")
    return {
        "arm": arm,
        "decay": own["decay"],
        **{metric: _with_spread(own["test"][metric]) for metric in METRICS},
        "T-ADEMA's lead in accuracy": leads and _with_margin(leads["accuracy"]),
        "first loss": f"{losses[0]:.3f}",
        "fall in middle third": f"{middle_fall:.3f}",
        "last loss": f"{losses[-1]:.3f}",
    }


def _time_row(arm: str, parts: dict[str, Any]) -> dict[str, Any]:
    row = {"arm": arm}
    for part, figure in parts.items():
        row[f"{part}, median ms"] = f"{figure['median']:.3f}"
        row[f"T-ADEMA's {part} takes more by"] = _with_margin(figure["tadema_gap"], 3)
    return row


def _setting_row(name: str, steps: dict[str, Any]) -> dict[str, Any]:
    cells = {
        f"step {at}": f"{figure['accuracy']['mean']:.1f} ({_with_margin(figure['lead'])})"
        for at, figure in steps.items()
    }
    return {"weights": name, **cells}


def sections(name: str, summary: dict[str, Any]) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {part}" for part, count in summary["images"].items())
    yield f"## {name}\n\nImages: {counts}. Seeds: {summary['settings']['seeds']}."
    for reading, arms in summary["readings"].items():
        yield f"### {TITLES[reading]}\n\n{_table([_arm_row(*item) for item in arms.items()])}"
    if summary["tanh_settings"]:
        rows = [_setting_row(*item) for item in summary["tanh_settings"].items()]
        yield f"### Validation accuracy (and lead over the default `Tanh`)\n\n{_table(rows)}"
    rows = [_time_row(*item) for item in summary["milliseconds"].items()]
    yield f"### Time\n\n{_table(rows)}"
