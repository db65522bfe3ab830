"""The way into and out of an average under DeepSpeed ZeRO-3.

Its shadows are flat parts, as the model's are. Outside they are DTensors of the parameters' own
shapes, as under FSDP2, so that a checkpoint depends on neither DeepSpeed nor the number of ranks.
Tensors are gathered one at a time, so no rank holds the whole average. Every rank must ask.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import check_shape, whole

from .._core.average import Average, Pairs
from .._model.selection import is_packed
from .._model.tensors import ModelLink, ModelTensors
from .._torch.zero import Partition
from .blocks import refuse_inside
from .interrupts import Action
from .receiver import Receiver


@cache
def _mesh(group: Any, device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group, device_type)


def meshes_of(partitions: Iterable[Partition]) -> list[Any]:
    return list(dict.fromkeys(_mesh(p.group, p.device.type) for p in partitions))


def sharding_of(partition: Partition) -> tuple[Any, ...]:
    """The mesh and the placements of the flattened parameter."""
    from torch.distributed.tensor import Shard

    return _mesh(partition.group, partition.device.type), (Shard(0),)


def _as_dtensor(partition: Partition, part: Tensor, device: torch.device | None = None) -> Tensor:
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh, by_rows = sharding_of(partition)
    placements = by_rows if partition.shape else [Replicate()]
    sharded = distribute_tensor(partition.gather(part), mesh, placements, src_data_rank=None)
    return sharded.to(device or part.device, copy=True)  # a view would keep all of it alive


def _converted(tensors: Mapping[str, Any], convert: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Tied names go on sharing one tensor."""
    made: dict[int, Any] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in made:
            made[id(tensor)] = convert(name, tensor)
    return {name: made[id(tensor)] for name, tensor in tensors.items()}


def _holding(average: Average, shadows: dict[str, Tensor]) -> Average:
    temporary = average.afresh()
    temporary.shadows = shadows
    return temporary


@torch.inference_mode(False)
def shaped(average: Average) -> Average:
    """A temporary copy of the average, in the parameters' shapes."""

    def convert(name: str, shadow: Tensor) -> Tensor:
        partition = average.partitions.get(name)
        return shadow if partition is None else _as_dtensor(partition, shadow)

    return _holding(average, _converted(average.lend(), convert))


def parts_of(saved: Mapping[str, Any], model: ModelTensors) -> dict[str, Any]:
    """A checkpoint's tensors, cut as the model's are."""

    def convert(name: str, tensor: Any) -> Any:
        partition = model.partitions.get(model.index.get(name, -1))
        if partition is None or not isinstance(tensor, Tensor):
            return tensor
        labels = f"{name!r} in the model", f"{name!r} in the checkpoint"
        check_shape(partition.shape, tensor.shape, *labels)
        return partition.cut(whole(tensor)).to(tensor.device)

    return _converted(saved, convert)


@torch.no_grad()
def exports(
    pairs: Pairs, sources: Sequence[Tensor], full: bool, device: torch.device | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The tracked and the partitioned tensors, and a copy to export in the place of each."""
    model = pairs.model
    values = {place: partition.part for place, partition in model.partitions.items()}
    for place, partition in model.partitions.items():
        partition.check(model.names[place])
    values |= dict(zip(pairs.places, sources, strict=True))
    copies = []
    for place, value in values.items():
        live = model.tensor(place)
        copy = value.to(live.dtype, copy=True)
        if place not in model.partitions:
            copies.append(copy.to(device or live.device))
        elif full:
            copies.append(model.partitions[place].gather(copy).to(device or live.device))
        else:
            copies.append(_as_dtensor(model.partitions[place], copy, device or live.device))
    return list(map(model.declared, values)), copies


def prepare_copy(average: Average, pairs: Pairs, model: Any) -> Action:
    """Checks another model, and returns the action that gives it the average and frozen weights."""
    link, live = ModelLink(model), pairs.model
    other = link.current()
    frozen = {
        name: live.tensor(place)
        for place in pairs.waiting
        for name in live.names_of(place)
        if name in other.index and not is_packed(live.declared(place))
    }

    def convert(name: str, tensor: Tensor) -> Tensor:
        source = live.partitions.get(live.index[name])
        target = other.partitions.get(other.index.get(name, -1))
        if source is None:
            return tensor
        source.check(name)
        if target is None:
            return _as_dtensor(source, tensor)
        target.check(name)
        check_shape(target.shape, source.shape, f"{name!r} in the destination", "its average")
        return target.cut(source.gather(tensor))

    temporary = _holding(average, _converted(frozen | average.shadows, convert))
    receiver = Receiver(temporary, link, "the destination")
    receiver.current()
    refuse_inside("copy_to()", map(other.tensor, receiver.built.shadows))

    def write(alive: Average = temporary) -> None:  # the receiver holds it only weakly
        receiver.write()
        receiver.write_masters()

    return write
