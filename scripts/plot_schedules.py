"""Draws the picture in docs/schedules.md: each schedule's decay, and its weight profile."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from tadema import posthoc, schedules

STEPS = 5000
SHOWN = {
    "Tanh()": schedules.Tanh(),
    "Adaptive()": schedules.Adaptive(),
    "Constant()": schedules.Constant(),
    "BiasCorrected(0.9995)": schedules.BiasCorrected(0.9995),
    "Cosine(0.996, 0.9995, 5000)": schedules.Cosine(0.996, 0.9995, STEPS),
    "HalfLife(300)": schedules.HalfLife(300),
    "InversePower()": schedules.InversePower(),
    "PowerFunction(0.15)": schedules.PowerFunction(0.15),
    "Uniform()": schedules.Uniform(),
}


def draw() -> Figure:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    decays, profiles = figure.subplots(1, 2)
    t = torch.arange(1, STEPS + 1)
    for i, (label, schedule) in enumerate(SHOWN.items()):
        style = {"linestyle": "--" if i % 2 else "-", "linewidth": 3 if i == 0 else 1.5}
        decays.loglog(t, schedule.weight(t), label=label, **style)
        profiles.plot(t, STEPS * posthoc.profile(schedule, STEPS)[1:], **style)
    decays.set(title="Decay", xlabel="update t", ylabel="decay d (log scale in 1 - d)")
    decays.set_yticks([1, 0.1, 0.01, 0.001], ["0", "0.9", "0.99", "0.999"])
    decays.invert_yaxis()
    profiles.set(
        title=f"Weight profile after {STEPS:,} updates",
        xlabel="step",
        ylabel="share of the average (uniform = 1)",
    )
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "output", nargs="?", default=Path(__file__).parents[1] / "docs/schedules.png"
    )
    draw().savefig(parser.parse_args().output, dpi=100)
