"""Updates that run beside the training step: on a side stream, and for the CPU kernel in a thread.

A pass reads the weights while the next forward pass runs, so whatever writes them must wait:

- Buffers and small tensors are copied first, on the training stream.
- The other weights are left to be read until the next optimizer step, but only once one round
  has shown that nothing else writes them. Until then the training stream waits at once.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from itertools import compress
from operator import attrgetter
from threading import Event
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tadema_kernels import COPY, Link, Rate, Table, is_capturing, local, staging, tensors_in

from .._model.tensors import ModelTensors
from .._torch.modules import TemporaryHook, export_hooks_of, parameters_of
from .._torch.steps import outside_compiler, running_wrapper
from .._weights.interrupts import uninterrupted
from .average import Pairs
from .memory import allocate

_SMALL = 4096  # elements; a script may clamp such a tensor, a temperature say, at any time
EARLY_BYTES = 64 << 20  # the most that is copied first; with more, the training stream waits
_version = attrgetter("_version")
_ALL: "weakref.WeakSet[Background]" = weakref.WeakSet()


@cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One thread, since each would start a pool of its own for the CPU kernel."""
    return ThreadPoolExecutor(1, "tadema")


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


@cache
def _install_hooks() -> None:
    # For good: torch is iterating over its hooks whenever one of them could be removed.
    register_optimizer_step_pre_hook(_before_step)
    if hasattr(os, "register_at_fork"):  # the thread would not go on in the child
        os.register_at_fork(before=lambda: wait([b.job.done for b in _ALL if b.job]))


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _ALL:
        return None
    closure = kwargs.get("closure")
    # Lightning runs the forward pass in a closure, which these call before they write anything.
    is_known = type(optimizer).__module__.startswith(("torch.optim.", "tadema.optim."))
    if closure is None or not is_known or torch.compiler.is_dynamo_compiling():
        return outside_compiler(_tell_all, optimizer)

    def closure_then_wait() -> Any:
        loss = closure()
        _tell_all(optimizer)
        return loss

    return args, {**kwargs, "closure": closure_then_wait}


def _tell_all(optimizer: Any) -> None:
    for background in list(_ALL):
        background.before_step(optimizer)


def wait_for_readers() -> None:
    """Call it before writing to any model."""
    for background in list(_ALL):
        background.before_known_write()


class Job:
    """One pass. It keeps what it reads alive until the training stream has waited for it."""

    def __init__(self, launch: Callable[..., None], devices: set[torch.device]) -> None:
        self._training = [torch.cuda.current_stream(d) for d in devices if d.type == "cuda"]
        self._streams = [_side_stream(stream.device) for stream in self._training]
        for side, training in zip(self._streams, self._training, strict=True):
            side.wait_stream(training)
        self._launch: Any = launch
        self._events: list[Any] = []
        self._is_read = Event()  # the events are there, and mark the end of all reading
        self._waiting: set[Any] = set()  # the streams that already wait for them
        self.done: Future[None] = Future()

    def run_here(self) -> None:
        try:
            self._run()
        except BaseException:
            self.wait_until_read()
            raise
        self.done.set_result(None)

    def run_in_thread(self) -> None:
        try:
            self.done = _worker(os.getpid()).submit(self._run, to_the_end=True)
        except RuntimeError:  # every pool is closed once the main thread has ended
            self.run_here()

    def _run(self, to_the_end: bool = False) -> None:
        try:
            with ExitStack() as stack:
                for stream in self._streams:
                    stack.enter_context(torch.cuda.stream(stream))
                self._launch(self._mark_read)
        finally:
            self._mark_read()
        for event in self._events if to_the_end else ():  # the thread may be the last owner
            event.synchronize()

    def _mark_read(self) -> None:
        if not self._is_read.is_set():
            try:
                self._events = [stream.record_event() for stream in self._streams]
            finally:
                self._is_read.set()

    def wait_until_read(self) -> None:
        """Holds back the stream that began the pass, and the current one if that is another."""
        self._is_read.wait()
        # A capture begins on an idle device, and a forked process cannot use CUDA.
        if self._events and torch.cuda.is_initialized() and not is_capturing():
            for training, event in zip(self._training, self._events, strict=True):
                streams = {training, torch.cuda.current_stream(training.device)} - self._waiting
                for stream in streams:
                    stream.wait_event(event)
                self._waiting |= streams
        self._launch = None


def _foresees_writes(model: ModelTensors) -> bool:
    """Only a module announces a load, and one with its own `train` may merge an adapter in it."""
    merged = (p for module in model.merging for p in parameters_of(module).values())
    return bool(model.modules) and all(p is None or p.numel() <= _SMALL for p in merged)


