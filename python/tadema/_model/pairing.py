"""Pairs two sets of tensors by name, or says which names differ."""

from collections.abc import Callable, Collection, Mapping, Sequence

SAME_NAMES = "; tensors are paired by name, so use the same architecture and filters for both"


def listed(names: Collection[str]) -> str:
    shown = ", ".join(repr(name) for name in list(names)[:5])
    return shown if len(names) <= 5 else f"{shown} and {len(names) - 5} more"


def pair_by_name(
    tracked: Collection[str],
    index: Mapping[str, int],
    names: Sequence[str],
    where: str,
    unexpected: Callable[[list[int]], list[int]] = list,
    remedy: str = SAME_NAMES,
) -> list[int]:
    """The place in `where` of each tracked name. `names` has a name for each place.

    Raises if a name is missing, or if `unexpected` returns any of the places that are left over.
    """
    missing = [name for name in tracked if name not in index]
    places = [index[name] for name in tracked if name in index]
    taken = set(places)
    others = [i for i in range(len(names)) if i not in taken] if len(taken) < len(names) else []
    extra = [names[i] for i in unexpected(others)] if others else []
    problems = [f"lacks {listed(missing)}, which the EMA tracks"] if missing else []
    problems += [f"has {listed(extra)}, which the EMA does not track"] if extra else []
    if problems:
        raise ValueError(f"{where} {', and '.join(problems)}{remedy}")
    return places
