"""Keeps Ctrl-C from leaving a write half done, or the average in the live model.

CPython raises an interrupt where a Python function starts or resumes, after a call, and at the end
of a loop's body. No signal handler is touched, so this also serves a SIGTERM handler that exits.
"""

import io
from collections.abc import Callable, Generator
from contextlib import ContextDecorator
from functools import partial

Action = Callable[[], None]
_INTERRUPTS = (KeyboardInterrupt, SystemExit)
# So that an action which exits of its own accord is not repeated for ever.
_MOST_TRIES = 20
_collectives = 0


def note_collective() -> None:
    """Call before talking to other ranks, which would not follow a repeat of that."""
    global _collectives
    _collectives += 1


def to_the_end(action: Action, tries: int = _MOST_TRIES) -> None:
    """Runs `action`, which must be safe to repeat. An interrupt waits until it has run through."""
    before = _collectives
    try:
        action()
    except _INTERRUPTS:
        if tries > 1 and _collectives == before:
            to_the_end(action, tries - 1)
        raise


def _hold(prepare: Callable[[], tuple[Action, Action]]) -> Generator[None, None, None]:
    enter, leave = prepare()
    try:
        enter()
        del enter  # it may hold a gathered copy of the average
        yield
    finally:
        try:  # `to_the_end` alone could be interrupted as it starts
            leave()
        except _INTERRUPTS:
            to_the_end(leave)
            raise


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