class Twin:
    """A plan's table of averages, over tensors that the model cannot move or rebind."""

    def __init__(self, members: Sequence[Pairs], model: ModelTensors, backend: str | None) -> None:
        lead = self.lead = members[0]
        live = list(map(local, tensors_in(lead.cells)))
        self.shadows = [tuple(map(local, pairs.shadows)) for pairs in members]
        self.devices = {tensor.device for tensor in live}
        self.threaded = any(shadow.is_cpu for shadow in self.shadows[0])
        self.staged = all(map(staging.is_offloaded, self.shadows[0], live))
        is_early = [
            place in lead.model.buffers or tensor.numel() <= _SMALL
            for place, tensor in zip(lead.places, live, strict=True)
        ]
        early_bytes = sum(tensor.nbytes for tensor in compress(live, is_early))
        self.can_defer = early_bytes <= EARLY_BYTES and _foresees_writes(model)
        # A write through `state_dict()`, as a distributed checkpoint makes, is announced by that.
        self.hooks = [*model.load_hooks, *map(export_hooks_of, model.modules)]
        self.early = [i for i, early in enumerate(is_early) if early and self.can_defer]
        self.late = [lead.cells[i] for i, early in enumerate(is_early) if not early]
        self._copies: tuple[Tensor, ...] = ()
        self._copier = Link(lambda *pair: Table([pair[0]], pair[1], loose=True, copying=True))
        self._backend = backend

    def sources(self, defers: bool) -> tuple[Tensor, ...]:
        live = [local(tensor).detach() for tensor in tensors_in(self.lead.cells)]
        if defers and self.early:
            early = tuple(map(live.__getitem__, self.early))
            self._copies = self._copies or tuple(allocate(early))
            pair = self._copies, early
            self._copier.current(pair).launch(COPY, pair)
            for i, copy in zip(self.early, self._copies, strict=True):
                live[i] = copy
        return tuple(live)

    def launch(self, sources: tuple[Tensor, ...], rate: Rate) -> None:
        table = Table(self.shadows, sources, backend=self._backend, copied=self.lead.copied)
        table.launch(rate)


@torch.no_grad()
def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """They show a write through `.data`, which no version counter does."""
    floats = [t for t in map(local, tensors) if t.is_floating_point()]
    wide = [torch.promote_types(tensor.dtype, torch.float32) for tensor in floats]
    return [torch.linalg.vector_norm(t, dtype=d) for t, d in zip(floats, wide, strict=True)]


class Background:
    """The running pass of some averages, and what is known of who writes their model."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self._only_steps_write: bool | None = None  # unknown until one round has been watched
        self._watched: tuple[list[Tensor], list[int], list[Tensor] | None] | None = None
        self._hooked: list[dict[Any, Any]] = []
        _install_hooks()
        _ALL.add(self)

    def __del__(self) -> None:
        self._hook([])
        if self.job is not None and self.job.done.done():  # a side stream may still use its memory
            self.job.wait_until_read()

    def _hook(self, hooked: list[dict[Any, Any]]) -> None:
        if hooked is not self._hooked:
            for hooks in self._hooked:
                hooks.pop(id(self), None)
            self._hooked = hooked
            for hooks in hooked:
                hooks[id(self)] = TemporaryHook(wait_for_readers)

    def start(self, parts: list[tuple[Twin, Rate]], is_attached: bool) -> bool:
        """Call `finish` first. Unless it returns True, call `hold_back` before training goes on."""
        twins = [twin for twin, _ in parts]
        if self._watched is not None:  # no step was seen since the last pass
            self._only_steps_write = False
        is_foreseen = is_attached and all(twin.can_defer for twin in twins)
        defers = is_foreseen and self._only_steps_write is True
        self._watched = None
        if is_foreseen and self._only_steps_write is not False:
            late = [tensor for twin in twins for tensor in tensors_in(twin.late)]
            late = [tensor for tensor in late if not tensor.is_inference()]
            self._watched = late, list(map(_version, late)), None if defers else _norms(late)
        if defers:
            self._hook(twins[0].hooks)
        *others, (last, sources, rate) = [(t, t.sources(defers), rate) for t, rate in parts]

        def launch(mark_read: Callable[[], None]) -> None:
            for twin, own_sources, own_rate in others:
                twin.launch(own_sources, own_rate)
            with staging.reporting(mark_read if last.staged else None):
                last.launch(sources, rate)

        devices = set().union(*[twin.devices for twin in twins])
        job = Job(launch, devices)
        keep = partial(setattr, self, "job", job)
        if any(twin.threaded for twin in twins):
            uninterrupted(job.run_in_thread, keep)
        else:
            job.run_here()
            keep()
        return defers

    def hold_back(self) -> None:
        """Keeps training from writing the weights until they have been read."""
        if self.job is not None:
            self.job.wait_until_read()

    def before_known_write(self) -> None:
        self._watched = None
        self.hold_back()

    def before_step(self, optimizer: Any) -> None:
        self.hold_back()
        if self._watched is None or is_capturing():
            return
        (tensors, versions, norms), self._watched = self._watched, None
        # Schedule-free optimizers, and wrappers such as Lookahead, rewrite weights for evaluation.
        rewrites = hasattr(type(optimizer), "eval") or running_wrapper(optimizer) is not None
        self._only_steps_write = (
            not rewrites
            and list(map(_version, tensors)) == versions
            and (norms is None or all(map(torch.equal, _norms(tensors), norms)))
        )

    def finish(self, block: bool = True) -> None:
        """Waits for the pass, or without `block` only looks at it. Raises if it has failed."""
        job = self.job
        if job is None or not (block or job.done.done()):
            return
        error = job.done.exception()
        if block or error is not None:
            job.wait_until_read()  # the job stays, for a later reader on another stream
        if error is not None:
            self.job = None
            raise RuntimeError(
                "the last update failed in the background, and may have reached only some of the "
                f"average's tensors; load a checkpoint to undo it. The cause: {error}"
            ) from error
