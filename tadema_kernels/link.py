"""The one kind of cache: something built from a model, and kept while its checks pass."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, repeat
from operator import is_, is_not
from typing import Any, Generic, TypeVar

from .backends.choice import native_module

T = TypeVar("T")
_flatten = chain.from_iterable


class Link(Generic[T]):
    """`build` returns something with `parts`: the tables and guards that must all still hold."""

    def __init__(self, build: Callable[..., T]) -> None:
        self.build = build
        self.built: Any = None

    def current(self, loose: Any = ()) -> T:
        """Builds again after any change. `loose` is handed to the tables, and to `build`."""
        built: Any = self.built
        if built is not None:
            for part in built.parts:
                if not part.check(loose):
                    break
            else:
                return built  # type: ignore[no-any-return]
        built = part = self.built = None  # frees the old tensors before new ones are made
        new = self.built = self.build(*loose)
        return new


def _contents(container: Any, keys_only: bool) -> list[Any]:
    if isinstance(container, list) or not hasattr(container, "items"):
        return list(container)
    items = container.items()
    return list(chain.from_iterable(((k, v is None) for k, v in items) if keys_only else items))


def _differs(container: Any, keys_only: bool, before: list[Any]) -> bool:
    now = _contents(container, keys_only)
    if len(now) != len(before):
        return True
    # A scripted module makes its keys anew each time.
    return any(is_not(a, b) and not (type(a) is str and a == b) for a, b in zip(now, before))  # noqa: B905


class _Contents:
    """csrc/guard.cpp, for where that is not built. It has no loop in Python."""

    def __init__(self, exact: list[Any], keys_only: list[Any]) -> None:
        containers = exact + keys_only
        self._empty = [container for container in containers if not container]
        self._filled = list(filter(None, containers))
        self._lengths = list(map(len, self._filled))
        self._keys = list(_flatten(self._filled))
        # These views follow their dicts.
        self._exact = [dict.values(c) for c in exact if c and isinstance(c, dict)]
        self._free = [dict.values(c) for c in keys_only if c and isinstance(c, dict)]
        self._values = list(_flatten(self._exact))
        self._unset = [value is None for value in _flatten(self._free)]

    def differ(self) -> bool:
        return (
            any(self._empty)
            or list(map(len, self._filled)) != self._lengths
            or any(map(is_not, _flatten(self._filled), self._keys))
            or any(map(is_not, _flatten(self._exact), self._values))
            or list(map(is_, _flatten(self._free), repeat(None))) != self._unset
        )


class Guard:
    """Holds while some dicts and lists keep the same objects, and no alarm returns True.

    A value of a dict in `keys_only` may be replaced, unless by None or in place of None.
    """

    def __init__(
        self,
        exact: list[Any],
        keys_only: list[Any],
        alarms: Sequence[Callable[[], object]] = (),
    ) -> None:
        self.native, self.alarms = native_module(), list(alarms)
        self.capsules: tuple[object, ...] = ()
        self._kept: list[Any] = [exact, keys_only]
        kinds = {*map(type, exact), *map(type, keys_only)}
        if not all(issubclass(kind, dict | list) for kind in kinds):
            for containers, mode in ((exact, False), (keys_only, True)):
                self.alarms += [partial(_differs, c, mode, _contents(c, mode)) for c in containers]
        elif self.native:
            capsule, contents = self.native.make_guard(exact, keys_only)
            self.capsules = (capsule,)
            self._kept.append(contents)
        elif kinds:
            self.alarms.append(_Contents(exact, keys_only).differ)

    def check(self, loose: Any = ()) -> bool:
        for alarm in self.alarms:
            if alarm():
                return False
        return not self.capsules or self.native.check(self.capsules)
