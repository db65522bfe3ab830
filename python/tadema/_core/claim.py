"""A claim on an average's updates, and the following of an optimizer's real steps."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._torch.steps import is_real_step, outside_compiler, running_wrapper, runs_hooks
from .._torch.zero import refuse_hidden_steps

_INNER = ("optimizer", "base_optimizer", "_base_optimizer")  # where wrappers keep their optimizer
_STEPS = ("step", "second_step")  # the second is that of sharpness-aware minimization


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


class Patch:
    """Takes the place of one object's method, and calls `around(method, *args, **kwargs)`."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        vars(self).update(getattr(getattr(owner, name), "__dict__", {}))  # a scheduler's mark
        self.__wrapped__, self.previous = getattr(type(owner), name), vars(owner).get(name)
        # A scheduler that comes later takes this for the function of a bound method.
        self.__func__ = lambda _, *args, **kwargs: self(*args, **kwargs)
        self.owner: Any = weakref.ref(owner)
        self.name = name
        self.around: Callable[..., Any] | None = around
        vars(owner)[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__, self.owner())  # a copy has the plain method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self.previous or partial(self.__wrapped__, self.owner())
        return self.around(method, *args, **kwargs) if self.around else method(*args, **kwargs)

    def remove(self) -> None:
        self.around, owner = None, self.owner()
        if owner is not None and vars(owner).get(self.name) is self:
            vars(owner).pop(self.name)
            vars(owner).update({self.name: self.previous} if self.previous else {})


def layers_of(optimizer: Any) -> list[Any]:
    """The optimizer, the one that it wraps, and so on inwards."""
    for name in _INNER:
        inner = getattr(optimizer, name, None)
        if inner is not optimizer and hasattr(inner, "step") and not isinstance(inner, type):
            return [optimizer, *layers_of(inner)]
    return [optimizer]


class _Follower:
    """Only the innermost optimizer knows whether a step was real. Its wrappers, such as Lookahead
    or DeepSpeed's, may step it several times, and have the weights only when their step returns.
    """

    def __init__(self, layers: list[Any], action: Callable[[Tensor | None], object]) -> None:
        *wrappers, inner = layers
        self.action, self.claim = action, Claim(inner)
        self.skips: list[Tensor | None] | None = None  # of the inner steps, during an outer one
        self.adopted: weakref.WeakSet[Any] = weakref.WeakSet()
        if runs_hooks(inner):
            self.claim.undo.append(inner.register_step_post_hook(self._hook).remove)
        else:
            self._patch(inner, partial(self._inner_step, weakref.ref(inner)))
        for wrapper in wrappers:  # each, since Accelerate steps DeepSpeed's during backward()
            self._patch(wrapper, self._outer_step)

    def _patch(self, optimizer: Any, around: Callable[..., Any]) -> None:
        for name in _STEPS:
            if hasattr(type(optimizer), name):
                self.claim.undo.append(Patch(optimizer, name, around).remove)

    def _hook(self, optimizer: Optimizer, *arguments: Any) -> None:
        outside_compiler(self._after_inner_step, optimizer)

    def _inner_step(self, inner: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        self._hook(inner())
        return result

    def _outer_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.skips is not None:
            return step(*args, **kwargs)
        self.skips = []
        try:
            result = step(*args, **kwargs)
        finally:
            skips, self.skips = self.skips, None
        if skips:
            outside_compiler(self.action, skips[-1])
        return result

    def _after_inner_step(self, optimizer: Any) -> None:
        if not is_real_step(optimizer):
            return
        # GradScaler does not call an ordinary optimizer on overflow, but tells a fused one.
        found_inf = getattr(optimizer, "found_inf", None)
        skip = found_inf if isinstance(found_inf, Tensor) else None
        if self.skips is not None:
            self.skips.append(skip)
        elif frame := running_wrapper(optimizer):
            self._adopt(frame, skip)
        else:
            self.action(skip)

    def _adopt(self, frame: FrameType, skip: Tensor | None) -> None:
        """Follows a wrapper that was put around the optimizer without our knowledge.

        Its first step is already running, and only Python's profile hook can report its end.
        """
        wrapper = frame.f_locals["self"]
        if sys.getprofile() is not None:
            raise RuntimeError(
                f"the optimizer is inside a {type(wrapper).__name__}, whose first step cannot be "
                "followed under a profiler; call ema.release(), and attach() that wrapper"
            )
        if wrapper not in self.adopted:  # Accelerate may have put the plain method back
            self.adopted.add(wrapper)
            self._patch(wrapper, self._outer_step)
        skips = self.skips = [skip]

        def on_event(current: FrameType, event: str, argument: object) -> None:
            if current is frame and event == "return":
                sys.setprofile(None)
                self.skips = None
                self.action(skips[-1])

        sys.setprofile(on_event)


def after_each_step(optimizer: Any, action: Callable[[Tensor | None], object]) -> Claim:
    """`action` gets None, or a tensor that is nonzero if the step was skipped."""
    layers = layers_of(optimizer)
    if not (hasattr(type(layers[-1]), "step") and hasattr(layers[-1], "param_groups")):
        raise TypeError(f"expected a torch optimizer, not a {type(optimizer).__name__}")
    for layer in layers:
        refuse_hidden_steps(layer)
    return _Follower(layers, action).claim
