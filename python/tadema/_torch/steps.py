"""What torch does around an optimizer's step: hooks, dummy steps, and the compiler."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

F = Callable[..., None]
_HOOK_RUNNER = Optimizer.profile_hook_step(Optimizer.step).__code__
# The public one imports the compiler at once, which takes over a second.
_disable: Callable[[F], F] = getattr(torch._compile, "_disable_dynamo", torch.compiler.disable)


@_disable
def outside_compiler(function: Callable[..., object], *arguments: Any) -> None:
    """Breaks the graph. Traced, an update would be compiled again for each value of the count."""
    function(*arguments)


def runs_hooks(optimizer: object) -> bool:
    return isinstance(optimizer, Optimizer) and getattr(type(optimizer).step, "hooked", False)


def is_real_step(optimizer: object = None) -> bool:
    """False inside the dummy step by which torch.distributed.checkpoint has states made, and inside
    a `super().step()` of `optimizer`, which runs the hooks again.

    The stack tells; a count kept by hooks would go wrong after a step that raised.
    """
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _HOOK_RUNNER:
            steps += frame.f_locals.get("self") is optimizer
        elif frame.f_code.co_name == "_init_optim_state":
            return False
        frame = frame.f_back
    return steps <= 1
