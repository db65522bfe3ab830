"""Notices changes in the dicts of a model's modules, for a small part of the cost of a walk.

Every check is one loop that runs in C.
"""

from collections.abc import Sequence
from itertools import filterfalse
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any

from torch import nn

Slot = tuple[Any, str]  # one of a module's dicts, and a key in it
_owner, _key = itemgetter(0), itemgetter(1)
_parameters, _buffers, _modules = map(attrgetter, ("_parameters", "_buffers", "_modules"))


class SlotWatch:
    """Remembers the objects in some slots. `holds` raises KeyError if a key is gone."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.owners, self.keys = list(map(_owner, slots)), list(map(_key, slots))
        self.values = self.present()

    def present(self) -> list[Any]:
        return list(map(getitem, self.owners, self.keys))

    def holds(self) -> bool:
        return all(map(is_, map(getitem, self.owners, self.keys), self.values))


class StructureWatch:
    """Remembers the submodules, the size of every dict, the `vacant` slots, which hold None, and
    the sets of `unsaved` buffers' keys, since one of those may become a tensor to track.
    """

    _unsaved: Sequence[set[str]] = ()  # as in the pickles of release 0.1.0
    _unsaved_then: Sequence[set[str]] = ()

    def __init__(
        self, modules: Sequence[nn.Module], vacant: list[Slot], unsaved: list[set[str]]
    ) -> None:
        self._unsaved, self._unsaved_then = unsaved, list(map(set, unsaved))
        families = list(map(_modules, modules))
        owners = [*map(_parameters, modules), *map(_buffers, modules)]
        # Dicts compare their values fastest themselves, but that must mean identity.
        by_identity = {kind.__eq__ for kind in set(map(type, modules[1:]))} <= {nn.Module.__eq__}
        if by_identity and all(issubclass(kind, dict) for kind in set(map(type, families))):
            self._parents = list(filter(None, families))
            owners += filterfalse(None, families)
        else:
            self._parents = []
            owners += families
            vacant = vacant + [(family, key) for family in families for key, _ in family.items()]
        self._children = list(map(dict, self._parents))
        self._empty, self._sized = list(filterfalse(None, owners)), list(filter(None, owners))
        self._size = sum(map(len, self._sized))
        self._slots = SlotWatch(vacant) if vacant else None

    def holds(self) -> bool:
        # With every known key present, a dict can only have grown, so one sum shows additions.
        return (
            not any(self._empty)
            and sum(map(len, self._sized)) == self._size
            and self._parents == self._children
            and self._unsaved == self._unsaved_then
            and (self._slots is None or self._slots.holds())
        )
