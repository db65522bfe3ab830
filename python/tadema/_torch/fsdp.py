"""Where FSDP2 keeps its sharded parameters, and the sharding schemes that cannot be averaged."""

import gc
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn


def managed_slots() -> dict[int, dict[str, tuple[Any, Any]]]:
    """By the id of a module's `_parameters`, then a key: its sharder, and FSDP2's record.

    After a forward pass the parameter's own slot may hold a temporary full tensor. FSDP2 has no
    public way to the DTensor then, nor from a submodule to the ancestor that shards it.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return {}
    slots: dict[int, dict[str, tuple[Any, Any]]] = {}
    for root in list(sys.modules["torch.distributed._composable_state"]._module_state_mapping):
        if not isinstance(root, fsdp.FSDPModule):
            continue
        state = root._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has at most one
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            for record in group.fsdp_params:
                info = record._module_info
                modules = (info.module, *info.shared_modules)
                for module, key in zip(
                    modules, (info.param_name, *info.shared_param_names), strict=True
                ):
                    slots.setdefault(id(module._parameters), {})[key] = (root, record)
    return slots


def slot_of(record: Any) -> tuple[dict[str, Any], str]:
    return vars(record), "sharded_param"


def upload_device(record: Any) -> torch.device | None:
    """The GPU that reads this parameter from the host, under CPUOffloadPolicy."""
    return record.device if record.offload_to_cpu and record.device.type != "cpu" else None


def wait_for_uploads(devices: set[torch.device]) -> None:
    """A forward pass only queues them, on streams of its own, so a write could overtake them."""
    for device in devices:
        torch.get_device_module(device).synchronize(device)


def managed_tensors() -> dict[int, tuple[Any, Any]]:
    """`managed_slots` by the id of each parameter, and of its temporary full stand-in."""
    forms = ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
    return {
        id(tensor): (root, record)
        for records in managed_slots().values()
        for root, record in records.values()
        for form in forms
        if (tensor := vars(record).get(form)) is not None
    }


def registry() -> list[Any]:
    """A dict that gains a key whenever a module is sharded, if this torch has one."""
    with suppress(ImportError, AttributeError):
        from torch.distributed._composable_state import _module_state_mapping

        return [vars(_module_state_mapping)["data"]]
    return []


def refuse_replaced(loose: Mapping[str, Tensor]) -> None:
    """Raises for a parameter that stands still, since sharding took it out of its module."""
    records = [record for own in managed_slots().values() for _, record in own.values()]
    shapes = {record.sharded_param.shape for record in records}
    suspects = {n: t for n, t in loose.items() if isinstance(t, nn.Parameter) and t.shape in shapes}
    if not suspects:
        return
    # A parameter does not know its module, nor FSDP2 what it replaced. This search is rare.
    alive = (vars(item) for item in gc.get_objects() if issubclass(type(item), nn.Module))
    owned = {id(p) for own in alive for _, p in own.get("_parameters", {}).items()}
    for name in [name for name, tensor in suspects.items() if id(tensor) not in owned][:1]:
        raise ValueError(
            f"parameter {name!r} is in no module, so fully_shard seems to have replaced it; build "
            "the EMA on the module, which follows its sharding, or after fully_shard"
        )


_FSDP1 = (
    "is managed by FSDP1 (FullyShardedDataParallel), whose flat buffers hide which part of a "
    "parameter each rank has; use FSDP2 (torch.distributed.fsdp.fully_shard)"
)


def refuse_flattened(modules: Sequence[nn.Module], prefixes: Sequence[str]) -> None:
    if "torch.distributed.fsdp" not in sys.modules:
        return
    for module, prefix in zip(modules, prefixes, strict=True):
        if (
            vars(module).get("_fsdp_use_orig_params") is False
            or "_fsdp_wrapped_module" in module._modules
        ):
            raise TypeError(f"{prefix[:-1] or 'the model'} {_FSDP1}")


def refuse_flat_parameters(tensors: Sequence[Tensor], names: Sequence[str]) -> None:
    for tensor, name in zip(tensors, names, strict=True):
        if hasattr(tensor, "_fsdp_flattened"):
            raise TypeError(f"{name!r} in the model {_FSDP1}")
