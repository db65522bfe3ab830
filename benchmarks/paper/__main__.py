"""Reruns the T-ADEMA paper's experiment. Repeat an interrupted command to resume it."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from . import report, study
from .data import StudyError
from .networks import NETWORKS
from .presets import DATASETS, PRESETS, READINGS, Experiment
from .store import Store

_OVERRIDES = ("model", "size", "epochs", "lr", "momentum", "adam_lr", "seeds", "readings")


def _at_least(kind: type, least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


def _device(name: str) -> str:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(str(error).splitlines()[0]) from error
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__)
    add = parser.add_argument
    add("preset", choices=PRESETS)
    add("--dataset", nargs="+", choices=DATASETS, help="default: all of the preset's")
    add(
        "--data",
        type=Path,
        help="an .npz file, a folder of class folders, or a folder with one of these for each "
        "data set, under its name (default: torchvision's downloads)",
    )
    add("--model", choices=NETWORKS)
    add("--size", type=_at_least(int, 8), help="of the model's input, in pixels")
    add("--epochs", type=_at_least(int, 1))
    add("--lr", type=_at_least(float, 0), help="SGD's learning rate")
    add("--momentum", type=_at_least(float, 0), help="SGD's momentum")
    add("--adam-lr", type=_at_least(float, 0), help="Adam's learning rate")
    add("--seeds", type=_at_least(int, 1), help="how many")
    add("--readings", nargs="+", choices=READINGS, help="when the average is written back")
    add("--jobs", type=_at_least(int, 1), default=1, help="runs at a time (default: 1)")
    add("--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, help="default: runs/PRESET")
    return parser


def _source(data: Path | None, dataset: str, alone: bool) -> str | None:
    if data is None:
        return None
    for path in (data / f"{dataset}.npz", data / dataset, *[data] * alone):
        if path.exists():
            return str(path.resolve())
    if not data.exists():
        raise StudyError(f"{data} does not exist")
    raise StudyError(
        f"{data} has no {dataset}.npz or {dataset}/; if it is one data set, name it with --dataset"
    )


def _experiments(options: argparse.Namespace) -> list[Experiment]:
    preset = PRESETS[options.preset]
    datasets = dict.fromkeys(options.dataset or [experiment.dataset for experiment in preset])
    changes = {
        key: getattr(options, key) for key in _OVERRIDES if getattr(options, key) is not None
    }
    chosen = []
    for dataset in datasets:
        source = _source(options.data, dataset, alone=len(datasets) == 1)
        own = [experiment for experiment in preset if experiment.dataset == dataset] or preset[:1]
        chosen += [replace(one, dataset=dataset, source=source, **changes) for one in own]
    return chosen


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    out = options.out or Path("runs", options.preset)
    try:
        stores = [Store(experiment, out, options.device) for experiment in _experiments(options)]
        study.complete(stores, options.jobs)
        print(report.write(stores, out))
    except (StudyError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; repeat the command to resume")
    print(f"report.md, results.json and the figures are in {out}")


if __name__ == "__main__":
    main()
