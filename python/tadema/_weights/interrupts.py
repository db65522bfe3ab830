"""Keeps Ctrl-C, or any handler that raises, from leaving a write half done.

CPython runs a handler where a Python function starts or resumes, after a call, and at the end of a
loop's body.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, far more slowly
import inspect
import io
import threading
from collections.abc import Callable, Generator
from contextlib import ContextDecorator
from functools import partial
from itertools import compress, repeat
from typing import Any

Action = Callable[[], None]
# Those by which people, timers and job schedulers stop a run. Windows lacks some.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_MOST_TRIES = 20


def uninterrupted(*actions: Action) -> None:
    """Runs the actions, and only then the handlers of any signals that came meanwhile."""
    signals = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    present = list(map(_signal.getsignal, signals))
    handlers = dict(compress(zip(signals, present, strict=True), map(callable, present)))
    arrived: Any = {}

    def note(number: int, frame: Any) -> None:
        # It stays installed if another handler raises while they are put back.
        handlers[number](number, frame) if arrived is None else arrived.setdefault(number)

    try:
        list(map(_signal.signal, handlers, repeat(note)))
        for action in actions:
            action()
    finally:
        numbers, arrived = arrived, None
        list(map(_signal.signal, handlers, handlers.values()))
        for number in numbers:
            handlers[number](number, inspect.currentframe())


def _hold(prepare: Callable[[], tuple[Action, Action]]) -> Generator[None, None, None]:
    enter, leave = prepare()
    not_begun, tries, error = [leave], _MOST_TRIES, None
    try:
        enter()
        del enter  # it may hold a gathered copy of the average
        yield
    finally:
        while not_begun and tries:  # an interrupt may come before the handlers are held back
            tries -= 1
            try:
                uninterrupted(lambda: not_begun.pop()())
            except BaseException as raised:
                error = raised
        if error is not None:
            raise error


class Swap(io.IOBase, ContextDecorator):
    """A context that is always left. `prepare` gives the actions that enter and leave it.

    An `__exit__` written in Python, such as `contextmanager`'s, can be interrupted before its first
    line. IOBase's is in C and only calls `close`, which here resumes `_hold` inside its `try`.
    """

    def __init__(self, prepare: Callable[[], tuple[Action, Action]]) -> None:
        self._prepare = prepare

    def _recreate_cm(self) -> "Swap":
        return Swap(self._prepare)

    def __enter__(self) -> None:  # type: ignore[override]
        if "close" in vars(self):
            raise RuntimeError("this context can be entered only once; ask for a new one")
        steps = _hold(self._prepare)
        try:
            next(steps)
            vars(self)["close"] = partial(next, steps, None)
        except BaseException:
            steps.close()
            raise
