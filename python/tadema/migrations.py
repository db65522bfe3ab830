"""Opens whole objects that release 0.1.0 pickled, whose private classes no longer exist:

    torch.load(path, weights_only=False, pickle_module=tadema.migrations)

As with any pickle, open only files that you trust. Checkpoints need no migration.
"""

import pickle
from typing import IO, Any

from ._core.clock import Timing
from ._weights.checkpoint import encode
from .schedules import Uniform, is_built_in

_GONE = {"copying", "driven", "inventory", "joint", "receiver", "selection", "shadows", "sharded"}
_GONE |= {"timeline", "watch", "compat._counting", "compat._pairing", "compat._update"}
_GONE = {f"tadema.{name}" for name in _GONE} | {"tadema_kernels.plan", "tadema_kernels.lists"}
_GONE |= {"tadema.integrations._keeper", "tadema.posthoc.profiles", "tadema.step_hook"}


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
    if "_timeline" in old:
        return _ema(old)
    if "_joint" in old:
        return {"members": old["_joint"].arguments[0]}
    state = {key: value for key, value in old.items() if not isinstance(value, _Old)}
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
    def find_class(self, module: str, name: str) -> Any:
        if module in _GONE:
            return _Old
        if (module, name) == ("tadema.compat.swa_utils", "_equal_weights"):
            return Uniform()
        found = super().find_class(module, name)
        has_changed = module.startswith(("tadema.ema", "tadema.group", "tadema.posthoc.recorder"))
        has_changed |= module.startswith(("tadema.compat.", "tadema.integrations."))
        return _converting(found) if has_changed and isinstance(found, type) else found


def load(file: IO[bytes], **options: Any) -> Any:
    """`pickle.load`, with the migration."""
    return Unpickler(file, **options).load()
