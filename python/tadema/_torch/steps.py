"""What torch does around an optimizer's step: hooks, dummy steps, and the compiler."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

F = Callable[..., None]
_HOOK_RUNNER = Optimizer.profile_hook_step(Optimizer.step).__code__
_DUMMY_STEPS = ("_init_optim_state", "initialize_optimizer_states")  # torch's, and DeepSpeed's
_TRAINERS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# The public one imports the compiler at once, which takes over a second.
_disable: Callable[[F], F] = getattr(torch._compile, "_disable_dynamo", torch.compiler.disable)


@_disable
def outside_compiler(function: Callable[..., object], *arguments: Any) -> None:
    """Breaks the graph. Traced, an update would be compiled again for each value of the count."""
    function(*arguments)


def runs_hooks(optimizer: object) -> bool:
    return isinstance(optimizer, Optimizer) and getattr(type(optimizer).step, "hooked", False)


def is_real_step(optimizer: object = None) -> bool:
    """False inside a dummy step that only has the states made, and inside a `super().step()` of
    `optimizer`, which runs the hooks again.

    The stack tells; a count kept by hooks would go wrong after a step that raised.
    """
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _HOOK_RUNNER:
            steps += frame.f_locals.get("self") is optimizer
        elif frame.f_code.co_name in _DUMMY_STEPS:
            return False
        frame = frame.f_back
    return steps <= 1


def running_wrapper(optimizer: object) -> FrameType | None:
    """The outermost running `step` of another optimizer, which must be a wrapper of this one."""
    found, frame = None, sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "step":
            owner = frame.f_locals.get("self")
            if owner is not optimizer and hasattr(owner, "param_groups") and not only_relays(owner):
                found = frame
        frame = frame.f_back
    return found


def only_relays(wrapper: object) -> bool:
    """Whether this is a trainer's own wrapper, which leaves the weights to the optimizer in it."""
    step = getattr(type(wrapper), "step", None)
    return getattr(step, "__module__", "").partition(".")[0] in _TRAINERS


def is_asked_by_scaler() -> bool:
    """Whether a GradScaler is the caller's caller."""
    return bool(sys._getframe(2).f_globals.get("__name__") == torch.amp.GradScaler.__module__)
