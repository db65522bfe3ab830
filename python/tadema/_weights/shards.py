"""DTensors in a checkpoint. One that has been pickled holds the shard of the rank that saved it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from tadema_kernels import is_dtensor, whole

from .._model.tensors import ModelLink
from .._torch.callers import inside_accelerate_save, writes_for_accelerate
from .partitioned import meshes_of


def for_the_saver(shadows: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Gathered where every rank asks and one writes, on that rank's CPU. Otherwise as they are."""
    if not inside_accelerate_save():
        return shadows
    gathered = {}
    for key, shadow in {id(s): s for s in shadows.values() if is_dtensor(s)}.items():
        full = whole(shadow)
        if writes_for_accelerate():
            gathered[key] = full.cpu()
    return {name: gathered.get(id(shadow), shadow) for name, shadow in shadows.items()}


def _meshes(tensors: Iterable[Any]) -> list[Any]:
    return list({id(t.device_mesh): t.device_mesh for t in tensors if is_dtensor(t)}.values())


def _place_in(mesh: Any) -> list[int] | None:
    """This rank's coordinates. The mesh's own are those of the rank that made it."""
    if not distributed.is_initialized():
        return [0] * mesh.ndim if mesh.size() == 1 else None
    try:
        ranks = mesh.mesh
    except RuntimeError:  # a submesh of a run that did not have this rank
        return None
    found = (ranks == distributed.get_rank()).nonzero().tolist()
    return found[0] if found and ranks.max() < distributed.get_world_size() else None


def _is_foreign(tensor: Any, here: list[int] | None) -> bool:
    saver = tensor.device_mesh.get_coordinate()
    split = [dim for dim, way in enumerate(tensor.placements) if not way.is_replicate()]
    return any(here is None or saver is None or here[dim] != saver[dim] for dim in split)


def refuse_foreign_shards(
    saved: Collection[Any], own: Iterable[Tensor], model: ModelLink | None = None
) -> None:
    """Raises on all ranks that share the average, if one has been given another's shards."""
    meshes = _meshes(saved)
    if not meshes:
        return
    own_meshes = _meshes(own) + meshes_of(model.current().partitions.values() if model else ())
    if set(map(id, meshes)) <= set(map(id, own_meshes)):  # they have never left this process
        return
    places = {id(mesh): _place_in(mesh) for mesh in meshes}
    sharded = filter(is_dtensor, saved)
    foreign = any(_is_foreign(tensor, places[id(tensor.device_mesh)]) for tensor in sharded)
    for mesh in own_meshes:
        flag = torch.tensor([int(foreign)], device=mesh.device_type)
        for group in mesh.get_all_groups():
            distributed.all_reduce(flag, distributed.ReduceOp.MAX, group)
        foreign = bool(flag)
    if foreign:
        raise ValueError(
            "the checkpoint holds only the shards of the rank that saved it, and is being loaded "
            "on another rank, or on another number of ranks. Give each rank its own file, or save "
            "and load with torch.distributed.checkpoint"
        )
