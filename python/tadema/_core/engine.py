"""The one update, behind an EMA, a group and a fused optimizer, and who may call it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing, is_initialized

from tadema_kernels import Link, Rate, Step, tick

from .._model.tensors import Model, ModelLink
from .._torch.steps import outside_compiler
from .._weights.blocks import OPEN, refuse_inside
from .._weights.interrupts import uninterrupted
from .._weights.receiver import Receiver
from ..schedules import checked_decay
from .average import Average, refuse_under_graph
from .background import Background, wait_for_readers
from .claim import Claim, after_each_step
from .healing import heal_before_reading
from .plan import Plan

_OWN_ATTRIBUTES = {"_model", "_clock", "_average", "_engine", "_given", "_start", "_receivers"}
_OWN_ATTRIBUTES |= {"_copiers", "_members", "_claim"}


def refuse_inside_applied(average: Average, model: ModelLink | None, action: str) -> None:
    """Raises if the average is applied, or if any average is to the tensors that it tracks."""
    if OPEN and model is not None:
        now = model.current()
        places = [now.index[name] for name in average.wanted(now) if name in now.index]
        refuse_inside(action, map(now.tensor, places), average)


class Engine:
    """Updates some averages of one model. With `optimizer`, as in `Plan`, it takes a step too."""

    def __init__(
        self,
        averages: Sequence[Average],
        model: ModelLink | None,
        backend: str | None,
        optimizer: Callable[..., Any] | None = None,
    ) -> None:
        self.averages, self.model, self.backend = averages, model, backend
        self._optimizer = optimizer
        self.link = self._new_link(model)
        self._other: tuple[ModelLink, Link[Plan]] | None = None

    def _new_link(self, model: ModelLink | None) -> Link[Plan]:
        link = Link(partial(Plan, self.averages, model, self.backend, self._optimizer))
        for average in self.averages:
            average.links.add(link)
        return link

    def link_of(self, model: ModelLink) -> tuple[ModelLink, Link[Plan]]:
        """For the engine's own model, or one that stands in for it."""
        if self.model is not None and model.is_of(self.model):
            return self.model, self.link
        if self._other is None or not model.is_of(self._other[0]):
            self._other = model, self._new_link(model)
        return self._other

    def update(
        self,
        skip: Tensor | None = None,
        stand_in: Model | None = None,
        grads: tuple[Any, ...] = (),
        step: Callable[[Tensor], Step] | None = None,
        decay: float | None = None,
        by_hand: bool = False,
    ) -> Plan | None:
        """Takes the rates, brings every link up to date, launches, and advances the clocks.

        All that can raise comes before the first write. The averages rest if `skip` is nonzero.
        """
        averages, model, link = self.averages, self.model, self.link
        if stand_in is not None:
            model, link = self.link_of(ModelLink(stand_in))
        else:
            self._other = None
        capturing = on_device = is_initialized() and is_current_stream_capturing()
        goes, weights, count, feeds = True, [], 0, False
        for average in averages:
            if OPEN:
                refuse_inside_applied(average, model, "an update")
            if average.background is not None:
                average.background.finish(block=False)
            if average.lent:
                average.take_back()
            on_device = on_device or average.clock.on_device
        if on_device or skip is not None:
            on_device, goes = self._choose_counter(skip, capturing, decay is not None)
        for average in averages:
            clock = average.clock
            weights.append(clock.weight(decay) if goes and not on_device else 0.0)
            if clock.count >= count:
                count = clock.count + 1
            if clock.timing.sync_every and goes and not on_device and clock.sync_rate():
                feeds = True
        rate = Rate(tuple(weights), count)

        plan, must_wait, feeds = None, False, feeds or on_device or rate.writes
        if feeds or step is not None:
            for average in averages:
                if average.background is not None and feeds:
                    average.settle()
            plan = link.current(grads)
            for average in averages:
                if average.target is not None and feeds:
                    average.target.take_up()
            if on_device:
                device = averages[0].first.device
                rate = tick([a.clock.wind(device, capturing) for a in averages], skip, self.backend)
            own_step = None if step is None else step(plan.optimizer.counts)
            tables = plan.tables
            # Nothing can make the holder of a shadow wait, and a graph replays on one stream.
            is_later = plan.twins and rate.writes and not capturing
            is_later = is_later and not any(a.lent or a.clock.captured for a in averages)
            if is_later:
                tables = tables[: step is not None]
            for table, columns in tables:
                table.launch(rate if columns is None else rate.select(columns), grads, own_step)
                own_step = None
            if step is not None:
                plan.optimizer.advance(grads[0], skip)
            if is_later:
                must_wait = not self._start_background(plan, rate, by_hand)

        for average in averages if goes else ():
            clock, average.source = average.clock, model
            if average.target is not None and feeds:
                if average.heals_late:
                    heal_before_reading(average, is_updating=True)
                average.target.write()
            if capturing:
                clock.captured = model
            if clock.timing.sync_every and (sync := clock.sync_rate(skip)):
                uninterrupted(partial(_sync, average, sync))
            else:
                clock.count, clock.past = clock.count + 1, clock.coming
        if must_wait:  # last, so that a Ctrl-C in this long wait finds the pass counted
            uninterrupted(averages[0].background.hold_back)
        return plan

    def _start_background(self, plan: Plan, rate: Rate, by_hand: bool) -> bool:
        background: Background = self.averages[0].background or Background()
        for average in self.averages:
            average.background = background
        parts = [
            (t, rate if columns is None else rate.select(columns)) for t, columns in plan.twins
        ]
        return background.start([part for part in parts if part[1].writes], not by_hand)

    def _choose_counter(
        self, skip: Tensor | None, capturing: bool, has_own_decay: bool
    ) -> tuple[bool, bool]:
        """Whether the device counts this update, and if not, whether the update happens."""
        for average in self.averages:
            if capturing:
                average.check_capturable()
            if capturing and average.clock.timing.every == "auto":
                raise RuntimeError(
                    'a CUDA graph cannot choose the passes of every="auto"; give every a number'
                )
            if has_own_decay and average.clock.captured is not None:
                refuse_under_graph("update(decay=...)")
        clocks = [average.clock for average in self.averages]
        if not has_own_decay and all(c.can_count_on(self.averages[0].first.device) for c in clocks):
            return bool(clocks), True
        if capturing:
            raise RuntimeError(
                "a CUDA graph would freeze the decay of a plain callable or of update(decay=...); "
                "use a schedule from tadema.schedules"
            )
        for average in self.averages:
            average.clock.to_host()
        return False, skip is None or not skip.item()


