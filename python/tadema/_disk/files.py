"""Files and folders that appear whole or not at all."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

# The folder of a write in progress, or the file that release 0.1.0 used.
_PARTIAL = re.compile(r"(tadema-[0-9a-f]{16}|run-.+\.safetensors)\.partial")


def _flush(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises BlockingIOError if a live writer has it. Some file systems have no locks."""
    if sys.platform == "win32":  # where a file that is open cannot be deleted
        yield
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
    finally:
        os.close(descriptor)


def clear_killed_writes(folder: Path) -> None:
    for path in folder.iterdir():
        if _PARTIAL.fullmatch(path.name):
            with suppress(OSError), _locked(path):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _replace(path: Path, partial: Path) -> None:
    """No rename goes over a folder with files in it, so the old one steps aside first."""
    old = partial.with_name(f"{partial.name}.old")
    try:
        if partial.is_dir() and path.is_dir():
            path.rename(old)
        partial.replace(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)


@contextmanager
def atomically(path: Path, folder: bool = False) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` once its contents are on the disk.

    It lies in a folder of its own, since safetensors makes hidden files beside the one it writes.
    """
    scratch = path.with_name(f"tadema-{secrets.token_hex(8)}.partial")
    partial = scratch / path.name
    try:
        clear_killed_writes(path.parent)
        scratch.mkdir()
        with _locked(scratch):
            (partial.mkdir if folder else partial.touch)()
            permissions = partial.stat().st_mode
            yield partial
            partial.chmod(permissions)  # safetensors may make it private, whatever the umask
            for each in (*partial.rglob("*"), partial) if folder else (partial,):
                _flush(each)
            _replace(path, partial)
    except (OSError, RuntimeError) as error:
        # torch.save raises a RuntimeError of its own while it handles the system's error.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, OSError) and cause.errno:
            raise OSError(cause.errno, f"could not write {path}: {cause.strerror}") from error
        raise OSError(f"could not write {path}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _flush(path.parent)
