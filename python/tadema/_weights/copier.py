"""Copies between lists of tensors that do not last: backups, exports and checkpoints."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from tadema_kernels import COPY, Link, Table

from .._core.average import name_label
from .._core.memory import allocate
from .._core.slabs import ask_for_huge_pages

_base = attrgetter("_base")


class Copier(Link[Table]):
    """All or nothing, in one launch a device. It keeps no tensor alive."""

    def __init__(self, backend: str | None, into: str, out_of: str) -> None:
        self._names: list[str] = []
        label = partial(name_label, self._names, into, out_of)
        options = {"backend": backend, "loose": True, "copying": True}
        super().__init__(lambda targets, sources: Table([targets], sources, label, **options))  # type: ignore[arg-type]

    def prepare(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor], names: list[str]
    ) -> Callable[[], None]:
        """Checks the pairs, and returns the function that copies them."""
        self._names[:] = names
        pairs = tuple(targets), tuple(sources)
        return partial(self.current(pairs).launch, COPY, pairs)


class Cloner(Copier):
    """Makes backups. Between two it keeps their views, which are slow to make, but no memory."""

    _spare: Any = None  # the device asked for, the views, and their slabs with the sizes of those

    def clone(self, tensors: Sequence[Tensor], names: list[str], device: Any) -> list[Tensor]:
        copies = self._refilled(tuple(tensors), device)
        if copies is None:
            on_cpu = all(t.is_cpu for t in tensors) if device is None else device.type == "cpu"
            copies = allocate(tensors, None, device, sealed=on_cpu)
            self.prepare(copies, tensors, names)()
        return copies

    def _refilled(self, tensors: tuple[Tensor, ...], device: Any) -> list[Tensor] | None:
        (asked, copies, slabs), self._spare = self._spare or (None, [], []), None
        if not copies or asked != device or self.built is None:
            return None
        for storage, size in slabs:
            ask_for_huge_pages(storage.resize_(size))
        # The table pairs equal layouts, so it holds only if the views fit these tensors too.
        if not self.built.check(pairs := (tuple(copies), tensors)):
            return None
        self.built.launch(COPY, pairs)
        return copies

    def take_back(self, copies: list[Tensor], device: Any) -> None:
        """Frees the memory of copies that nobody will read again."""
        bases = dict(zip(map(id, found := list(map(_base, copies))), found, strict=True))
        if id(None) not in bases:
            storages = [base.untyped_storage() for base in bases.values()]
            self._spare = device, copies, [(storage, storage.nbytes()) for storage in storages]
            for storage in storages:
                storage.resize_(0)
