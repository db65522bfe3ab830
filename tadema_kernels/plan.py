"""Turns lists of tensors into launches, and keeps those while the tensors stay where they are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from . import backends, staging
from .capture import check_capturable, is_capturing
from .checks import KERNEL_DTYPES, Label, check_pairs, check_step, list_label
from .dtensor import check_sharded_alike
from .launchers import Launcher, Rows
from .lists import Column, Lists, Tensors
from .rate import Rate, scramble
from .reference_kernel import step_tensor, update_pair
from .step import Step


class Work(NamedTuple):
    table: object
    launchers: Sequence[Launcher]
    leftovers: Sequence[int]  # the entries that no kernel takes
    held: tuple[Column, ...] = ()
    copied: bytes = b""


def _check_sharding(lists: Lists, label: Label) -> None:
    for i, param in enumerate(lists.params):
        name = label(i, False)
        for shadows in lists.shadows if lists.is_averaged(i) else ():
            check_sharded_alike(shadows[i], param, label(i, True), name)
        for other in (lists.grads[i], *lists.states_of(i)) if lists.is_stepped(i) else ():
            check_sharded_alike(other, param, "its gradient or optimizer state", name)


def _check_capturable(lists: Lists, label: Label) -> None:
    for i, param in enumerate(lists.params):
        sides = [(param, False)] if lists.is_averaged(i) or lists.is_stepped(i) else []
        sides += [(shadows[i], True) for shadows in lists.shadows if lists.is_averaged(i)]
        for tensor, written in sides:
            if isinstance(tensor, Tensor):  # anything else gets an error of its own
                check_capturable(tensor, label(i, written))


class Plan:
    """Owns the work table of one set of lists. It rechecks every tensor on every call, so it can
    be handed any lists at any time.

    A `copying` plan is only given rates that copy or skip, so its destinations may overlap.
    A `holding` one keeps its last tensors alive, which halves the cost of knowing them again.
    """

    def __init__(
        self, backend: str | None = None, copying: bool = False, holding: bool = False
    ) -> None:
        backends.check_name(backend)
        self.backend = backend
        self.copying = copying
        self.holding = holding
        self.work = Work(None, (), ())  # the last that was read
        self._sharded = False  # whether it has met a DTensor
        self._sharding_checked: Work | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.backend, self.copying, self.holding)

    def read(self, lists: Lists) -> Work:
        """The work for these lists: the same object as last time only if nothing has moved."""
        if not self._sharded:
            work = self._read(lists)
            if not (work.leftovers and lists.has_dtensors(work.leftovers)):
                return work
            self._sharded = True
        return self._read(lists.localise())

    def _read(self, lists: Lists) -> Work:
        native = backends.table_builder(self.backend)
        if native is None:
            return Work(None, (), range(len(lists.params)))
        work, lasting = self.work, lists.lasting_columns()
        columns = (*lasting, lists.grads) if lists.owners else lasting
        table = native.read_table(
            columns, len(lists.shadows), lists.copied, lists.owners, work.table, len(work.held)
        )
        if table is not work.table:
            parts, leftovers = native.contents(table)
            found = [backends.launcher(self.backend, Rows(*part)) for part in parts]
            launchers = [launcher for launcher in found if launcher is not None]
            if len(launchers) < len(found):
                launchers, leftovers = [], range(len(lists.params))
            held, copied = lasting if self.holding else (), lists.copied
            work = self.work = Work(table, launchers, leftovers, held, copied)
        return work

    def check(self, work: Work, lists: Lists, label: Label) -> None:
        """Raises unless `run` can do all of `work`."""
        if is_capturing():
            _check_capturable(lists, label)
        if self._sharded and work is not self._sharding_checked:
            _check_sharding(lists, label)
            self._sharding_checked = work
        if not work.leftovers:
            return
        lists = lists.shards or lists
        averaged = list(filter(lists.is_averaged, work.leftovers))
        stepped = list(filter(lists.is_stepped, work.leftovers))
        for shadows in lists.shadows:
            check_pairs(shadows, lists.params, averaged, label, self.copying)
        for i in stepped:
            check_step(lists.params[i], lists.grads[i], lists.states_of(i), label(i, False))
        if self.backend in (None, "reference"):
            return
        # A pair across two devices is the reference's under any back end.
        averaged = [i for i in averaged if lists.shadows[0][i].device == lists.params[i].device]
        named = [(lists.shadows[0][i], label(i, True)) for i in averaged]
        for tensor, name in named + [
            (lists.params[i], label(i, False)) for i in averaged + stepped
        ]:
            backends.choose(self.backend, tensor.device)
            if type(tensor) not in (Tensor, Parameter) or tensor.dtype not in KERNEL_DTYPES:
                raise backends.BackendUnavailableError(
                    f"the {self.backend!r} back end cannot take {name}, a "
                    f"{type(tensor).__name__} of {tensor.dtype}; leave the backend unset"
                )

    def run(self, work: Work, lists: Lists, rate: Rate, step: Step | None = None) -> None:
        if step is None and rate.skips:
            return
        lists = lists.shards or lists
        increment_version(lists.written)
        for launcher in work.launchers:
            launcher(rate.on(launcher.device), step.on(launcher.device) if step else None)
        if not work.leftovers:
            return
        # All steps come first, since a leftover may share memory with another.
        if step is not None:
            for i in filter(lists.is_stepped, work.leftovers):
                param, grad = lists.params[i], lists.grads[i]
                step_tensor(param, grad, lists.states_of(i), step, *lists.owner_of(i))
        for k, shadows in enumerate(lists.shadows):
            if not (own_rate := rate.for_shadow(k)).skips:
                self._average_leftovers(work, lists, shadows, own_rate)

    def _average_leftovers(self, work: Work, lists: Lists, shadows: Column, rate: Rate) -> None:
        offloaded = []
        for i in filter(lists.is_averaged, work.leftovers):
            pair = (shadows[i], lists.params[i], bool(lists.copied[i]))
            if self.backend != "reference" and staging.is_offloaded(*pair[:2]):
                offloaded.append(pair)
            else:
                update_pair(*pair[:2], rate, i, pair[2])
        on_host = Plan(copying=self.copying)
        for number, (targets, staged, copied) in enumerate(staging.batches(offloaded)):
            # Pieces count their elements from 0, so each batch needs rounding bits of its own.
            own_rate = replace(rate, seed=rate.seed ^ scramble(number))
            on_host.prepare(targets, staged, copied=copied)(own_rate)

    def repeat(self, shadows: Tensors, params: Tensors, copied: bytes | None, rate: Rate) -> bool:
        """`prepare` and its update, where the last table still holds and has a row for every pair.

        Otherwise it does nothing, and returns False. After a training step has emptied the caches,
        each Python call costs microseconds, and this makes a third as many.
        """
        table, launchers, leftovers, held, flags = self.work
        if (
            table is None
            or leftovers
            or self._sharded
            or not rate.weight  # a skip, or a rate that the device decides
            or rate.device_step is not None
            or is_capturing()  # `check` has more to check then
            or (1 in flags if copied is None else copied != flags)
            or not backends.table_builder(self.backend).holds(table, (shadows, params), len(held))
        ):
            return False
        increment_version(shadows)
        for launcher in launchers:
            launcher(rate, None)
        return True

    def prepare(
        self,
        shadows: Tensors,
        params: Tensors,
        label: Label = list_label,
        copied: bytes | None = None,
    ) -> Callable[[Rate], None]:
        """Checks every pair, and returns the function that updates them, to be called at once."""
        lists = Lists.of_pairs(shadows, params, copied)
        work = self.read(lists)
        self.check(work, lists, label)
        return partial(self.run, work, lists)
