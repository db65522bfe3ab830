"""One launch for several averages of a model, for an optimizer's step, or for both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any

import torch
from torch import Tensor

from tadema_kernels.lists import Column, Lists, Tensors
from tadema_kernels.plan import Plan, Work
from tadema_kernels.rate import SKIP, Rate
from tadema_kernels.step import MAX_STATES, Step

from .copying import fits
from .ema import EMA
from .inventory import Inventory, Model
from .shadows import Binding


@dataclass(frozen=True, eq=False)
class Stepped:
    """The parameters that an optimizer has stepped so far, with their states, groups and slots."""

    params: Tensors
    states: list[tuple[Tensor, ...]]
    owners: list[bytes]
    labels: list[str]

    def states_fit(self) -> bool:
        """False once a parameter has been moved, cast or laid out anew under its states."""
        return all(
            fits(state, param, param.dtype, param.device)
            for param, states in zip(self.params, self.states, strict=True)
            for state in states
        )


def _joint_rate(rates: Sequence[Rate]) -> Rate:
    moving = [rate for rate in rates if not rate.skips]
    if len(rates) == 1 or not moving:
        return moving[0] if moving else SKIP
    remote = next((rate for rate in rates if rate.decay is not None), None)
    if remote is None:
        step = max(rate.step for rate in rates)
        return Rate(tuple(rate.weight for rate in rates), step=step)
    like: Any = remote.decay
    decays = [torch.full_like(like, 1 - r.weight) if r.decay is None else r.decay for r in rates]
    return replace(remote, decay=torch.stack(decays))


class _Layout:
    """The averaged tensors, in their own order, and then the stepped ones that are not averaged."""

    def __init__(self, bindings: Sequence[Binding], stepped: Stepped | None) -> None:
        self.bindings, self.stepped = bindings, stepped
        lead = bindings[0] if bindings else None
        params, copied = (list(lead.live), lead.lists.copied) if lead else ([], b"")
        self.labels = [lead.label(i, False) for i in range(len(params))] if lead else []
        shadows = tuple(binding.shadows for binding in bindings)
        written = tuple(shadow for column in shadows for shadow in column)
        if stepped is None:
            self.lists = Lists(shadows, tuple(params), copied, written)
            return
        place = {id(param): i for i, param in enumerate(stepped.params)}
        # For each entry, its place among the stepped parameters, or -1, where the Nones are.
        self.places = [place.pop(id(param), -1) for param in params] + list(place.values())
        params += [stepped.params[i] for i in place.values()]
        self.labels += [stepped.labels[i] for i in place.values()]
        states = [(*own, *[None] * MAX_STATES) for own in (*stepped.states, ())]
        owners = [*stepped.owners, bytes(16)]
        self.lists = Lists(
            tuple(column + (None,) * len(place) for column in shadows),
            tuple(params),
            copied + bytes(len(place)),
            written,
            tuple(tuple(states[i][k] for i in self.places) for k in range(MAX_STATES)),
            owners=b"".join(owners[i] for i in self.places),
        )

    def with_grads(self, grads: Column, averaging: bool) -> Lists:
        if self.stepped is None:
            return self.lists
        in_order = tuple(map((*grads, None).__getitem__, self.places))
        moved = tuple(compress(self.stepped.params, map(is_not, grads, repeat(None))))
        own = self.lists
        written = own.written + moved if averaging else moved
        return Lists(own.shadows, own.params, own.copied, written, own.states, in_order, own.owners)

    def label(self, i: int, written: bool) -> str:
        return self.bindings[0].label(i, True) if written else self.labels[i]


class JointUpdate:
    def __init__(self, members: Sequence[EMA], backend: str | None) -> None:
        self.members = members
        self._plan = Plan(backend, holding=True)
        self._layout: _Layout | None = None
        self._work: Work | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return JointUpdate, (self.members, self._plan.backend)

    @property
    def had_leftovers(self) -> bool:
        return self._work is not None and bool(self._work.leftovers)

    def _read(
        self, bindings: list[Binding], stepped: Stepped | None, grads: Column, averaging: bool
    ) -> tuple[_Layout, Lists, Work]:
        layout = self._layout
        if (
            layout is None
            or layout.stepped is not stepped
            or len(layout.bindings) != len(bindings)
            or not all(map(is_, layout.bindings, bindings))
        ):
            layout = self._layout = _Layout(bindings, stepped)
        lists = layout.with_grads(grads, averaging)
        return layout, lists, self._plan.read(lists)

    def run(
        self,
        skip: Tensor | None = None,
        model: Model | None = None,
        stepped: Stepped | None = None,
        grads: Column = (),
        step: Step | None = None,
    ) -> bool:
        """Checks everything, and only then steps and averages.

        Returns False, and does neither, if the states must first follow their parameters.
        """
        members = self.members
        ticks = [member._begin(skip) for member in members]
        source: Any = members[0]._look_at(model) if members else None
        idle = [rate.skips and tick.sync.skips for tick, rate in ticks]
        # The joint table vouches for the shadows' layout, unless it has leftovers.
        bindings = [] if step is None and all(idle) else _bind_together(members, source)
        rate = _joint_rate([rate for _, rate in ticks]) if bindings else SKIP
        if bindings or step is not None:
            layout, lists, work = self._read(bindings, stepped, grads, not rate.skips)
            recast = work is not self._work and bindings and not bindings[0].same_dtypes()
            if bindings and (work.leftovers or recast):
                bindings = [member._shadows.bind(source) for member in members]
                layout, lists, work = self._read(bindings, stepped, grads, not rate.skips)
            is_new, self._work = work is not self._work, work
            if is_new and work.leftovers and stepped and not stepped.states_fit():
                return False
            self._plan.check(work, lists, layout.label)
        own: Sequence[Binding | None] = bindings or [
            None if rests else member._shadows.bind(source)
            for member, rests in zip(members, idle, strict=True)
        ]
        feeds = list(map(EMA._prepare_feed, members, own))

        if bindings or step is not None:
            self._plan.run(work, lists, rate, step)
        for member, (tick, alone), binding, feed in zip(members, ticks, own, feeds, strict=True):
            if binding and not bindings:
                binding.run(alone)
            member._finish(tick, source, binding, feed)
        return True


def _bind_together(members: Sequence[EMA], source: Inventory) -> list[Binding]:
    """Nothing unless all fit one table, whose rows are on one device and have every shadow."""
    if any(member._shadows.is_apart for member in members):
        return []
    bindings = [member._shadows.bind(source, verify=False) for member in members]
    return bindings if all(b.picked == bindings[0].picked for b in bindings[1:]) else []
