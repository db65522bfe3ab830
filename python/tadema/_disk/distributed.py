"""Finds the tensors in a folder of `torch.distributed.checkpoint`, however they were sharded.

torch's own reader would unpickle the metadata, and so run any code in it.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from . import torch_file
from .pickles import Unpickler
from .stored import Box, Chunk, Leaves, Stored

METADATA = ".metadata"


def _chunk(folder: Path, place: dict[str, Any], corner: tuple[int, ...]) -> Chunk:
    """Each is an archive of `torch.save`, among others in the file of one rank."""
    name, begin, length = place["relative_path"], place["offset"], place["length"]
    if Path(name).name != name:
        raise ValueError(f"it points to {name}, which is not in its folder")
    if place.get("transform_descriptors"):
        raise ValueError("its tensors are compressed; save it without extensions")
    with (folder / name).open("rb") as file:
        if begin + length > file.seek(0, 2):
            raise ValueError(f"{name} is truncated")
        tensor = torch_file.read_archive(folder / name, file, begin, begin + length)[()]
    if not isinstance(tensor, Stored):
        raise ValueError(f"{name} holds a tensor that is not plain: {tensor}")
    return replace(tensor.chunks[0], box=Box(corner, tensor.shape))


def read(path: Path, file: BinaryIO, size: int) -> Leaves:
    """`path` is that of the metadata."""
    metadata = Unpickler(file).load().state
    chunks = defaultdict(list)
    for index, place in metadata["storage_data"].items():
        if (corner := index.state.get("offset")) is not None:  # only a tensor has one
            chunks[index.state["fqn"]].append(_chunk(path.parent, place.state, corner))
    nesting = metadata.get("planner_data") or {}
    leaves: Leaves = {}
    for name, entry in metadata["state_dict_metadata"].items():
        keys = tuple(map(str, nesting.get(name, (name,))))
        leaves[keys] = entry
        if own := sorted(chunks[name], key=lambda chunk: chunk.box):
            leaves[keys] = tensor = Stored(own[0].dtype, entry.state["size"], tuple(own))
            if sum(chunk.numel for chunk in own) != tensor.numel:
                raise ValueError(f"the shards of {name!r} do not make up the whole tensor")
    return leaves
