"""Opens whole objects that release 0.1.0 pickled, whose private classes no longer exist:

    torch.load(path, weights_only=False, pickle_module=tadema.migrations)

As with any pickle, open only files that you trust. Checkpoints need no migration.
"""

import pickle
from collections.abc import Iterable
from typing import IO, Any

from ._core.clock import Timing
from ._weights.checkpoint import encode
from .schedules import Uniform, is_built_in

__all__ = ["Unpickler", "load"]

_GONE = {"copying", "driven", "inventory", "joint", "receiver", "selection", "shadows", "sharded"}
_GONE |= {"timeline", "watch", "compat._counting", "compat._pairing", "compat._update"}
_GONE = {f"tadema.{name}" for name in _GONE} | {"tadema_kernels.plan", "tadema_kernels.lists"}
_GONE |= {"tadema.integrations._keeper", "tadema.posthoc.profiles", "tadema.step_hook"}
_CHANGED: tuple[str, ...] = (
    "tadema.ema",
    "tadema.group",
    "tadema.posthoc.recorder",
    "tadema.compat.",
)
_CHANGED += ("tadema.integrations.",)
_EMA_KEYS = {"_backend", "_trainable_only", "_applied", "_target", "_attachment", "_owner"}


class _Old:
    """Stands for any private class, and keeps the arguments and attributes that were saved."""

    def __new__(cls, *arguments: Any) -> "_Old":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    arguments: tuple[Any, ...]

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # a pair, for slots


def _ema(old: dict[str, Any]) -> dict[str, Any]:
    timeline, own, target = old["_timeline"], old["_shadows"], old["_target"]
    shadows = getattr(own, "part", own)
    selection, timing = getattr(own, "_selection", shadows.selection), vars(timeline.timing)
    timing = Timing(*map(timing.get, ("schedule", "start_after", "every", "sync_every")))
    step = timeline._base + (int(timeline._added) if timeline._on_device else 0)
    options = {
        "dtype": shadows._dtype,
        "buffers": selection.buffers,
        "include": selection._patterns or selection._predicate,
        "trainable_only": selection.trainable_only,
        "target": target and target._inventory.model,
        "backend": old["_backend"],
        "device": shadows._device,
        "shard": own is not shadows,
    }
    state = {"model": old["_own"].model, "options": options}
    state["checkpoint"] = encode(step, timing, shadows.by_name)
    state["callable"] = None if is_built_in(timing.schedule) else timing.schedule
    if own is not shadows:
        pieces = [piece.arguments for piece in own._pieces]
        state["part"] = own._mine[0].arguments[1] if own._mine else -1, own._shapes, pieces
    return state


def _converted(old: dict[str, Any]) -> dict[str, Any]:
    """An object's state as this release saves it."""
    state = {key: value for key, value in old.items() if not isinstance(value, _Old)}
    if "_timeline" in old or "_joint" in old:
        own = _ema(old) if "_timeline" in old else {"members": old["_joint"].arguments[0]}
        return {**own, "attributes": {k: v for k, v in state.items() if k not in _EMA_KEYS}}
    if isinstance(old.get("_rates"), _Old):
        state["_rounding"] = [old["_rates"]._highest, old["_rates"]._repeats]
    if isinstance(old.get("_keeper"), _Old):
        state["_keeper"] = vars(old["_keeper"])
    if "_averages" in old and "_history" in old:
        del state["_averages"]
    return state


def _converting(kind: type) -> type:
    """A subclass whose instances become plain ones of `kind` as they get their state."""

    def set_state(self: Any, old: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", kind)
        getattr(self, "__setstate__", vars(self).update)(_converted(old))

    # An attached EMA's hook was saved with that method, though a copy was never attached.
    return type(kind)(kind.__name__, (kind,), {"__setstate__": set_state, "_update": None})


class Unpickler(pickle.Unpickler):
    """`pickle.Unpickler`, which converts the objects of release 0.1.0 as it reads them."""

    def find_class(self, module: str, name: str) -> Any:
        if module in _GONE:
            return _Old
        if (module, name) == ("tadema.compat.swa_utils", "_equal_weights"):
            return Uniform()
        found = super().find_class(module, name)
        ancestors = (kind.__module__ for kind in getattr(found, "__mro__", ()))
        return _converting(found) if any(m.startswith(_CHANGED) for m in ancestors) else found


def load(
    file: IO[bytes],
    *,
    fix_imports: bool = True,
    encoding: str = "ASCII",
    errors: str = "strict",
    buffers: Iterable[Any] | None = (),
) -> Any:
    """`pickle.load`, with the migration."""
    return Unpickler(
        file, fix_imports=fix_imports, encoding=encoding, errors=errors, buffers=buffers
    ).load()
