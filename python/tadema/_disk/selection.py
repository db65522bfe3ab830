"""Which checkpoints are averaged, in what order, and with what shares."""

import glob
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from tadema_kernels import checked_count, checked_number

from .._core.profiles import profile
from .._model.pairing import listed
from ..schedules import Schedule
from .folders import describes_one_model, is_checkpoint
from .order import NUMBER, families, in_order, order_of, steps_of

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def _of_run(folder: Path) -> list[Path]:
    """The checkpoints in a folder whose names differ only in their numbers."""
    numbered = sorted(path for path in folder.iterdir() if NUMBER.search(path.name))
    paths = list(filter(is_checkpoint, numbered))
    series = {
        pattern: [paths[i] for i in places]
        for pattern, places in families(path.name for path in paths).items()
        if len(places) > 1
    }
    if len(series) > 1:
        raise ValueError(f"{folder} holds several series, {listed(series)}; give the files of one")
    if not series and not describes_one_model(folder):
        raise ValueError(f"{folder} holds no series of numbered checkpoints; list those to average")
    return in_order(next(iter(series.values()), [folder]))


def _expanded(path: object) -> list[Path]:
    """The path itself, or what it matches as a pattern that no shell has expanded."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"a checkpoint must be given by its path, not as a {type(path).__name__}; save it first"
        )
    if Path(path).exists():
        return [Path(path)]
    if matches := sorted(filter(os.path.exists, glob.glob(os.fspath(path)))):
        return in_order(list(map(Path, matches)))
    raise FileNotFoundError(f"there is no checkpoint at {path}")


def listing(paths: Paths) -> list[Path]:
    """All that were given. A run's folder, given alone, stands for its checkpoints."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
    given = [path for pattern in patterns for path in _expanded(pattern)]
    if not given:
        raise ValueError("there are no checkpoints to average; did a pattern match nothing?")
    return _of_run(given[0]) if len(given) == 1 and given[0].is_dir() else given


def _shares(count: int, weights: Iterable[float] | None, schedule: Schedule | None) -> list[float]:
    if schedule is not None:
        if weights is not None:
            raise TypeError("give either weights or a schedule")
        if not callable(schedule):
            raise TypeError(
                f"schedule must be a schedule, such as tadema.schedules.Constant({schedule!r})"
            )
        initial, first, *later = profile(schedule, count).tolist()
        if later and initial + first > 0.9:
            warnings.warn(
                f"{schedule!r} gives {initial + first:.1%} to the oldest checkpoint, since each "
                "counts as one update; use a lower decay",
                stacklevel=4,
            )
        return [initial + first, *later]
    weights = weights.tolist() if isinstance(weights, Tensor) else weights
    given = (
        [1.0] * count if weights is None else [checked_number("a weight", w, 0) for w in weights]
    )
    if len(given) != count:
        raise ValueError(f"there are {len(given)} weights for {count} checkpoints; give one each")
    if not any(given):
        raise ValueError("the weights are all zero; at least one must be positive")
    return [weight / sum(given) for weight in given]


def select(
    paths: Sequence[Path],
    last: int | None,
    weights: Iterable[float] | None,
    schedule: Schedule | None,
) -> list[tuple[Path, float]]:
    """Each checkpoint with its share, by step where the names tell it, and else as given."""
    order = order_of(paths)
    if last is not None:
        if checked_count("last", last, 1) > len(paths):
            raise ValueError(f"last={last} asks for more than the {len(paths)} checkpoints given")
        if steps_of(paths) is None and last < len(paths):
            unnumbered = [str(path) for path in paths if not NUMBER.search(path.name)]
            raise ValueError(
                f"`last` needs a different step number in each name, which "
                f"{listed(unnumbered or list(map(str, paths)))} cannot give; give the run's "
                "folder, or list the checkpoints to average"
            )
        order = order[-last:]
    shares = _shares(len(order), weights, schedule)
    if weights is not None and last is None:  # each stays with the path that it was given for
        shares = [shares[i] for i in order]
    return [(paths[i], share) for i, share in zip(order, shares, strict=True)]
