"""`tadema.average_checkpoints`."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from ..schedules import Schedule
from .checkpoint import Checkpoint
from .matching import Versions, match
from .mean import Mean
from .output import check_apart, check_free, keeps_kind, state_dict, write_copy
from .saving import save_state_dict
from .sections import MAIN
from .selection import Paths, listing, select
from .stored import Chunk, Stored


def _means(
    checkpoints: Sequence[Checkpoint], tensors: Sequence[Versions], mean: Mean, progress: bool
) -> Generator[tuple[Stored, Chunk, Tensor], None, None]:
    total = sum(versions[-1].numel for _, versions in tensors)
    with _bar(total) if progress and find_spec("tqdm") else nullcontext() as bar:
        for name, versions in tensors:
            for block in versions[-1].blocks():
                yield versions[-1], block, mean.of(name, versions, block.box)
                if bar is not None:
                    bar.update(block.numel)
    for checkpoint in checkpoints:
        checkpoint.check_unchanged()


def _bar(total: int) -> Any:
    from tqdm.auto import tqdm

    return tqdm(total=total, desc="averaging", unit=" weights", unit_scale=True)


def average_checkpoints(
    paths: Paths,
    output: str | os.PathLike[str] | None = None,
    *,
    last: int | None = None,
    weights: Iterable[float] | None = None,
    schedule: Schedule | None = None,
    key: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Any:
    """Averages the weights of saved checkpoints, a few megabytes at a time.

    It reads safetensors and torch.save files, Lightning's checkpoints, and the folders of
    `save_pretrained`, PEFT and `torch.distributed.checkpoint`, in any mixture. It runs no code from
    them. Names, dtypes, integers and all that is not a weight come from the last checkpoint.

    Args:
        paths: The checkpoints, a glob of them, or the folder of a run that holds them. They are
            put in order of the epoch and step numbers in their names. Others keep their places.
        output: Where to write a checkpoint of the same kind as the last. With the suffix of
            another format, such as ".safetensors", it gets the model's state dict alone.
        last: Average only so many, those with the highest step numbers.
        weights: A weight for each path as given, or with `last`, from the oldest of those. They
            are scaled to a sum of 1. By default all are equal.
        schedule: Instead of `weights`, the shares that an EMA with this schedule gives, if it
            starts from the first checkpoint and takes each checkpoint as one update.
        key: Average only the state dict under this key of each file, such as "state_dict_ema".
        overwrite: Replace an output that exists. An input is never replaced.
        progress: Show a progress bar, if tqdm is installed.

    Returns:
        The path of the output, or without one, the model's averaged state dict.
    """
    given = listing(paths)
    chosen, shares = zip(*select(given, last, weights, schedule), strict=True)
    path = None if output is None else Path(output)
    if path is not None:
        check_apart(path, given)
    checkpoints = [Checkpoint(each, key) for each in chosen]
    newest = checkpoints[-1]
    if key is not None and all(each.sections[MAIN].is_bare for each in checkpoints):
        raise ValueError(
            f"no checkpoint has the key {key!r}: they are bare state dicts; leave `key` out, or "
            "give the files or subfolders that hold those weights"
        )
    if output is not None:
        check_free(output, newest, overwrite)
    is_copy = path is not None and keeps_kind(path, newest)
    tensors = match(checkpoints, newest.sections if is_copy else [MAIN])
    with closing(_means(checkpoints, tensors, Mean(shares), progress)) as blocks:
        if path is None:
            return state_dict(newest, blocks)
        place = path.resolve() if path.is_dir() else path  # "." has no name to write beside
        place.parent.mkdir(parents=True, exist_ok=True)
        if is_copy:
            write_copy(place, newest, blocks)
        else:
            save_state_dict(state_dict(newest, blocks), place)
    return path
