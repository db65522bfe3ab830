"""Puts the mean into a copy of the last checkpoint, or into a state dict in memory."""

import os
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .archive import renew_checksum
from .checkpoint import Checkpoint, is_safetensors
from .files import atomically
from .folders import SUFFIXES
from .pickles import StandIn
from .sections import MAIN
from .stored import Buffer, Chunk, Stored, Unreadable

Blocks = Iterable[tuple[Stored, Chunk, Tensor]]  # a tensor, a block of it, and that block's mean


def keeps_kind(output: Path, last: Checkpoint) -> bool:
    """False if the output's suffix asks for another format than the last checkpoint's."""
    if output.suffix not in SUFFIXES or output.suffix == last.path.suffix:
        return True
    return last.path.is_file() and is_safetensors(last.path) == (output.suffix == ".safetensors")


def _files_in(path: Path) -> list[Path]:
    return [each for each in path.rglob("*") if not each.is_dir()] if path.is_dir() else [path]


def check_apart(output: Path, inputs: Sequence[Path]) -> None:
    """Refuses an output that would change an input, however either is spelt or linked."""
    place = output.resolve()
    for path in inputs:
        real = path.resolve()
        is_linked = output.is_file() and any(
            each.exists() and each.samefile(output) for each in _files_in(path)
        )
        is_inside = any(real == each.resolve() for each in (output, *output.absolute().parents))
        if is_linked or is_inside or place.is_relative_to(real) or real.is_relative_to(place):
            raise ValueError(
                f"the output {output} would change the input {path}; choose a place outside it"
            )


def check_free(given: str | os.PathLike[str], last: Checkpoint, overwrite: bool) -> None:
    """Even with `overwrite`, a folder may hold only files that the new one will have too."""
    output = Path(given)
    is_folder = last.path.is_dir() and keeps_kind(output, last)
    if not is_folder and os.fspath(given).endswith(("/", os.sep)):
        raise ValueError(f"the output {given} names a folder, but the average is one file; name it")
    if not output.exists():
        return
    if not (output.is_dir() if is_folder else output.is_file()):
        kind = "folder" if is_folder else "regular file"
        raise FileExistsError(f"the output {output} exists, and is not a {kind}; choose another")
    present = _files_in(output)
    if present and not overwrite:
        raise FileExistsError(
            f"the output {output} exists; choose another, or pass overwrite=True (--overwrite)"
        )
    coming = {output / path.relative_to(last.path) for path in last.files}
    if is_folder and (others := sorted(set(present) - coming)):
        raise FileExistsError(
            f"overwriting {output} would delete {others[0]}; remove it, or choose another output"
        )


def write_copy(output: Path, last: Checkpoint, blocks: Blocks) -> None:
    with atomically(output, folder=last.path.is_dir()) as partial:
        copies = {path: partial / path.relative_to(last.path) for path in last.files}
        for path, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        buffer, records = Buffer(), set()
        for _, block, mean in blocks:
            replace(block, path=copies[block.path]).write(mean, buffer)
            if block.record:
                records.add((copies[block.path], block.record))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(lambda pair: renew_checksum(*pair), sorted(records)))


def state_dict(last: Checkpoint, blocks: Blocks) -> dict[str, Any]:
    """The model's alone, with the names and ties that it has in the last checkpoint."""
    tensors: dict[Stored, Tensor] = {}

    def loaded(name: str, value: Any) -> Any:
        if isinstance(value, Stored):
            return tensors[value] if value in tensors else tensors.setdefault(value, value.load())
        if isinstance(value, dict):
            return {key: loaded(name, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(loaded(name, item) for item in value)
        if isinstance(value, StandIn | Unreadable | type):
            raise ValueError(
                f"{name!r} in {last.path} is not a dense tensor or plain data; write an output "
                "of the same kind as that checkpoint, which keeps it"
            )
        return value

    for tensor, block, mean in blocks:
        if tensor not in tensors:
            tensors[tensor] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        # An expanded dimension has one element in the file.
        sizes = zip(block.box.shape, tensor.shape, block.stride, strict=True)
        box = block.box._replace(shape=tuple(n if step else whole for n, whole, step in sizes))
        box.of(tensors[tensor], tensor.box.corner).copy_(mean)
    return {name: loaded(name, entry) for name, entry in last.sections[MAIN].entries.items()}
