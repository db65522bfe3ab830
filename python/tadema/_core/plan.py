"""The tables that one update launches: one for all averages and the step, wherever that can be."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tadema_kernels import Guard, Stepped, Table, local, staging, tensors_in

from .._model.tensors import ModelLink
from .average import Average, Pairs, name_label
from .background import Twin


class Plan:
    """Fits the averages to the model as it is now. `optimizer` gathers an `OptimizerStates`."""

    def __init__(
        self,
        averages: Sequence[Average],
        model: ModelLink | None,
        backend: str | None,
        optimizer: Callable[..., Any] | None,
        *grads: tuple[Any, ...],
    ) -> None:
        self.optimizer: Any = None if optimizer is None else optimizer(*grads)
        self.pairs = [] if model is None else [a.follow(model.current()) for a in averages]
        for average, pairs in zip(averages, self.pairs, strict=True):
            if pairs.shadows[0].is_cuda:  # it must not be made in a capture
                average.clock.reserve(pairs.shadows[0].device)
        # A row has one device, and every shadow of its tensor.
        joint = (len(averages) == 1 and optimizer is None) or all(
            average.is_whole
            and average.device is None
            and pairs.places == self.pairs[0].places
            and not (optimizer and average.wants_background)
            for average, pairs in zip(averages, self.pairs, strict=True)
        )
        together = self.pairs if joint else []
        # Each table, and its part of the rate if it has only some of the averages.
        self.tables: list[tuple[Table, slice | None]] = []
        if optimizer is not None:
            table = _step_table(together, self.optimizer, grads, backend)
            self.tables.append((table, None if joint else slice(0)))
        elif joint:
            self.tables.append((_table(together, backend), None))
        for k, pairs in enumerate([] if joint else self.pairs):
            self.tables.append((_table([pairs], averages[k].backend), slice(k, k + 1)))
        self.parts = [table for table, _ in self.tables]
        for average in averages:
            average.heals_late |= any(table.lists for table in self.parts)
        # For a pass in the background, these take the place of all tables but the optimizer's.
        self.twins: list[tuple[Twin, slice | None]] = []
        if model and averages and all(map(_runs_in_background, averages, self.pairs)):
            self.twins = [
                (Twin(self.pairs[columns or slice(None)], model.built, table.backend), columns)
                for table, columns in self.tables[optimizer is not None :]
            ]


def _runs_in_background(average: Average, pairs: Pairs) -> bool:
    if not average.may_use_background:
        return False
    shadows, live = list(map(local, pairs.shadows)), list(map(local, tensors_in(pairs.cells)))
    if not all(tensor.is_cpu or tensor.is_cuda for tensor in shadows + live):
        return False
    return average.wants_background or any(map(staging.is_offloaded, shadows, live))


def _guards(members: list[Pairs]) -> list[Guard]:
    return list(dict.fromkeys([guard for pairs in members for guard in pairs.guards]))


def _table(members: list[Pairs], backend: str | None) -> Table:
    lead, shadows = members[0], [pairs.shadows for pairs in members]
    label = partial(name_label, lead.names, "the average", "the model")
    options: Any = {"copied": lead.copied, "guards": _guards(members), "backend": backend}
    return Table(shadows, lead.cells, label, owned=True, **options)


def _step_table(members: list[Pairs], optimizer: Any, grads: Any, backend: str | None) -> Table:
    """The averaged tensors in their own order, and then the stepped ones that are not averaged."""
    lead = members[0] if members else None
    names, cells, copied = (lead.names, lead.cells, lead.copied) if lead else ([], (), b"")
    unplaced = {id(param): i for i, param in optimizer.params.items()}
    # For each entry, its place among the optimizer's parameters, or -1.
    order = [unplaced.pop(id(tensor), -1) for tensor in tensors_in(cells)]
    order += unplaced.values()
    rest = tuple(optimizer.params[i] for i in unplaced.values())

    def label(i: int, written: bool) -> str:
        if i >= len(names):
            return str(optimizer.labels[order[i]])
        return name_label(names, "the average", "the model", i, written)

    return Table(
        [pairs.shadows + (None,) * len(rest) for pairs in members],
        # A stepped tensor stays the optimizer's own, even if the model rebinds it.
        tuple([optimizer.params.get(i, c) for i, c in zip(order, cells + rest, strict=True)]),
        label,
        backend=backend,
        copied=copied + bytes(len(rest)),
        guards=[optimizer.guard, *_guards(members)],
        stepped=Stepped(optimizer.states, optimizer.owners, order, grads),
        owned=True,
    )
