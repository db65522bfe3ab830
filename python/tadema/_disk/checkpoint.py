"""Opens a checkpoint of any kind. It reads where the tensors are, and none of their values."""

import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

from . import distributed, folders, safetensors_file, torch_file
from .sections import MAIN, Section, split
from .stored import Leaves, Unreadable

_MALFORMED = (AttributeError, EOFError, LookupError, TypeError, OverflowError, RecursionError)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_MALFORMED, BadZipFile, pickle.UnpicklingError, struct.error) as error:
        raise ValueError(f"{path} is damaged or truncated: {error!r}; leave it out") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be averaged: {error}") from error


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def is_safetensors(path: Path) -> bool:
    return safetensors_file.recognises(_head(path))


def _leaves(path: Path) -> Leaves:
    """The contents decide the format, since people give these files any name."""
    with _naming(path), path.open("rb") as file:
        size = path.stat().st_size
        if path.name == distributed.METADATA:
            return distributed.read(path, file, size)
        for kind in (safetensors_file, torch_file):
            if kind.recognises(_head(path)):
                return kind.read(path, file, size)  # type: ignore[no-any-return]
        raise ValueError("it is neither a safetensors file nor one from torch.save")


def _joined(shards: list[Path]) -> Leaves:
    leaves: Leaves = {}
    for path in shards:
        own = _leaves(path)
        if twice := own.keys() & leaves.keys():
            raise ValueError(
                f"{path} and a file beside it both hold {'.'.join(min(twice))!r}; remove the "
                "stale one"
            )
        leaves |= own
    return leaves


def _may_be_other_data(name: str, paths: list[Path]) -> bool:
    """Any program may leave a .bin or .tar file in the folder."""
    is_foreign = paths[0].suffix in (".bin", ".tar") and not torch_file.recognises(_head(paths[0]))
    return is_foreign and "model" not in name


def _version(path: Path) -> tuple[int, int, int] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


class Checkpoint:
    """A file or folder. `files` are those that an output of its kind gets."""

    def __init__(self, path: Path, key: str | None) -> None:
        self.path = path
        self.files, groups = folders.contents(path) if path.is_dir() else ([path], {"": [path]})
        self._versions = list(map(_version, self.files))
        self.adapter_scales = {
            file.relative_to(path): folders.adapter_scale(file)
            for file in self.files
            if file.name == "adapter_config.json" and file != path
        }
        models = {}
        for name, paths in groups.items():
            if not (name and _may_be_other_data(name, paths)):
                leaves = _joined(paths)
                with _naming(paths[0]):
                    models[name] = split(leaves, key)
        ranked = sorted(models, key=lambda name: (name != "model", -models[name][MAIN].size))
        self.sections: dict[str, Section] = models[ranked[0]] if ranked else {MAIN: Section()}
        for name in ranked[1:]:
            for own, section in models[name].items():
                if section.size:
                    self.sections[f"{name}/{own}".rstrip("/")] = section
        self._check_readable()

    def _check_readable(self) -> None:
        for section in self.sections.values():
            for name, entry in section.entries.items():
                if isinstance(entry, Unreadable) and entry.is_weight:
                    raise ValueError(
                        f"{self.path} has {name!r} as a {entry.kind}, which cannot be averaged; "
                        "save whole, plain tensors, or use torch.distributed.checkpoint for shards"
                    )
        if not self.sections[MAIN].size:
            raise ValueError(f"{self.path} holds no floating-point weights; leave it out")

    def check_unchanged(self) -> None:
        """A run that is still going may replace or delete its checkpoints."""
        for path, version in zip(self.files, self._versions, strict=True):
            if _version(path) != version:
                raise ValueError(f"{path} changed while it was being read; average a copy of it")
