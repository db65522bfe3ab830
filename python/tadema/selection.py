"""Which of a model's tensors an EMA tracks, and how it pairs them by name."""

from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from tadema_kernels.checks import is_strided

from .inventory import Entry, Inventory

Include = str | Iterable[str] | Callable[[str], bool] | None
BUFFER_MODES = ("average", "copy", "ignore")


def listed(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:5])
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5} more"


def require_same_names(where: str, missing: Collection[str], extra: Collection[str]) -> None:
    problems = []
    if missing:
        problems.append(f"lacks {listed(missing)}, which the EMA tracks")
    if extra:
        problems.append(f"has {listed(extra)}, which the EMA does not track")
    if problems:
        raise ValueError(f"{where} {', and '.join(problems)}")


class Selection:
    def __init__(self, buffers: str, include: Include, trainable_only: bool) -> None:
        if buffers not in BUFFER_MODES:
            raise ValueError(f"buffers must be one of {BUFFER_MODES}, not {buffers!r}")
        self.buffers = buffers
        self.trainable_only = trainable_only
        self._predicate = include if callable(include) else None
        self._patterns = None
        if include is not None and not callable(include):
            many = isinstance(include, Iterable) and not isinstance(include, str)
            self._patterns = list(include) if many else [str(include)]
            if not all(isinstance(item, str) for item in (self._patterns if many else [include])):
                raise TypeError("include takes name patterns, or a function of a name")

    def _includes(self, name: str) -> bool:
        if self._patterns is not None:
            return any(_matches(name, pattern) for pattern in self._patterns)
        return self._predicate is None or bool(self._predicate(name))

    def admitted(self, inventory: Inventory, places: Iterable[int]) -> list[int]:
        """Those of the entries that the filters other than `trainable_only` let through."""
        entries, tensors, buffers = inventory.entries, inventory.tensors, self.buffers != "ignore"
        # A sparse buffer is structure, such as a graph, and stays as it is in the live model.
        dense = [
            i for i in places if not entries[i].is_buffer or (buffers and is_strided(tensors[i]))
        ]
        if self._patterns is None and self._predicate is None:
            return dense
        return [i for i in dense if any(map(self._includes, entries[i].names))]

    def may_wait(self, entry: Entry) -> bool:
        """Whether the tensor is tracked only from the time it first requires a gradient."""
        return self.trainable_only and not entry.is_buffer

    def copies(self, entry: Entry) -> bool:
        return entry.is_exact or (entry.is_buffer and self.buffers == "copy")

    def first_choice(self, inventory: Inventory) -> tuple[list[int], list[int]]:
        """The entries to track from the start, and those that wait. Raises if a filter is empty."""
        if not inventory.entries:
            raise ValueError("there is no tensor to average; was the iterator already used up?")
        for pattern in self._patterns or ():
            if not any(_matches(name, pattern) for name in inventory.index):
                raise ValueError(
                    f"include pattern {pattern!r} matches none of {listed(inventory.index)}"
                )
        entries, tensors = inventory.entries, inventory.tensors
        chosen, waiting = self.admitted(inventory, range(len(entries))), []
        if self.trainable_only:
            waiting = [i for i in chosen if not (entries[i].is_buffer or tensors[i].requires_grad)]
            chosen = sorted(set(chosen).difference(waiting))
            if all(entries[i].is_buffer for i in chosen):
                raise ValueError(
                    "trainable_only leaves no parameter: none selected requires a gradient"
                )
        if not chosen:
            raise ValueError(f"include and buffers leave none of {listed(inventory.index)}")
        return chosen, waiting


def _matches(name: str, pattern: str) -> bool:
    """A glob on the whole name, or the name of a submodule."""
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
