"""A folder of snapshots, and which of them belong to one run.

Each start or resumption writes a branch of its own, so none overwrites another's files. A snapshot
lists the branches that led to it, which leaves out whatever a resumed run went back on.
"""

import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tadema_kernels import checked_count

from . import snapshot
from .snapshot import Snapshot

_NAME = re.compile(r"run-((\d+)-[0-9a-f]+)-step-(\d+)\.safetensors")


def path_of(folder: Path, branch: str, step: int) -> Path:
    return folder / f"run-{branch}-step-{step:09d}.safetensors"


def listing(folder: Path) -> list[tuple[int, int, str]]:
    """The branch number, step and branch of each snapshot, in the order of writing."""
    found = (_NAME.fullmatch(path.name) for path in folder.iterdir())
    return sorted((int(name[2]), int(name[3]), name[1]) for name in found if name)


def new_branch(folder: Path) -> str:
    number = 1 + max((number for number, _, _ in listing(folder)), default=0)
    return f"{number:03d}-{secrets.token_hex(4)}"  # unique even if files are moved or deleted


def check_output(path: Path) -> None:
    """Refuses to write over a snapshot of any run, however its path is spelt or linked."""
    if path.exists() and not path.is_file():
        raise ValueError(f"the output {path} is not a regular file; give the name of one")
    named = any(_NAME.fullmatch(each.name.lower()) for each in (path, Path(os.path.realpath(path))))
    if named or (path.exists() and snapshot.is_snapshot(path)):
        raise ValueError(
            f"the output {path} is a snapshot, or is named as one; choose another name"
        )


def _read(folder: Path, branch: str, step: int) -> Snapshot:
    found = snapshot.read(path_of(folder, branch, step))
    if [*found.history.items()][-1] != (branch, step):
        raise ValueError(
            f"{found.path} was renamed: it is another run's or another step's; "
            "give it back its name, or remove it"
        )
    return found


def _last(source: Path) -> Snapshot:
    if source.is_file():
        return snapshot.read(source)
    # A process that never trained has written only its initial weights.
    written = [(branch, step) for _, step, branch in listing(source) if step]
    if not written:
        raise FileNotFoundError(
            f"{source} holds no snapshot of a step after 0; call record() "
            "after every update, and save() at the end"
        )
    return _read(source, *written[-1])


def read_run(source: Path, step: int | None) -> list[Snapshot]:
    """In order, the snapshots up to `step` of the run that led to a file, or to a folder's last."""
    step = None if step is None else checked_count("step", step, 0)
    last = _last(source)
    folder = last.path.parent
    branches = {
        at: branch
        for _, at, branch in listing(folder)
        if at <= last.history.get(branch, -1) and at < last.step
    }
    if step is not None and step != last.step:
        if step not in branches:
            near = sorted(sorted([*branches, last.step], key=lambda at: abs(at - step))[:3])
            raise ValueError(f"there is no snapshot of step {step}; the nearest are of {near}")
        last = _read(folder, branches[step], step)
    steps = [at for at in sorted(branches) if at < last.step]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the checksums take the time
        run = list(pool.map(lambda at: _read(folder, branches[at], at), steps))
    for earlier in run:
        if earlier.averages != last.averages:
            raise ValueError(f"{earlier.path} holds other averages than {last.path}; remove it")
    return [*run, last]
