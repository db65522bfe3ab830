"""The base of both callbacks: their settings, and how they are pickled."""

from collections.abc import Iterable
from typing import Any

from ._keeper import TIMING, Keeper

_SETTINGS = ("decay", "schedule", *TIMING)
_PICKLED = ("_supplied", "_decay", "_options", "_ema", "_averaged", "model", "_fingerprint")
_SET_BY_LIGHTNING = ("log", "log_dict")


def keepers_of(callbacks: Iterable[object]) -> list[Keeper]:
    return [callback._keeper for callback in callbacks if isinstance(callback, BaseCallback)]


class BaseCallback:
    _keeper: Keeper

    def __getattr__(self, name: str) -> Any:
        if name in _SETTINGS:
            return self._keeper.setting(name)
        return object.__getattribute__(self, name)  # raises the usual error

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting goes to the EMA. A subclass may have attributes of its own."""
        if name in _SETTINGS and "_keeper" in vars(self):
            return self._keeper.assign(name, value)
        is_known = name.startswith("_") or name in _SET_BY_LIGHTNING or hasattr(type(self), name)
        if not is_known and BaseCallback in type(self).__bases__:
            raise AttributeError(
                f"assigning {name!r} would have no effect: a callback's settings are "
                f"{', '.join(_SETTINGS)}. Give other options to EMACallback()"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """The keeper becomes a plain dict, which follows no optimizer."""
        return {**vars(self), "_keeper": {key: vars(self._keeper)[key] for key in _PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        keeper = Keeper(None, {})
        vars(keeper).update({key: state["_keeper"].get(key) for key in _PICKLED})
        vars(self).update(state, _keeper=keeper)
