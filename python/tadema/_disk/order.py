"""The order of checkpoints in training, as far as their names tell it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

Step = tuple[float, ...]
_UNITS = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_NUMBER = r"(\d+(?:\.\d+)?)([kKMB](?![a-zA-Z]))?"
NUMBER = re.compile(_NUMBER)


def _labelled(labels: str) -> re.Pattern[str]:
    return re.compile(rf"(?i:(?<![a-z])(?:{labels})s?)[=_-]?{_NUMBER}")


# The epoch comes first, since some trainers count the steps anew in each.
_COUNTERS = [_labelled("epoch|ep"), _labelled("step|iter|iteration|update")]
_SCORE = _labelled("acc|accuracy|loss|score|reward|bleu|ppl|fid|wer|psnr")


def _value(digits: str, unit: str) -> float:
    return float(digits) * _UNITS[unit]


def _counts(name: str) -> Step:
    """Its numbers, less the scores: those that are labelled as one, or have a fraction."""
    found = NUMBER.findall(_SCORE.sub("", name))
    return tuple(_value(digits, unit) for digits, unit in found if unit or digits.isdecimal())


def _steps_in(names: Sequence[str]) -> list[Step] | None:
    """By the numbers that every name labels as epoch or step, and then by all from the left."""
    labels = [label for label in _COUNTERS if all(map(label.search, names))]
    counts = list(map(_counts, names))
    line_up = len(set(map(len, counts))) == 1 or len({NUMBER.split(n)[0] for n in names}) == 1
    if not labels and not (all(counts) and line_up):
        return None
    steps = [
        (*(_value(*label.findall(name)[-1]) for label in labels), *own)
        for name, own in zip(names, counts, strict=True)
    ]
    return steps if len(set(steps)) == len(names) else None


def steps_of(paths: Sequence[Path]) -> list[Step] | None:
    """From the innermost part of the paths that differs, as in checkpoint-500/model.safetensors."""
    parts = zip(*(Path(os.path.abspath(path)).parts[::-1] for path in paths), strict=False)
    names = next((names for names in parts if len(set(names)) > 1), None)
    return _steps_in(names) if names else None


def families(names: Iterable[str]) -> dict[str, list[int]]:
    """The places of the names that differ only in their numbers, by their pattern."""
    found = defaultdict(list)
    for place, name in enumerate(names):
        found[NUMBER.sub("*", name)].append(place)
    return found


def order_of(paths: Sequence[Path]) -> list[int]:
    """Their places, oldest first. One such as last.ckpt stays, and a series is sorted around it."""
    order = list(range(len(paths)))
    for places in [order.copy()] if steps_of(paths) else families(map(str, paths)).values():
        if steps := steps_of([paths[i] for i in places]):
            for place, (_, i) in zip(places, sorted(zip(steps, places, strict=True)), strict=True):
                order[place] = i
    return order


def in_order(paths: Sequence[Path]) -> list[Path]:
    return [paths[i] for i in order_of(paths)]
