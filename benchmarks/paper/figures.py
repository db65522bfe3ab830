"""The study's pictures."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from sklearn.manifold import TSNE
from torchvision.transforms.v2.functional import resize
from torchvision.utils import make_grid

from . import gan
from .arms import ARMS
from .presets import READINGS
from .store import Store
from .tables import TITLES

# T-ADEMA is dashed, since it often lies on ADEMA.
_STYLES = dict(
    zip(
        ARMS,
        [("#999999", "-"), ("#009e73", "-"), ("#56b4e9", "-"), ("#d55e00", "--"), ("#000000", ":")],
        strict=True,
    )
)
_DPI = 80


def _panels(summaries: dict[str, Any]) -> tuple[Figure, list[tuple[Axes, dict[str, Any]]]]:
    """A row for each experiment, and a column for each reading."""
    readings = [r for r in READINGS if any(r in s["readings"] for s in summaries.values())]
    figure = Figure((max(4.2 * len(readings), 7), 2.6 * len(summaries) + 0.5), layout="constrained")
    grid = figure.subplots(len(summaries), len(readings), squeeze=False)
    panels = []
    for row, (name, summary) in zip(grid, summaries.items(), strict=True):
        for axes, reading in zip(row, readings, strict=True):
            if reading in summary["readings"]:
                axes.set_title(f"{name}\n{TITLES[reading]}", fontsize=10)
                axes.grid(alpha=0.25)
                panels.append((axes, summary["readings"][reading]))
            else:
                axes.remove()
    return figure, panels


def loss_curves(summaries: dict[str, Any], path: Path) -> None:
    figure, panels = _panels(summaries)
    for axes, arms in panels:
        for arm, own in arms.items():
            color, line = _STYLES[arm]
            steps = list(map(int, own["loss"]))
            losses = np.array([point["seeds"] for point in own["loss"].values()])
            axes.plot(steps, losses.mean(1), line, color=color, label=arm)
            axes.fill_between(steps, losses.min(1), losses.max(1), color=color, alpha=0.12, lw=0)
        axes.set(xlabel="step", ylabel="training loss")
        means = [point["mean"] for own in arms.values() for point in own["loss"].values()]
        if max(means) > 10 * min(means) > 0:
            axes.set_yscale("log")
            axes.yaxis.set(
                major_locator=LogLocator(subs=(1, 3)),
                major_formatter=StrMethodFormatter("{x:g}"),
                minor_formatter=NullFormatter(),
            )
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=_DPI)


def accuracies(summaries: dict[str, Any], path: Path) -> None:
    figure, panels = _panels(summaries)
    for axes, arms in panels:
        for place, (arm, own) in enumerate(arms.items()):
            accuracy, color = own["test"]["accuracy"], _STYLES[arm][0]
            seeds = accuracy["seeds"]
            axes.plot(seeds, [place] * len(seeds), "o", color=color, alpha=0.6)
            axes.plot(accuracy["mean"], place, "|", color=color, markersize=18, markeredgewidth=2)
        labels = [f"{arm} ({own['decay']})" if own["decay"] else arm for arm, own in arms.items()]
        axes.set_yticks(range(len(arms)), labels)
        axes.set(xlabel="test accuracy, %", ylim=(len(arms) - 0.5, -0.5))
    figure.suptitle("A dot is a seed, a bar their mean, and the chosen decay is in brackets")
    figure.savefig(path, dpi=_DPI)


def gan_samples(store: Store, path: Path) -> None:
    classes = store.data().classes
    figure = Figure((9, 1.25 * len(classes)), layout="constrained")
    for label, axes in enumerate(figure.subplots(len(classes), squeeze=False)[:, 0]):
        axes.imshow(make_grid(gan.generated(store, label)[:10], nrow=10).permute(1, 2, 0).numpy())
        axes.set_title(f"{classes[label]}, generated", fontsize=10, parse_math=False)
        axes.set_axis_off()
    figure.savefig(path, dpi=_DPI)


def gan_embedding(store: Store, path: Path) -> None:
    """t-SNE of the pixels, at 32 x 32 so that sharpness alone does not tell the two kinds apart."""
    data, groups = store.data(), []
    for label, name in enumerate(data.classes):
        real = data.train.images[data.train.labels == label]
        groups.append((real[: gan.PLOTTED], f"{name}, real", f"C{label}", "o"))
        made = gan.generated(store, label)
        groups.append((made[: gan.PLOTTED], f"{name}, generated", f"C{label}", "x"))
    pixels = resize(torch.cat([group[0] for group in groups]), [32, 32]).flatten(1) / 255
    points = torch.from_numpy(TSNE(random_state=0).fit_transform(pixels.numpy()))
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for own, (_, name, color, marker) in zip(
        points.split([len(group[0]) for group in groups]), groups, strict=True
    ):
        axes.scatter(*own.numpy().T, s=18, c=color, marker=marker, alpha=0.7, label=name)
    axes.set(xticks=[], yticks=[], title="t-SNE of real and generated training images")
    for text in figure.legend(loc="outside right center").get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=_DPI)
