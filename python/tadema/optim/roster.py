"""An optimizer's parameters and states as lists, kept for as long as they stay the same."""

from array import array
from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tadema_kernels.capture import is_capturing
from tadema_kernels.checks import check_step
from tadema_kernels.dtensor import is_dtensor
from tadema_kernels.lists import Column, Tensors
from tadema_kernels.step import upload

from ..copying import allocate_like, fits
from ..joint import Stepped
from ..watch import SlotWatch

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # quicker to add than a Python number


def all_params(optimizer: Optimizer) -> Tensors:
    return tuple(chain.from_iterable([group["params"] for group in optimizer.param_groups]))


def _labels(optimizer: Optimizer) -> list[str]:
    return [
        f"parameter {group['param_names'][i]!r}"
        if "param_names" in group
        else f"parameter {i} of group {g}"
        for g, group in enumerate(optimizer.param_groups)
        for i in range(len(group["params"]))
    ]


def _state_like(param: Tensor, state: Tensor | None) -> Tensor:
    """Laid out like the parameter, which keeps the two on the kernels' path."""
    if state is None:
        return allocate_like(param).zero_()
    if fits(state, param, param.dtype, param.device):
        return state
    with torch.no_grad():
        return allocate_like(param).copy_(state)


def _placed_like(grad: Any, param: Any) -> Any:
    """Tensor parallelism can leave a gradient as partial sums, or still on its way."""
    if not (is_dtensor(grad) and is_dtensor(param)):
        return grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    if hasattr(grad._local_tensor, "wait"):
        grad._local_tensor = grad._local_tensor.wait()
    return grad


class Roster:
    """Makes any missing states, and gathers the step counts into one tensor.

    Each `state["step"]` is a view of `counts`, so that one addition advances them all. SGD keeps no
    step in its state, and counts only to know when a momentum buffer is new.
    """

    keys: Sequence[list[str]]
    stepped: Stepped

    def __init__(
        self,
        optimizer: Optimizer,
        grads: Column,
        keys: Sequence[list[str]],
        keeps_step: bool,
        device: torch.device,
        previous: "Roster | None",
    ) -> None:
        self.params, self.keys = all_params(optimizer), keys
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        group_of = [g for g, size in enumerate(self._sizes) for _ in range(size)]
        # A parameter stays listed while it rests, or a mixture of experts would rebuild this at
        # every step.
        before = set(map(id, previous.stepped.params)) if previous else set()
        self.listed = [
            grad is not None
            or (id(param) in before and (not keys[g] or bool(optimizer.state.get(param))))
            for param, grad, g in zip(self.params, grads, group_of, strict=True)
        ]
        self._unlisted = [not listed for listed in self.listed]
        labels = _labels(optimizer)
        if len(set(map(id, self.params))) < len(self.params):
            twice = next(
                i for i, p in enumerate(self.params) if sum(p is q for q in self.params) > 1
            )
            raise ValueError(f"{labels[twice]} is listed twice, and would be stepped twice")
        slots = [slot for slot, present in enumerate(self.listed) if present]
        params = tuple(self.params[slot] for slot in slots)
        found = [optimizer.state.get(param, {}) for param in params]
        for slot, param, state in zip(slots, params, found, strict=True):
            if grads[slot] is not None:
                check_step(param, _placed_like(grads[slot], param), [], labels[slot])
            _check_state(param, state, keys[group_of[slot]], labels[slot])

        self._sharded = any(map(is_dtensor, params))
        if previous and previous.keys == keys and previous._has_counts_of(params, found, device):
            self.counts: Tensor = previous.counts  # a CUDA graph may hold its address
        else:
            self.counts = _gather_counts(found, keeps_step, device)
        states, watched = [], []
        for slot, param, count in zip(slots, params, self.counts.unbind(), strict=True):
            own = keys[group_of[slot]]
            state = optimizer.state[param] if own else {}
            made = {key: _state_like(param, state.get(key)) for key in own}
            state.update({"step": count, **made} if keeps_step else made)
            states.append(tuple(made.values()))
            watched += [(state, key) for key in (("step", *own) if keeps_step else own)]
        self._watch = SlotWatch(watched)
        self._state, self._dicts = optimizer.state, list(optimizer.state.values())
        owners = [array("q", (group_of[slot], i)).tobytes() for i, slot in enumerate(slots)]
        self.stepped = Stepped(params, states, owners, [labels[slot] for slot in slots])

    def _has_counts_of(self, params: Tensors, states: list[Any], device: torch.device) -> bool:
        owners = set(map(id, self._watch.owners))
        try:
            return (
                list(map(id, params)) == list(map(id, self.stepped.params))
                and self.counts.device == device
                and owners == {id(state) for state in states if state}
                and self._watch.holds()
            )
        except KeyError:
            return False

    def gradients(self, grads: Column) -> Column:
        """The listed parameters' own, out of all."""
        listed = tuple(compress(grads, self.listed))
        return tuple(map(_placed_like, listed, self.stepped.params)) if self._sharded else listed

    def covers(self, grads: Column) -> bool:
        return all(map(is_, compress(grads, self._unlisted), repeat(None)))

    def advance(self, grads: Column, found_inf: Tensor | None) -> None:
        """Counts a step of the listed parameters, taken with these gradients."""
        added = _ONE
        stepping = bytearray(map(is_not, grads, repeat(None)))
        if 0 in stepping:
            added = upload(torch.frombuffer(stepping, dtype=torch.bool), self.counts.device)
        if found_inf is not None:
            added = added * (found_inf.reshape(()).to(self.counts.device) == 0)
        self.counts.add_(added)

    def holds(self, optimizer: Optimizer, params: Tensors) -> bool:
        state = optimizer.state
        try:
            return (
                [len(group["params"]) for group in optimizer.param_groups] == self._sizes
                and all(map(is_, params, self.params))
                and state is self._state
                and len(state) == len(self._dicts)
                and all(map(is_, state.values(), self._dicts))
                and self._watch.holds()
            )
        except KeyError:
            return False


def _check_state(param: Tensor, state: dict[str, Any], keys: list[str], label: str) -> None:
    for key in keys:
        tensor = state.get(key)
        if tensor is not None and tensor.shape != param.shape:
            raise ValueError(
                f"the {key} of {label} has shape {tuple(tensor.shape)}, "
                f"but the parameter has {tuple(param.shape)}"
            )
        # Each replay would fill a new state again.
        if is_capturing() and (
            tensor is None or not fits(tensor, param, param.dtype, param.device)
        ):
            raise RuntimeError(
                f"{label} has no {key} that fits it yet; take one step before capturing a graph"
            )


@torch.inference_mode(False)
def _gather_counts(states: list[dict[str, Any]], keeps_step: bool, device: torch.device) -> Tensor:
    if not keeps_step:
        old = [float(state.get("momentum_buffer") is not None) for state in states]
        return upload(torch.tensor(old, dtype=torch.float32, device="cpu"), device)
    if is_capturing():
        raise RuntimeError(
            "the parameters or their gradients changed since the step before capture"
        )
    # Those that the host knows go in one upload, since a plain copy of each would wait.
    steps = [state.get("step", 0) for state in states]
    remote = {i: s for i, s in enumerate(steps) if isinstance(s, Tensor) and not s.is_cpu}
    known = [0.0 if i in remote else float(step) for i, step in enumerate(steps)]
    counts = upload(torch.tensor(known, dtype=torch.float32, device="cpu"), device)
    if not remote:
        return counts
    return torch.stack([remote.get(i, count).to(counts) for i, count in enumerate(counts)])
