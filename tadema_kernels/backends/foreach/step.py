"""An optimizer's step: torch's own where that is as precise, or else the reference in batches."""

from bisect import bisect
from collections import defaultdict
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim.rmsprop import rmsprop

from ...places import is_traced
from ...reference import rules
from ...reference.update import step_tensor
from ...step import SETTINGS, Step
from .batches import Batches, Column, Columns, batch_size

_HAVE_FUSED = frozenset({"cpu", "cuda", "mps", "xpu"})


def _rmsprop(
    params: list[Tensor],
    grads: list[Tensor],
    states: list[list[Tensor]],
    own: list[float],
    options: dict[str, Any],
) -> None:
    """torch's has temporaries as large as its lists, so it gets a part of them at a time."""
    alpha, eps, momentum, centered = own
    options |= {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": bool(centered)}
    options["foreach"] = True
    means, buffers = states[1] if centered else [], states[-1] if momentum else []
    lists = [params, grads, states[0], means, buffers]
    ends = list(accumulate(map(Tensor.numel, params)))
    size, start = max(ends[-1] // 16, batch_size(params[0].device)), 0
    while start < len(params):
        stop = min(bisect(ends, ends[start] + size), len(params))
        # It counts steps in tensors that it never reads; a table has counts of its own.
        unread = [torch.zeros((), device="cpu")] * (stop - start)
        parts: Any = [*[each[start:stop] for each in lists], unread]
        rmsprop(*parts, **options)
        start = stop


class StepGroup:
    """Parameters of one of the optimizer's groups, with one dtype and device.

    In a table's columns the parameters are number `column`, and their `states` follow.
    """

    def __init__(self, group: int, slots: dict[int, int], column: int, states: int) -> None:
        self._group, self._slots, self.members = group, slots, list(slots)
        self._columns = range(column, column + 1 + states)
        self._batches: dict[tuple[int, ...], Batches] = {}

    def step(self, step: Step, columns: Columns, grads: Column, odd: set[int]) -> None:
        """The gradients in `odd` are laid out otherwise than their parameters."""
        members = [i for i in self.members if grads[i] is not None and i not in odd]
        first = columns[self._columns[0]][self.members[0]]
        alone = [i for i in odd if i in self._slots]
        if members and not self._step_in_torch(step, columns, grads, members, first):
            if is_traced(first) or step.counts.is_cuda:  # the host cannot tell which counts agree
                alone += members
            else:
                self._step_in_batches(step, columns, grads, members, first.device)
        for i in alone:
            param, *states = [columns[column][i] for column in self._columns]
            step_tensor(step, self._group, self._slots[i], param, grads[i], *states)

    def _step_in_torch(
        self, step: Step, columns: Columns, grads: Column, members: list[int], first: Tensor
    ) -> bool:
        """False where torch has no such step, or would refuse a scaler or lose a 16-bit one."""
        device = first.device
        lr, *numbers = step.settings[self._group * SETTINGS :][:SETTINGS]
        if first.dtype != torch.float32 or device.type not in _HAVE_FUSED:
            return False
        if any(getattr(number, "is_cuda", False) for number in numbers):
            return False
        decay, decoupled, maximize, *own = map(float, numbers)
        if step.rule is rules.sgd and own[1]:  # dampening spares each parameter's first step
            return False
        is_scaled = step.grad_scale is not None or step.found_inf is not None
        if is_scaled and (step.rule is rules.rmsprop or device.type == "mps"):
            return False
        is_remote = isinstance(lr, Tensor) and lr.is_cuda
        options: dict[str, Any] = {"weight_decay": decay, "maximize": bool(maximize)}
        options["lr"] = lr.to(device, torch.float32).reshape(()) if is_remote else float(lr)
        for name in ("grad_scale", "found_inf"):
            if (scalar := getattr(step, name)) is not None:
                scalar = scalar.to(device, torch.float32, non_blocking=device.type == "cuda")
                # A scaler adds up its devices' flags, and torch's kernels skip at exactly 1.
                options[name] = (scalar != 0).float() if name == "found_inf" else scalar
        params, *states = [[columns[column][i] for i in members] for column in self._columns]
        given = [grads[i] for i in members]
        if step.rule is rules.rmsprop:
            if not is_remote:
                _rmsprop(params, given, states, own, options)
            return not is_remote
        if step.rule is rules.sgd:
            options |= {"momentum": own[0] if states else 0.0, "nesterov": bool(own[2])}
            buffers = states[0] if states else []
            torch._fused_sgd_(params, given, buffers, dampening=0, is_first_step=False, **options)
            return True
        counts = step.counts + 1
        if counts.is_cpu and device.type == "cuda":
            counts = counts.pin_memory()
        steps = counts.to(device, non_blocking=device.type == "cuda").unbind()
        options |= {"beta1": own[0], "beta2": own[1], "eps": own[2], "amsgrad": len(states) == 3}
        adam = torch._fused_adamw_ if decoupled else torch._fused_adam_
        own_steps = [steps[self._slots[i]] for i in members]
        adam(params, given, *(*states, [])[:3], own_steps, **options)  # type: ignore[call-overload]
        return True

    def _step_in_batches(
        self, step: Step, columns: Columns, grads: Column, members: list[int], device: torch.device
    ) -> None:
        counts, alike = step.counts.tolist(), defaultdict(list)
        for i in members:
            alike[counts[self._slots[i]]].append(i)
        known, self._batches = self._batches, {}
        sources = [columns[self._columns[0]], grads, *[columns[c] for c in self._columns[1:]]]
        for same in map(tuple, alike.values()):
            dtypes = [source[same[0]].dtype for source in sources]
            batches = known.get(same) or Batches(same, sources[0], batch_size(device), *dtypes)
            self._batches[same] = batches
            with batches.memory():
                first = 0
                for batch in batches:
                    parts = [batch.of(source) for source in sources]
                    for views, own in zip(batch.views, parts, strict=True):
                        torch._foreach_copy_(views, own)
                    step_tensor(step, self._group, self._slots[same[0]], *batch.flat, first=first)
                    first += len(batch.flat[0])
                    for row, (views, own) in enumerate(zip(batch.views, parts, strict=True)):
                        if row != 1 or step.grad_scale is not None:
                            torch._foreach_copy_(own, views)
