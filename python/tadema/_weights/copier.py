"""Copies between lists of tensors that do not last: backups, exports and checkpoints."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from tadema_kernels import COPY, Link, Table

from .._core.average import name_label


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
