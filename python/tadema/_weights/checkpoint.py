"""The checkpoint format (docs/checkpoints.md). Every release reads all the earlier versions."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from tadema_kernels import checked_count, checked_number

from .._core.average import Average
from .._core.clock import Timing
from .._model.pairing import listed
from .._model.tensors import ModelLink
from ..schedules import BUILT_IN, Schedule, is_built_in
from .lent import CheckpointDict, CheckpointShadows

FORMAT_VERSION = 1
_TIMING_KEYS = ("start_after", "every", "sync_every")
_CUSTOM = "custom"
# Both are optional, and so go in the schedule, whose keys a distributed checkpoint may vary.
_START, _SKIPPED = "built_with", "skipped_weight"


def encode_schedule(schedule: Any) -> dict[str, Any]:
    if is_built_in(schedule):
        return {
            "name": type(schedule).__name__,
            **{f.name: vars(schedule)[f.name] for f in fields(schedule)},
        }
    return {"name": _CUSTOM}


def decode_schedule(saved: Any, current: Schedule) -> Schedule:
    name = saved.get("name") if isinstance(saved, Mapping) else None
    if name == _CUSTOM:
        if is_built_in(current):
            raise ValueError(
                "the checkpoint's schedule was a callable, which is not saved; "
                "build the EMA with that callable again before loading"
            )
        return current
    if not isinstance(name, str) or name not in BUILT_IN:
        raise ValueError(f"the checkpoint has an unknown schedule: {saved!r:.100}; upgrade tadema")
    settings = [field.name for field in fields(BUILT_IN[name])]
    _require_keys(saved, settings, f"the checkpoint's {name} schedule")
    return BUILT_IN[name](**{key: saved[key] for key in settings})


def _require_keys(saved: Mapping[str, Any], keys: Any, what: str) -> None:
    missing = [key for key in keys if key not in saved]
    if missing:
        raise ValueError(
            f"{what} is incomplete: it lacks {listed(missing)}; load another checkpoint"
        )


def _check_version(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected the dict from EMA.state_dict(), not a {type(state).__name__}")
    if "format_version" not in state:
        raise ValueError(
            "this is not a checkpoint from EMA.state_dict(): it has no 'format_version' among its "
            f"keys ({listed(state)}). Live weights load into the model, before the EMA is built; "
            "averaged ones, or another library's checkpoint, load with load_average()"
        )
    version = checked_count("the checkpoint's format_version", state["format_version"], 1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, newer than the {FORMAT_VERSION} that "
            "this release reads; upgrade tadema"
        )


def encode_timing(timing: Timing) -> dict[str, Any]:
    settings = {key: getattr(timing, key) for key in _TIMING_KEYS}
    return {"schedule": encode_schedule(timing.schedule), **settings}


def encode(
    step: int,
    timing: Timing,
    shadows: Mapping[str, Tensor],
    start: dict[str, Any] | None = None,
    skipped: float | None = None,
) -> dict[str, Any]:
    """`start` has the settings that the run was built with, if it has changed in any way since."""
    settings = encode_timing(timing)
    if skipped is not None:
        settings["schedule"][_SKIPPED] = skipped
    if start is not None:
        settings["schedule"][_START] = json.dumps(start)
    counted = {"count": len(shadows), "shadows": dict(shadows)}
    return {"format_version": FORMAT_VERSION, "step": step, **settings, **counted}


def lend(state: dict[str, Any], average: Average, model: ModelLink) -> dict[str, Any]:
    """An encoded checkpoint, made safe for a loader that writes in place."""
    shadows = CheckpointShadows.of(average, model, state["shadows"])
    return {**state, "schedule": CheckpointDict(state["schedule"]), "shadows": shadows}


def has_start(state: Mapping[str, Any]) -> bool:
    """Whether the run has changed a setting, or thawed a parameter, since it was built."""
    return _START in state["schedule"]


def skipped_weight(state: Mapping[str, Any], schedule: Schedule) -> float:
    """What waited for a pass in a decoded checkpoint. `schedule` stands for a saved callable."""
    saved = state["schedule"]
    if (skipped := saved.get(_SKIPPED)) is not None:
        return checked_number(f"the checkpoint's {_SKIPPED}", skipped, 0, 1)
    if saved["name"] != _CUSTOM:
        schedule = decode_schedule(saved, schedule)
    return Timing(schedule, *(state[key] for key in _TIMING_KEYS)).implied_skipped(
        int(state["step"])
    )


def _any_callable(t: int) -> float:
    return 0.0


def decode(
    state: Any, current: Schedule, given: Mapping[str, Any] | None = None
) -> tuple[int, Timing, Mapping[str, Tensor], dict[str, Any]]:
    """The checked step, timing, shadows and starting settings of a checkpoint.

    A setting that the script has `given` is kept if the saved run was built with another.
    """
    _check_version(state)
    if "members" in state:
        raise ValueError("this is an EMAGroup's checkpoint; load one of its 'members' into an EMA")
    _require_keys(state, ("step", "schedule", *_TIMING_KEYS, "count", "shadows"), "the checkpoint")
    if not isinstance(state["shadows"], Mapping):
        raise TypeError("the checkpoint's 'shadows' is not a dict of tensors by name")
    if isinstance(state["shadows"], CheckpointShadows):
        state["shadows"].refuse_if_outdated()
    schedule = decode_schedule(state["schedule"], _any_callable)
    saved = Timing(schedule, *(state[key] for key in _TIMING_KEYS))
    start, edits = {**encode_timing(saved), **json.loads(state["schedule"].get(_START, "{}"))}, {}
    for key, value in (given or {}).items():
        if start[key] != (encoded := encode_schedule(value) if key == "schedule" else value):
            edits[key], start[key] = value, encoded
    if "schedule" not in edits:
        edits["schedule"] = decode_schedule(state["schedule"], current)
    step = checked_count("the checkpoint's step", state["step"], 0)
    return step, replace(saved, **edits), state["shadows"], start


def check_count(state: Mapping[str, Any]) -> None:
    if len(state["shadows"]) != state["count"]:
        found = f"{len(state['shadows'])} of its {state['count']!r} tensors"
        raise ValueError(f"the checkpoint is incomplete: it has {found}; load another")


def encode_group(members: list[dict[str, Any]]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "members": {str(i): m for i, m in enumerate(members)}}


def decode_group(state: Any, size: int) -> list[Any]:
    """The members' own checkpoints, in order."""
    _check_version(state)
    members = state.get("members")
    if not isinstance(members, Mapping):
        raise ValueError("the checkpoint has no 'members'; a single EMA's loads into group[i]")
    if set(members) != set(map(str, range(size))):
        raise ValueError(
            f"the group has {size} averages, but the checkpoint has {listed(members)}; "
            "build it with the decays of the saved run"
        )
    return [members[str(i)] for i in range(size)]
