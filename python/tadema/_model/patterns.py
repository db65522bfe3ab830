"""Matches names against the patterns of a filter, at a cost that their number does not raise."""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate

_WILDCARDS = re.compile(r"\[.*\]|[*?]", re.DOTALL)


class Patterns:
    """Each is a glob on the whole name, or the name of a submodule.

    A glob is filed under its rarest run of plain characters, and tried only on names that have it.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._all = set(patterns)
        runs = {p: set(_WILDCARDS.split(p)) for p in self._all if _WILDCARDS.search(p)}
        uses = Counter(run for own in runs.values() for run in own)
        self._globs: dict[str, list[str]] = {}
        for glob, own in runs.items():
            rarest = min(own - {""}, key=lambda run: (uses[run], -len(run)), default="")
            self._globs.setdefault(rarest, []).append(glob)
        self._lengths = set(map(len, self._globs))

    def matching(self, name: str) -> set[str]:
        found = self._all.intersection(accumulate(name.split("."), "{}.{}".format))
        runs = {name[i : i + n] for n in self._lengths for i in range(len(name) - n + 1)}
        globs = (glob for run in runs for glob in self._globs.get(run, ()))
        return found.union(glob for glob in globs if fnmatchcase(name, glob))
