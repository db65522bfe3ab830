"""Calls a function once after each real step of an optimizer."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

_HOOK_RUNNER = Optimizer.profile_hook_step(Optimizer.step).__code__


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer that steps, inside wrappers such as Accelerate's and Lightning's."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch optimizer, not a {type(optimizer).__name__}")
    return optimizer


def _is_real_step(optimizer: object) -> bool:
    """False for a dummy step, and for a subclass's `super().step()`, which runs the hooks again.

    The stack tells; a count kept by hooks would go wrong after a step that raised.
    """
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code is _HOOK_RUNNER:
            steps += frame.f_locals.get("self") is optimizer
        elif code.co_name == "_init_optim_state":
            return False
        frame = frame.f_back
    return steps <= 1


def is_dummy_step() -> bool:
    """torch.distributed.checkpoint steps an optimizer without states, just to have it make them."""
    return not _is_real_step(object())


def is_observed(optimizer: Optimizer) -> bool:
    """Whether a hook, a profiler or the compiler would see this optimizer's step."""
    return bool(
        torch.compiler.is_compiling()
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch._C._autograd._profiler_enabled()
    )


class _Hook:
    def __init__(self, action: Callable[[Tensor | None], None]) -> None:
        self.action = action

    @_disable_dynamo
    def __call__(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _is_real_step(optimizer):
            # GradScaler does not call an ordinary optimizer on overflow, but tells a fused one.
            self.action(getattr(optimizer, "found_inf", None))


def after_each_step(optimizer: Any, action: Callable[[Tensor | None], None]) -> RemovableHandle:
    """`action` gets None, or a tensor that is nonzero if the step was skipped."""
    stepping = innermost(optimizer)
    if not getattr(type(stepping).step, "hooked", False):
        raise TypeError(
            f"{type(stepping).__name__}.step() runs no hooks, so the average would never move; "
            "call update() after each step instead"
        )
    return stepping.register_step_post_hook(_Hook(action))


def is_active(handle: RemovableHandle | None) -> bool:
    return handle is not None and handle.id in (handle.hooks_dict_ref() or ())
