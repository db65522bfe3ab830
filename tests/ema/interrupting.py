"""Delivers Ctrl-C at a chosen one of the points where CPython runs signal handlers."""

import _thread
import signal
from contextlib import contextmanager

# An interrupt there leaves torch's own modes switched, which no caller can prevent.
TORCH_MODES = ("autograd/grad_mode.py", "utils/_contextlib.py")


class _Pending:
    """`PENDING[number]` makes a signal pending. Unlike a call, it does not also run the handler."""

    __getitem__ = staticmethod(_thread.interrupt_main)


PENDING = _Pending()


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


class Interrupter:
    """A SIGINT handler that renews its signal, so the interpreter calls it wherever it can.

    It raises `error` at the points whose numbers are in `at`. Without any, it lists the `points`.
    """

    def __init__(self, at=(), error=KeyboardInterrupt):
        self.at, self.error = set(at), error
        self.points, self.count, self.armed = [], 0, False

    def _handle(self, number, frame):
        if not self.armed:
            return
        due = False
        if not frame.f_code.co_filename.endswith(TORCH_MODES):
            self.count += 1
            due = self.count in self.at
            if not self.at:
                self.points.append(_stack(frame))
        # Renewed last, as Python 3.10 also runs handlers at a jump.
        if due:
            PENDING[number]
            raise self.error
        PENDING[number]

    def run(self, action, check):
        """Checks while the exception is alive, as an `except` clause that saves the model would."""
        with handling(signal.SIGINT, self._handle):
            try:
                try:
                    self.armed = True
                    PENDING[signal.SIGINT]
                    action()
                finally:
                    self.armed = False
            except self.error:
                check()
                return True
        check()
        return False


def _stack(frame):
    places = []
    while frame.f_code is not Interrupter.run.__code__:
        places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(places)


def interrupt_everywhere(scenario, error=KeyboardInterrupt, again_after=None):
    """`scenario()` gives an action and its check, afresh for each point.

    A point that recurs under the same callers is tried the first and the last time.
    """
    Interrupter().run(*scenario())  # fills the caches, after which the points repeat
    survey = Interrupter()
    survey.run(*scenario())
    numbered = list(enumerate(survey.points, 1))
    last, first = ({point: n for n, point in order} for order in (numbered, numbered[::-1]))
    chosen = sorted({*first.values(), *last.values()})
    raised = 0
    for n in chosen:
        at = [n] if again_after is None else [n, n + again_after, n + 2 * again_after]
        try:
            raised += Interrupter(at, error).run(*scenario())
        except AssertionError as failure:
            where = " < ".join(code.co_name for code, _ in survey.points[n - 1])
            raise AssertionError(f"after an interrupt at point {n}, in {where}") from failure
    assert raised > 0.9 * len(chosen) > 5  # Python drops those that land in a finaliser
