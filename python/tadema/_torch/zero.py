"""Where DeepSpeed ZeRO-3 keeps a parameter's values. The parameter itself is empty between uses."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, distributed, nn

_MARK, _PART = "ds_id", "ds_tensor"  # attributes of a partitioned parameter
_LINK = "_hp_mapping"  # from a parameter to its master weight, under ZeRO-1 and ZeRO-2
_UNLINKED = {"fused": "FP16_Optimizer", "unfused": "FP16_UnfusedOptimizer"}
_PREFETCHES = "ds_inflight_param_registry"  # of the module that DeepSpeed was given


class Partition:
    """A flattened parameter, padded with zeros and cut into one equal part for each rank."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.shape: torch.Size = parameter.ds_shape
        self.group = parameter.ds_process_group or distributed.group.WORLD
        self.slot = vars(parameter), _PART

    @property
    def part(self) -> Tensor:
        """This rank's. It is current after each step, also for a persistent parameter."""
        return self.slot[0][_PART]  # type: ignore[no-any-return]

    @property
    def _size(self) -> int:
        return ceil(self.shape.numel() / distributed.get_world_size(self.group))

    @property
    def device(self) -> torch.device:
        """One that the group can send from. With offload, the part itself is on the CPU."""
        return torch.device(sys.modules["deepspeed"].get_accelerator().current_device_name())

    def check(self, name: str) -> None:
        """Raises unless the part holds the parameter's values."""
        if getattr(self.parameter, "nvme_swapper", None) is not None:
            raise TypeError(
                f"{name!r} in the model is under ZeRO-3's NVMe offload, which keeps its values in "
                'a file between uses; set offload_param.device to "cpu"'
            )
        if hasattr(self.part, "ds_quant_scale"):
            raise TypeError(
                f"{name!r} in the model is quantized by ZeRO-3, which keeps codes in place of its "
                "values; turn zero_quantized_nontrainable_weights off"
            )
        if self.part.shape != (self._size,):
            raise TypeError(
                f"{name!r} in the model is not split evenly over its ZeRO-3 process group, so "
                "this rank's part cannot be located; use plain ZeRO-3, without MiCS"
            )

    def cut(self, whole: Tensor) -> Tensor:
        """A copy of this rank's part of a tensor that has the parameter's shape."""
        size = self._size
        own = whole.detach().flatten()[distributed.get_rank(self.group) * size :][:size]
        return torch.cat([own, own.new_zeros(size - len(own))])

    def unpadded(self, part: Tensor) -> Tensor:
        return part[: max(0, self.shape.numel() - distributed.get_rank(self.group) * len(part))]

    def gather(self, part: Tensor) -> Tensor:
        """The reverse of `cut`. Every rank of the group must ask."""
        sent = part.detach().to(self.device)
        padded = sent.new_empty(distributed.get_world_size(self.group), len(sent))
        distributed.all_gather(list(padded.view(torch.uint8)), sent.view(torch.uint8), self.group)
        flat = padded.view(-1)[: self.shape.numel()]
        # Savers such as safetensors take a tensor that lies in a larger storage for a shared one.
        return (flat if len(flat) == padded.numel() else flat.clone()).view(self.shape)

    def set_master(self, part: Tensor) -> None:
        """Writes the optimizer's fp32 copy, from which each step overwrites the parameter."""
        optimizer = getattr(self.parameter, "_z3_optimizer", None)
        stepped = getattr(optimizer, "grad_position", ())
        if optimizer is not None and optimizer.get_param_id(self.parameter) in stepped:
            optimizer.set_local_hp_param(part, self.parameter)


def partitions_in(names: Iterable[str], tensors: Sequence[Any]) -> list[tuple[str, Partition]]:
    if "deepspeed" not in sys.modules:
        return []
    named = zip(names, tensors, strict=True)
    return [(name, Partition(tensor)) for name, tensor in named if hasattr(tensor, _MARK)]


