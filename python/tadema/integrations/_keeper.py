"""What the callbacks share: an EMA's life beside a trainer that loads and replaces models."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import is_dtensor, local, whole

from .._core.background import wait_for_readers
from .._core.claim import Claim, Patch, after_each_step, layers_of
from .._core.clock import Timing
from .._torch.steps import only_relays
from ..ema import EMA
from ..group import EMAGroup
from ..schedules import Schedule, as_schedule, decay_of, weight_at, with_decay
from ._fingerprint import Fingerprint

TIMING = ("start_after", "every", "sync_every")
# Methods by which schedule-free and Lookahead optimizers rewrite the weights between steps.
_REWRITES = ("eval", "train", "backup_and_load_cache", "clear_and_load_backup", "sync_lookahead")


def _has_made_a_pass(timing: Timing, step: int) -> bool:
    if timing.every != "auto":
        return step >= timing.start_after + timing.every
    skipped = 0.0
    for t in range(1, step - timing.start_after + 1):
        weight, skipped = timing.split(t, skipped, weight_at(timing.schedule, t))
        if weight:
            return True
    return False


class Keeper:
    """Builds the EMA when it is first needed, unless the user has supplied one."""

    def __init__(self, decay: float | Schedule | EMA | None, options: Mapping[str, Any]) -> None:
        if isinstance(decay, EMAGroup):
            raise TypeError("a callback keeps one average; attach a group to the optimizer instead")
        self._supplied = isinstance(decay, EMA)
        if self._supplied and options:
            raise TypeError(f"a ready-made EMA has its own options; remove {', '.join(options)}")
        self._decay: Any = None if self._supplied else decay
        self._options = dict(options)
        self._ema = decay if isinstance(decay, EMA) else None
        self._averaged: nn.Module | None = None
        self.model: nn.Module | None = None  # the one that the trainer is running
        self._optimizers: list[Any] = []
        self._claims: list[Claim] = []
        self._skips: list[Tensor | None] = []  # of each step since the last `flush`
        self._fingerprint: Fingerprint | None = None  # between runs
        self._applied: list[EMA] = []  # the averages that the model holds, outermost first
        self._blocks = ExitStack()
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def _existing(self) -> EMA | None:
        return self._ema if self._supplied or self._averaged is self.model else None

    @property
    def ema(self) -> EMA:
        ema = self._existing
        if ema is None:
            if self.model is None:
                raise RuntimeError(
                    "there is no EMA yet: no trainer has shown this callback a model. Read `ema` "
                    "once the trainer is set up, or pass EMACallback a ready-made EMA"
                )
            ema = self._ema = EMA(self.model, self._decay, **self._options)
            self._averaged, self._fingerprint = self.model, None
        return ema

    @property
    def step(self) -> int:
        return 0 if self._existing is None else self._existing.step

    @property
    def shards(self) -> bool:
        if self._existing is not None:
            return not self._existing._average.is_whole
        return self._options.get("shard") not in (False, None)

    def unshare(self) -> None:
        """Spawned workers get the same memory, in which each would make every update."""
        average = self._existing and self._existing._average
        if average and average.target is None:
            average.settle()
            shared = {n: s for n, s in average.shadows.items() if s.is_cpu and local(s).is_shared()}
            if shared:
                average.replace({name: shadow.clone() for name, shadow in shared.items()})

    @property
    def _timing(self) -> Timing:
        if self._existing is not None:
            return self._existing._clock.timing
        given = {name: self._options[name] for name in TIMING if name in self._options}
        return Timing(as_schedule(0.999 if self._decay is None else self._decay), **given)

    def setting(self, name: str) -> Any:
        return decay_of(self._timing.schedule) if name == "decay" else getattr(self._timing, name)

    def assign(self, name: str, value: Any) -> None:
        """Changes a setting of the EMA, and of any that is built later."""
        if name == "decay":
            name, value = "schedule", with_decay(self._timing.schedule, value)
        elif name == "schedule":
            as_schedule(value)  # a bad value fails now
        if self._existing is not None:
            setattr(self._existing, name, value)
        if name == "schedule":
            self._decay = value
        else:
            self._options[name] = getattr(replace(self._timing, **{name: value}), name)

    def restart(self) -> None:
        """Makes the model's present weights the average, at step 0."""
        self._fingerprint = None
        if self._existing is not None:
            self._existing.reset()

    def load(self, state: Mapping[str, Any], to_train: bool) -> None:
        """The model already has the weights that go with `state`, which may be empty."""
        if not state:
            return self.restart()
        self.ema.load_state_dict(state)
        self._fingerprint = None if to_train else Fingerprint(self.ema)

    def _is_current(self) -> bool:
        """Whether the average has been updated, and no other weights were loaded since."""
        return self.step > 0 and not (
            self._fingerprint and self._fingerprint.was_replaced(self.ema)
        )

    def release(self) -> None:
        """Frees the EMA from an earlier run's optimizer, so that this run's can own it."""
        self.unfollow()
        if self._existing is not None:
            self._existing.release()

    def begin_training(self) -> None:
        if not self._is_current():
            self.restart()
        self._fingerprint, _ = None, self.ema

    def end_training(self, failed: bool = False) -> None:
        self.unfollow()
        if self._existing is not None and not failed:
            self._existing._average.settle()  # raises if the last update failed in the background
        if self._fingerprint is None and self._existing is not None:
            with suppress(RuntimeError):  # the run may have ended because its device failed
                self._fingerprint = Fingerprint(self.ema)

    def enter(self, keepers: Sequence["Keeper"]) -> None:
        """Applies the averages of all of a trainer's callbacks. The first has the last word."""
        self._apply([keeper.ema for keeper in reversed(keepers) if keeper._has_moved()])

    def _has_moved(self) -> bool:
        """Until then, the average may hold untrained weights."""
        return self._is_current() and _has_made_a_pass(self._timing, self.step)

    def _apply(self, averages: list[EMA]) -> None:
        with ExitStack() as blocks:
            for ema in averages:
                blocks.enter_context(ema.applied())
            self._blocks, self._applied = blocks.pop_all(), averages

    def leave(self) -> None:
        self._applied = []
        self._blocks.close()

    @contextmanager
    def live(self) -> Iterator[None]:
        """The model holds its live weights in this block, even during an evaluation."""
        averages = self._applied
        self.leave()
        try:
            yield
        finally:
            self._apply(averages)

    def watch(self, optimizers: Sequence[Any]) -> None:
        """Makes an optimizer's rewrites of the weights reach the live ones, never the average."""
        for optimizer in (layer for outer in optimizers for layer in layers_of(outer)):
            names = [name for name in _REWRITES if hasattr(type(optimizer), name)]
            # Accelerate's wrapper has `eval` whatever is inside it, and passes the call on.
            passes_on = only_relays(optimizer) and "eval" in vars(type(optimizer))
            if names and not passes_on and optimizer not in self._watched:
                self._watched.add(optimizer)
                for name in names:
                    Patch(optimizer, name, self._rewrite)

    def _rewrite(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        wait_for_readers()
        with self.live():
            renews = self._fingerprint is not None and self._is_current()
            result = method(*args, **kwargs)
            if renews:
                self._fingerprint = Fingerprint(self.ema)
            return result

    def state_dict(self, writes: bool, gathers: bool = True) -> dict[str, Any]:
        """Every rank must ask, since shards are gathered: trainers save this from one rank alone.

        A rank that `writes` nothing does not keep them. Without `gathers` each keeps its own.
        """
        with self.live():
            state = self.ema.state_dict() if self._is_current() else {}
        shadows = state.get("shadows", {}) if gathers else {}
        for name in [name for name, shadow in shadows.items() if is_dtensor(shadow)]:
            gathered = whole(shadows.pop(name))
            if writes:
                shadows[name] = gathered.cpu()
        return state

    def follow(self, optimizers: Sequence[Any], at_once: bool) -> None:
        """Updates after each real step: `at_once`, or else at the next `flush`."""
        if self._optimizers == optimizers:
            return
        self.unfollow()
        self._optimizers = list(optimizers)
        self.watch(optimizers)
        if self.ema.attached:
            return
        if at_once and len(optimizers) == 1:
            self._claims = [self.ema.attach(optimizers[0])]
            return
        self.ema._claim = Claim(self)
        self._claims = [
            self.ema._claim,
            *(after_each_step(o, self._skips.append) for o in optimizers),
        ]

    def flush(self) -> None:
        """One update for all the real steps since the last, with no wait for a scaler."""
        skips = self._skips.copy()
        self._skips.clear()
        flags = [skip.reshape(()) != 0 for skip in skips if skip is not None]
        if skips and self._claims[0]:
            skip = torch.stack(flags).all() if len(flags) == len(skips) else None
            self.ema._engine.update(skip)

    def unfollow(self) -> None:
        for claim in self._claims:
            claim.remove()
        self._optimizers, self._claims, self._skips = [], [], []
