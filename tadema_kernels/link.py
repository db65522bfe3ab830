"""The one kind of cache: something built from a model, and kept while its checks pass."""

from collections.abc import Callable, Sequence
from functools import partial
from gc import get_referents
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
        self._exact = list(filter(None, exact))
        self._copies = [dict(c) if isinstance(c, dict) else list(c) for c in self._exact]
        self._values = get_referents(*self._exact)  # the quickest way to all of them
        self._free = list(filter(None, keys_only))
        self._free_state = self._read_free()

    def _read_free(self) -> list[list[object]]:
        unset = map(is_, _flatten(map(dict.values, self._free)), repeat(None))
        return [list(map(len, self._free)), list(_flatten(self._free)), list(unset)]

    def differ(self) -> bool:
        if any(self._empty) or any(map(is_not, get_referents(*self._exact), self._values)):
            return True
        try:  # the values are the same objects, so this compares only keys and lengths
            return self._exact != self._copies or self._read_free() != self._free_state
        except RuntimeError:  # two tensors have swapped their keys
            return True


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
