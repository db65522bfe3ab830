"""A claim on an average's updates, and the following of an optimizer's real steps."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._torch.steps import is_real_step, outside_compiler, runs_hooks


class Claim:
    """True until it is removed, or its holder is gone."""

    def __init__(self, holder: object) -> None:
        self.holder: Callable[[], Any] = weakref.ref(holder)
        self.undo: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return self.holder() is not None

    def __str__(self) -> str:
        return f"its {type(self.holder()).__name__}"

    def __enter__(self) -> "Claim":
        return self

    def remove(self, *exception: object) -> None:
        self.holder = type(None)
        while self.undo:
            self.undo.pop()()

    __exit__ = remove


class _OuterStep:
    """Takes the place of a wrapper's `step`, which may change the weights after the inner one."""

    def __init__(self, wrapper: Any, action: Callable[..., object], has_inner: bool) -> None:
        vars(self).update(getattr(wrapper.step, "__dict__", {}))  # a scheduler's mark, if any
        self.__wrapped__, self.previous = type(wrapper).step, vars(wrapper).get("step")
        # A scheduler that comes later takes this for the function of a bound method.
        self.__func__ = lambda _, *args, **kwargs: self(*args, **kwargs)
        self.wrapper: Any = weakref.ref(wrapper)
        self.action: Any = action
        self.has_inner = has_inner
        self.skips: list[Tensor | None] | None = None  # of the inner steps, during an outer one

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__, self.wrapper())  # a copy is not attached

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        skips = self.skips = [] if self.has_inner else [None]
        try:
            result = (self.previous or partial(self.__wrapped__, self.wrapper()))(*args, **kwargs)
        finally:
            self.skips = None
        if skips and self.action and is_real_step():
            outside_compiler(self.action, skips[-1])
        return result

    def remove(self) -> None:
        self.action, wrapper = None, self.wrapper()
        if wrapper is not None and vars(wrapper).get("step") is self:
            vars(wrapper).pop("step")
            vars(wrapper).update({"step": self.previous} if self.previous else {})


def _after_inner_step(action: Any, outer: _OuterStep | None, optimizer: Optimizer) -> None:
    if is_real_step(optimizer):
        # GradScaler does not call an ordinary optimizer on overflow, but tells a fused one.
        found_inf = getattr(optimizer, "found_inf", None)
        skip = found_inf if isinstance(found_inf, Tensor) else None
        action(skip) if outer is None or outer.skips is None else outer.skips.append(skip)


def _hook(action: Callable[[Optimizer], None], optimizer: Optimizer, *arguments: Any) -> None:
    outside_compiler(action, optimizer)


def after_each_step(optimizer: Any, action: Callable[[Tensor | None], object]) -> Claim:
    """`action` gets None, or a tensor that is nonzero if the step was skipped.

    Only the innermost optimizer knows whether a step was real, so that gets a hook. Wrappers, such
    as Lookahead or DeepSpeed's, have the weights only when their own step returns.
    """
    inner = optimizer
    while isinstance(getattr(inner, "optimizer", None), Optimizer):
        inner = inner.optimizer
    if not isinstance(inner, Optimizer):
        raise TypeError(f"expected a torch optimizer, not a {type(optimizer).__name__}")
    claim, outer = Claim(inner), None
    if optimizer is not inner or not runs_hooks(inner):
        outer = vars(optimizer)["step"] = _OuterStep(optimizer, action, runs_hooks(inner))
        claim.undo.append(outer.remove)
    if runs_hooks(inner):
        hook = partial(_hook, partial(_after_inner_step, action, outer))
        claim.undo.append(inner.register_step_post_hook(hook).remove)
    return claim
