"""What the drop-ins share: their links, and the originals' counts as decays and rounding keys."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from tadema_kernels import Rate, checked_number, is_capturing, scramble

from ..schedules import Schedule, as_schedule, weight_at
from ._lists import ListLink
from ._modules import ModuleLinks

F = TypeVar("F", bound=Callable[..., Any])


def extending(original: Callable[..., Any]) -> Callable[[F], F]:
    """Has `help()` show the parameters of the installed `original`, and then `schedule`.

    They differ between its releases, so the drop-in passes them on unread. Editors, which run no
    code, are given the newest release's under TYPE_CHECKING.
    """

    def decorate(method: Any) -> Any:
        own = inspect.signature(method)
        theirs = inspect.signature(original).parameters.values()
        named = [parameter for parameter in theirs if parameter.kind != parameter.VAR_KEYWORD]
        method.__signature__ = own.replace(parameters=[*named, own.parameters["schedule"]])
        return method

    return decorate


def optional_schedule(schedule: Schedule | float | None) -> Schedule | None:
    return None if schedule is None else as_schedule(schedule)


def scheduled_decay(schedule: Schedule, t: int) -> float:
    """Until `t` reaches 1 the average is the live model."""
    return 1 - weight_at(schedule, t) if t > 0 else 0.0


def weight_of(decay: Any) -> float:
    if type(decay) is float and 0 <= decay <= 1:
        return 1 - decay
    if isinstance(decay, Tensor) and decay.numel() == 1:
        decay = decay.item()
    return 1 - checked_number("decay", decay, 0, 1)


def refuse_capture() -> None:
    """Call it where a count that is kept on the host decides the update."""
    if is_capturing():
        raise RuntimeError("a CUDA graph would freeze the count of updates; use tadema.EMA")


class Mirror:
    """The host's copy of a 0-d buffer, so that one on a GPU is read only after others wrote it."""

    _known: tuple[Tensor, int, int] | None = None

    def read(self, buffer: Tensor) -> int:
        refuse_capture()
        known = self._known
        if known is not None and known[0] is buffer and known[1] == buffer._version:
            return known[2]
        return self._remember(buffer, int(buffer.item()))

    def write(self, buffer: Tensor, value: int) -> None:
        self._remember(buffer.fill_(value), value)

    def _remember(self, buffer: Tensor, value: int) -> int:
        # On the CPU a read is free, and also sees writes through `.data`, which leave no version.
        direct = buffer.is_cpu or buffer.is_inference()
        self._known = None if direct else (buffer, buffer._version, value)
        return value


class DropIn:
    """Its helpers are made at first use, and are left out of pickles and copies."""

    _swapped = False  # whether `copy_to` has been called since the last `store` or `restore`
    _module_links = cached_property(lambda self: ModuleLinks())
    _list_link = cached_property(lambda self: ListLink(owning=True))
    _copy_link = cached_property(lambda self: ListLink(False, "the model", "the average"))
    _restore_link = cached_property(lambda self: ListLink(False, "the model", "the stored copy"))
    _count = cached_property(lambda self: Mirror())
    _started = cached_property(lambda self: Mirror())
    _rounding = cached_property(lambda self: [0, 0])  # the highest step so far, and calls since

    def __getstate__(self) -> dict[str, Any]:
        state = getattr(super(), "__getstate__", vars(self).copy)()
        return {
            k: v for k, v in state.items() if not isinstance(v, ModuleLinks | ListLink | Mirror)
        }

    def _keyed_rate(self, weight: float, step: int | None, seed: int = 0) -> Rate:
        """Keys the rounding by the caller's step, so that a resumed run repeats.

        Callers may give no step, or the same one again. The bits must change then too.
        """
        rounding = self._rounding
        if step is not None and step > rounding[0]:
            rounding[:] = step, 0
            return Rate((weight,), step, seed)
        rounding[1] += 1
        return Rate((weight,), step or 0, seed ^ scramble(rounding[1]))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rounding[:] = 0, 0  # steps that come again after a load must round as they did
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[misc]
