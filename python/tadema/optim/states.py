"""An optimizer's parameters, states and step counts, gathered for a table."""

from array import array
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from tadema_kernels import Guard, check_step, is_capturing, is_dtensor, local, upload

from .._core.memory import allocate, fits

_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # quicker to add than a Python number
_grad = attrgetter("grad")
_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def state_dtype(param: Tensor) -> torch.dtype:
    """State in csrc/element.h. In fp16 the square of an everyday gradient would be 0."""
    return _WIDER.get(param.dtype, param.dtype)


def is_16_bit(param: Tensor) -> bool:
    """Whether its steps are rounded stochastically, with noise that its count keys."""
    return param.dtype == torch.bfloat16 or param.dtype in _WIDER


def placed_like(grad: Any, param: Any) -> Any:
    """Tensor parallelism can leave a gradient as partial sums, or still on its way."""
    if not (is_dtensor(grad) and is_dtensor(param)):
        return grad
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    if hasattr(local(grad), "wait"):
        grad._local_tensor = local(grad).wait()
    return grad


def _any_has_gradient(params: list[Tensor]) -> bool:
    return any(map(is_not, map(_grad, params), repeat(None)))


def _check_complete(state: dict[str, Any], keys: list[str], label: str) -> None:
    """Zeros in place of one state would not match the count and the others. torch raises too."""
    for key in keys:
        if state.get(key) is None:
            raise KeyError(
                f"the state of {label} has no {key}; load a complete state, or clear this one "
                "to start afresh"
            )


def _fitting(param: Tensor, state: dict[str, Any], key: str, label: str) -> Tensor:
    """The state, laid out like the parameter, which keeps the two on the kernels' path."""
    old: Any = state.get(key)
    if old is not None and old.shape != param.shape:
        raise ValueError(
            f"the {key} of {label} has shape {tuple(old.shape)}, "
            f"but the parameter has {tuple(param.shape)}; load this model's own state, or "
            "clear this one to start afresh"
        )
    if old is not None and fits(old, param, state_dtype(param), param.device):
        return old  # type: ignore[no-any-return]
    if is_capturing():  # each replay would fill a new one again
        raise RuntimeError(
            f"{label} has no {key} that fits it yet; take one step before capturing a graph"
        )
    new = allocate([param], [state_dtype(param)])[0]
    return new.zero_() if old is None else new.copy_(old.detach())


