"""Which checkpoint library is calling. They need different things of one `state_dict()`."""

import sys
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

_LOADER = "torch.distributed.checkpoint.state_dict_loader"


def _running(module: str, function: str) -> FrameType | None:
    for frame, _ in traceback.walk_stack(sys._getframe()) if module in sys.modules else ():
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
            return frame
    return None


def _prefix_of(part: object, nest: Any) -> str | None:
    """What the flattened keys of `part` start with."""
    if nest is part:
        return ""
    keys = nest if isinstance(nest, Mapping) else range(len(nest)) if type(nest) is list else ()
    for key in keys:
        if (rest := _prefix_of(part, nest[key])) is not None:
            return f"{key}.{rest}"
    return None


def entries_to_load(part: object) -> tuple[Any, dict[str, Any]]:
    """If torch.distributed.checkpoint is about to load `part`, its metadata, and the part's."""
    frame = _running(_LOADER, "local_step")
    names = {} if frame is None else frame.f_locals
    prefix = _prefix_of(part, names.get("state_dict"))
    if prefix is None or names.get("metadata") is None:
        return None, {}
    saved = names["metadata"].state_dict_metadata
    return names["metadata"], {k[len(prefix) :]: saved[k] for k in saved if k.startswith(prefix)}


def inside_accelerate_save() -> bool:
    """Whether Accelerate is asking every rank for a state dict, to write one rank's alone."""
    return _running("accelerate.checkpointing", "save_custom_state") is not None


def writes_for_accelerate() -> bool:
    return bool(sys.modules["accelerate"].PartialState().is_local_main_process)
