"""Draws the README's chart, docs/speed.png, from the JSON that `make bench` saves."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

CHART = Path(__file__).resolve().parents[1] / "docs" / "speed.png"
# For each panel, the tables whose leads it shows.
# What a user gets comes first: a training step has emptied the caches before each update.
PANELS = {
    "In a training loop": {
        "after a real step": "Architectures: EMA.update() in a training loop",
        "back to back": "Architectures: EMA.update(), 2 threads",
    },
    "By size": {"cold caches": "EMA.update(), cold", "warm caches": "EMA.update(), warm"},
}
COLORS = ("#0072b2", "#b8c4cc")


def draw(axes: Axes, series: dict[str, dict[str, float]]) -> None:
    first = next(iter(series.values()))
    models = sorted(first, key=first.__getitem__, reverse=True)
    for i, (label, leads) in enumerate(series.items()):
        places = [place + 0.4 * i - 0.2 for place in range(len(models))]
        bars = axes.barh(places, [leads[m] for m in models], 0.38, label=label, color=COLORS[i])
        axes.bar_label(bars, fmt="{:.3g}", padding=3, fontsize=9)
    axes.set_yticks(range(len(models)), models)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    tables: dict[str, dict[str, float]] = defaultdict(dict)
    files = [json.loads(path.read_text("utf-8")) for path in parser.parse_args().results]
    for result in (result for file in files for result in file["benchmarks"]):
        row = result["extra_info"]
        if "model" in row and "lead" in row:
            tables[row["table"]][row["model"]] = row["lead"]
    if missing := [t for panel in PANELS.values() for t in panel.values() if t not in tables]:
        parser.error(f"the results lack {missing}; run all of `make bench`")
    figure = Figure((10, 4.2), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        draw(axes, {label: tables[table] for label, table in panel.items()})
        axes.set_title(title, fontsize=11)
    figure.supxlabel("Times faster than the fastest other library, on two CPU cores", fontsize=11)
    figure.savefig(CHART, dpi=90)


if __name__ == "__main__":
    main()
