"""Lets torch.distributed.checkpoint load an SGD's state that was saved without steps.

Release 0.1.0 and torch's own SGD save none, and that loader demands every key that it is given.
"""

from typing import Any

from .._torch.callers import entries_to_load
from .._torch.modules import walk_as_dict
from .._weights.lent import CheckpointDict


class _State(CheckpointDict):
    """One parameter's. It drops its step if the checkpoint that is being loaded has none."""

    # One list for all of an optimizer's states, since a look-up scans the whole checkpoint.
    has_steps: list[bool] | None = None

    def items(self) -> Any:
        if self.has_steps == []:
            metadata, saved = entries_to_load(self)
            self.has_steps += ["step" in saved] if metadata is not None else []
        if self.has_steps == [False]:
            self.pop("step", None)
        return dict.items(self)


walk_as_dict(_State)


def with_optional_steps(states: dict[Any, Any]) -> dict[Any, Any]:
    counted = {key: _State(state) for key, state in states.items() if "step" in state}
    has_steps: list[bool] = []
    for state in counted.values():
        state.has_steps = has_steps
    return states | counted