def unlinked_optimizers(tensors: Iterable[Tensor]) -> list[Any]:
    """DeepSpeed's optimizers for 16-bit training without ZeRO, if these tensors may have one.

    No attribute leads from a parameter to them, so the collector is asked for all that exist.
    """
    modules = [sys.modules.get(f"deepspeed.runtime.fp16.{name}_optimizer") for name in _UNLINKED]
    if not (all(modules) and distributed.is_initialized()):
        return []
    if not any(t.requires_grad and t.itemsize == 2 and not hasattr(t, _LINK) for t in tensors):
        return []
    kinds = tuple(map(getattr, modules, _UNLINKED.values()))
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def masters_of(tensors: Sequence[Tensor], unlinked: Iterable[Any]) -> list[tuple[int, int, Tensor]]:
    """Below ZeRO-3, this rank's pieces of the copies from which each step overwrites the tensors.

    Each is the index of a tensor, where the piece starts in it, and the piece.
    """
    links = [(i, link) for i, t in enumerate(tensors) if (link := getattr(t, _LINK, None))]
    found = [(i, link.lp_fragment_address.start, link.hp_fragment.detach()) for i, link in links]
    for optimizer in unlinked:
        index = {id(tensor): i for i, tensor in enumerate(tensors)}
        for k, group in enumerate(optimizer.fp16_groups):
            if hasattr(optimizer, "fp32_groups_flat"):
                masters = optimizer.fp32_groups_flat[k].detach().split([p.numel() for p in group])
            else:
                masters = [master.detach() for master in optimizer.fp32_groups[k]]
            pairs = zip(map(id, group), masters, strict=True)
            found += [(index[key], 0, master) for key, master in pairs if key in index]
    return found


def alarms_for(tensors: Iterable[Any]) -> list[Callable[[], bool]]:
    """`deepspeed.initialize` partitions all parameters in place, so one of them can tell."""
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) and not hasattr(tensor, _MARK):
            return [partial(vars(tensor).__contains__, _MARK)]
    return []


def release(partitions: Iterable[Partition], modules: Sequence[nn.Module]) -> None:
    """Drops the gathered copies: persistent, prefetched, and kept for reuse. No collective.

    The next forward pass gathers each parameter from its parts.
    """
    parameters = [partition.parameter for partition in partitions]
    optimizers = {getattr(parameter, "_z3_optimizer", None) for parameter in parameters} - {None}
    roots = [*modules, *(optimizer.module for optimizer in optimizers)]  # type: ignore[union-attr]
    prefetches = [vars(root)[_PREFETCHES] for root in roots if _PREFETCHES in vars(root)]
    for parameter in parameters:
        for pending in prefetches:
            if parameter in pending:
                pending.pop(parameter).wait()
        if parameter.ds_status.name == "AVAILABLE":
            parameter.ds_active_sub_modules.clear()  # left by a forward pass that raised
            parameter.partition()
        parameter.ds_secondary_tensor = None  # the node's own copy, under ZeRO++


@contextmanager
def gathering_on_save(engine: Any) -> Iterator[None]:
    """Otherwise a trainer saves DeepSpeed's own checkpoint, which has the live fp32 weights."""
    asked = "zero_gather_16bit_weights_on_model_save"
    if hasattr(type(engine), asked):
        vars(engine)[asked] = lambda: True
    try:
        yield
    finally:
        vars(engine).pop(asked, None)


def refuse_hidden_steps(optimizer: object) -> None:
    """These never call the step of the optimizer in them, so no update would ever be made."""
    is_deepspeed = type(optimizer).__module__.startswith("deepspeed.")
    if is_deepspeed and (vars(optimizer).get("zenflow") or "SuperOff" in type(optimizer).__name__):
        raise TypeError(
            "DeepSpeed's ZenFlow and SuperOffload step in other processes, which an average cannot "
            "follow; turn them off, or call ema.update() after each step yourself"
        )