class OptimizerStates:
    """Makes any missing states. Its dicts go by a parameter's place among all of the optimizer's.

    Each `state["step"]` is a view of `counts`, so that one addition advances them all. SGD counts
    to know when a momentum buffer is new, and saves a step only for a 16-bit parameter.
    """

    def __init__(self, optimizer: Any, grads: Any, previous: "OptimizerStates | None") -> None:
        groups, keys = optimizer.param_groups, optimizer._keys
        self._keys = keys
        everyone = [
            (p, g, i) for g, group in enumerate(groups) for i, p in enumerate(group["params"])
        ]
        self.labels = [
            f"parameter {groups[g]['param_names'][i]!r}"
            if "param_names" in groups[g]
            else f"parameter {i} of group {g}"
            for _, g, i in everyone
        ]
        # A parameter stays while it rests, or a mixture of experts would rebuild at every step.
        before = set(map(id, previous.params.values())) if previous else set()
        self.params: dict[int, Tensor] = {}
        self.owners: dict[int, bytes] = {}
        seen, unstepped = set(), []
        for place, (param, g, _) in enumerate(everyone):
            if id(param) in seen:
                raise ValueError(
                    f"{self.labels[place]} is listed twice, and would be stepped twice; list tied "
                    "parameters once"
                )
            seen.add(id(param))
            if grads[place] is not None:
                check_step(param, grads[place], [], self.labels[place])
            elif id(param) not in before or (keys[g] and not optimizer.state.get(param)):
                unstepped.append(param)
                continue
            self.owners[place] = array("q", (g, len(self.params))).tobytes()
            self.params[place] = param

        found = [optimizer.state.get(param, {}) for param in self.params.values()]
        for place, state in zip(self.params, found, strict=True):
            if state and optimizer._keeps_step:
                _check_complete(state, ["step", *keys[everyone[place][1]]], self.labels[place])
        self.has_16_bit = any(map(is_16_bit, self.params.values()))
        self._saves_step = [optimizer._keeps_step or is_16_bit(p) for p in self.params.values()]
        self._gather_counts(found, optimizer._keeps_step, optimizer._count_device, previous)
        self.states: dict[int, tuple[Tensor, ...]] = {}
        for (place, param), state, step, saves_step in zip(
            self.params.items(), found, self._steps, self._saves_step, strict=True
        ):
            own = keys[everyone[place][1]]
            made = {key: _fitting(param, state, key, self.labels[place]) for key in own}
            self.states[place] = tuple(made.values())
            if own or saves_step:
                state = optimizer.state[param]
                state.update({"step": step, **made} if saves_step else made)
        containers = [optimizer._containers, optimizer.state]
        containers += [state for state in optimizer.state.values() if isinstance(state, dict)]
        containers += [group["params"] for group in groups]
        alarms = [partial(_any_has_gradient, unstepped)] if unstepped else []
        self.guard = Guard(containers, [], alarms)
        self._stepped = list(self.params.values())
        self.sharded = any(map(is_dtensor, self._stepped))

    def _gather_counts(self, found: Any, keeps_step: bool, device: Any, previous: Any) -> None:
        self.counts: Tensor
        self._steps: Any
        if (
            previous
            and previous.counts.device == device
            and previous._counts_for(self, found, keeps_step)
        ):
            self.counts, self._steps = previous.counts, previous._steps  # a graph may hold them
            return
        if any(self._saves_step) and is_capturing():
            raise RuntimeError(
                "the parameters or their gradients changed since the step before capture; take one "
                "more step with the present ones, then capture"
            )
        if keeps_step:
            steps = [state.get("step", 0) for state in found]
        else:
            counted = previous.buffer_counts() if previous else {}
            buffers = [state.get("momentum_buffer") for state in found]
            steps = [counted.get(id(buffer), buffer is not None) for buffer in buffers]
            for i, place in compress(enumerate(self.params), self._saves_step):
                group = array("q", self.owners[place])[0]
                if buffers[i] is not None or not self._keys[group]:  # a new buffer starts at 0
                    steps[i] = found[i].get("step", steps[i])
        # Those that the host knows go in one upload, since a plain copy of each would wait.
        remote = {i: s for i, s in enumerate(steps) if not getattr(s, "is_cpu", True)}
        known = array("f", [0 if i in remote else float(s) for i, s in enumerate(steps)] or [0])
        with torch.inference_mode(False):
            counts = upload(known.tobytes(), device).view(torch.float32)[: len(steps)].clone()
            if remote:
                counts = torch.stack(
                    [remote.get(i, own).to(counts) for i, own in enumerate(counts)]
                )
            self.counts, self._steps = counts, counts.unbind()

    def buffer_counts(self) -> dict[int, Tensor]:
        """The count of each of SGD's buffers, by id. It is 0 while a scaler skips every step."""
        pairs = zip(self.states.values(), self._steps, strict=True)
        return {id(own[0]): count for own, count in pairs if own}

    def _counts_for(self, other: "OptimizerStates", found: Any, keeps_step: bool) -> bool:
        """Whether these counts are still those of the other's parameters and states."""
        if not keeps_step and self._keys != other._keys:  # momentum was switched on or off
            return False
        ours = [*self.params.values(), *compress(self._steps, self._saves_step)]
        theirs = [*other.params.values()]
        theirs += [state.get("step") for state in compress(found, other._saves_step)]
        if not keeps_step:
            ours += [(*own, None)[0] for own in self.states.values()]
            theirs += [state.get("momentum_buffer") for state in found]
        return list(map(id, ours)) == list(map(id, theirs))

    def advance(self, grads: Any, found_inf: Tensor | None) -> None:
        """Counts a step that was taken with these gradients, and lets autograd see it."""
        added, moved = _ONE, self._stepped
        if len(moved) < len(grads):
            grads = list(map(grads.__getitem__, self.params))
        if any(map(is_, grads, repeat(None))):
            stepped = bytes(map(is_not, grads, repeat(None)))
            added, moved = upload(stepped, self.counts.device), list(compress(moved, stepped))
        increment_version(moved + list(map(local, moved)) if self.sharded else moved)
        if found_inf is not None:
            added = added * (found_inf.reshape(()).to(self.counts.device) == 0)
        self.counts.add_(added)
