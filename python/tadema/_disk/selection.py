"""Which checkpoints are averaged, in what order, and with what shares."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tadema_kernels import checked_count, checked_number

from .._core.profiles import profile
from .._model.pairing import listed
from ..schedules import Schedule
from .folders import describes_one_model, is_checkpoint

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_LABELLED = [
    re.compile(rf"(?<![a-z])(?:{label})s?[=_-]?(\d+)", re.IGNORECASE)
    for label in ("step|iter|iteration|update", "epoch|ep")
]
_NUMBER = re.compile(r"\d+(?:\.\d+)?")  # one with a fraction is a score


def _numbers_in(names: Sequence[str]) -> list[int] | None:
    """A number for each name, all different: one labelled as a step, or the last that varies."""
    columns = [[(label.findall(name) or [""])[-1] for name in names] for label in _LABELLED]
    columns += zip(*(_NUMBER.findall(name)[::-1] for name in names), strict=False)  # type: ignore[arg-type]
    for column in columns:
        if all(map(str.isdecimal, column)) and len(set(map(int, column))) == len(names):
            return list(map(int, column))
    return None


def _steps(paths: Sequence[Path]) -> list[int] | None:
    """From the innermost part of the paths that differs, as in checkpoint-500/model.safetensors."""
    parts = zip(*(Path(os.path.abspath(path)).parts[::-1] for path in paths), strict=False)
    names = next((names for names in parts if len(set(names)) > 1), None)
    return names and _numbers_in(names)  # type: ignore[return-value]


def _of_run(folder: Path) -> list[Path]:
    """The checkpoints in a folder whose names differ only in their numbers."""
    families = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if _NUMBER.search(path.name) and is_checkpoint(path):
            families[_NUMBER.sub("*", path.name)].append(path)
    series = {pattern: paths for pattern, paths in families.items() if len(paths) > 1}
    if len(series) > 1:
        raise ValueError(f"{folder} holds several series, {listed(series)}; give the files of one")
    if not series and not describes_one_model(folder):
        raise ValueError(f"{folder} holds no series of numbered checkpoints; list those to average")
    found = next(iter(series.values()), [folder])
    return [path for _, path in sorted(zip(_steps(found) or range(len(found)), found, strict=True))]


def listing(paths: Paths) -> list[Path]:
    """All that were given. A run's folder, given alone, stands for its checkpoints."""
    given = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
    if not given:
        raise ValueError("there are no checkpoints to average; did a pattern match nothing?")
    for path in given:
        if not path.exists():
            raise FileNotFoundError(f"there is no checkpoint at {path}")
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
        return [initial + first, *later]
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
    steps = _steps(paths)
    order = sorted(range(len(paths)), key=steps.__getitem__ if steps else None)
    if last is not None:
        if checked_count("last", last, 1) > len(paths):
            raise ValueError(f"last={last} asks for more than the {len(paths)} checkpoints given")
        if steps is None and last < len(paths):
            unnumbered = [str(path) for path in paths if not _NUMBER.search(path.name)]
            raise ValueError(
                f"`last` needs a different step number in each name, which "
                f"{listed(unnumbered or list(map(str, paths)))} cannot give; list the "
                "checkpoints to average instead"
            )
        order = order[-last:]
    shares = _shares(len(order), weights, schedule)
    if weights is not None and last is None:  # each stays with the path that it was given for
        shares = [shares[i] for i in order]
    return [(paths[i], share) for i, share in zip(order, shares, strict=True)]