def _sync(average: Average, rate: Rate) -> None:
    average.settle()
    heal_before_reading(average, is_updating=True)
    wait_for_readers()
    if average.syncer is None or average.syncer.model is not average.source:
        average.syncer = Receiver(average, average.source, "the model")
    average.syncer.current()
    average.syncer.write(rate)
    average.syncer.write_masters(rate, repeats=True)
    average.clock.count, average.clock.past = average.clock.count + 1, average.clock.coming


class Averager:
    """What EMA and EMAGroup share. The user makes their updates, unless something has a claim."""

    _engine: Engine
    _claim: Claim | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """A misspelt or read-only setting would be accepted and ignored."""
        kind = type(self)
        if name[0] != "_" and not hasattr(kind, name) and kind.__module__.startswith("tadema."):
            settings = [key for key in dir(kind) if getattr(getattr(kind, key), "fset", None)]
            raise AttributeError(
                f"an {kind.__name__} has no setting {name!r}, only {', '.join(settings)}. "
                "For another option, build a new one and load this one's state_dict()"
            )
        object.__setattr__(self, name, value)

    def _attributes(self) -> dict[str, Any]:
        """Those that a subclass has added, which belong in a pickle."""
        return {key: value for key, value in vars(self).items() if key not in _OWN_ATTRIBUTES}

    @property
    def attached(self) -> bool:
        """Whether something else makes the updates, so that `update()` must not be called."""
        return bool(self._claim)

    def _refuse_if_attached(self, remedy: str) -> None:
        if self._claim:
            raise RuntimeError(
                f"this average is already updated by {self._claim}, so each step would count "
                f"twice; {remedy}"
            )

    def update(self, model: Model | None = None, *, decay: float | None = None) -> None:
        """Moves the average towards the model. Another `model` is paired with it by name.

        A `decay` takes the schedule's place for this update alone.
        """
        # Spelt out: dynamo passes over a frame that never names torch, and compiles its callees.
        if torch.compiler.is_dynamo_compiling():
            return outside_compiler(partial(self.update, decay=decay), model)
        if self._claim is not None:
            self._refuse_if_attached("remove this call to update()")
        if decay is not None:
            decay = checked_decay("decay", decay)
        self._engine.update(None, model, (), None, decay, True)

    def attach(self, optimizer: torch.optim.Optimizer) -> Claim:
        """Updates after each real step of `optimizer`, until `remove()` is called on the result."""
        self._refuse_if_attached("of several optimizers, attach only the one that steps last")
        self._claim = after_each_step(optimizer, self._engine.update)
        return self._claim

    def release(self) -> None:
        """Frees it from its optimizer, and from CUDA graphs, which must not replay again."""
        if self._claim is not None and not isinstance(self._claim.holder(), Averager):
            self._claim.remove()
        for average in self._engine.averages:
            if average.clock.captured is not None:
                average.clock.captured = None
                average.clock.read()  # the replays that the host has not counted
