"""Reads any pickle without importing or calling what it names.

torch's `weights_only` refuses the objects that real checkpoints hold, such as an
`argparse.Namespace`. Here each becomes a `StandIn`, which only notes how it would have been made.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any


class StandIn:
    """A subclass stands for a class or function, and an instance for the result of calling it."""

    name = ""  # such as "argparse.Namespace"
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.items = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append

    def __call__(self, *arguments: Any) -> "StandIn":
        return type(self)(*arguments)


def _stand_in(name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"name": name})


class _GetAttr(StandIn):
    """A nested class is pickled as a call of `getattr`, and must come back as a class."""

    def __new__(cls, owner: Any, name: str) -> Any:
        return _stand_in(name)


_HARMLESS = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "builtins.getattr": _GetAttr,
    "__builtin__.getattr": _GetAttr,
}


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # which takes any string that Python 2 wrote

    def find_class(self, module: str, name: str) -> Any:
        return _HARMLESS.get(f"{module}.{name}") or _stand_in(f"{module}.{name}")
