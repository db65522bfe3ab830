"""The simulator's Python side. It can be imported only under run.sh."""

import ctypes
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

BUILD = Path(os.environ["SIM_BUILD"])
CHECKOUT = Path(os.environ["SIM_CHECKOUT"]).resolve()


class RebuiltExtensions:
    """Imports a module of the checkout from BUILD/extensions, if it was built again there."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object) -> ModuleSpec | None:
        folders = [Path(folder).resolve() for folder in path or ()]
        rebuilt = [
            str(BUILD / "extensions" / folder.relative_to(CHECKOUT))
            for folder in folders
            if folder.is_relative_to(CHECKOUT)
        ]
        return PathFinder.find_spec(name, rebuilt)


def load() -> None:
    """torch calls this at the end of its import, through the `torch.backends` entry point."""
    import torch

    sys.meta_path.insert(0, RebuiltExtensions)
    torch.backends.cudnn.enabled = False
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)
    if os.environ.get("SIM_MODE") != "null":
        ctypes.CDLL(str(BUILD / "libsimops.so")).sim_install()


def counts() -> dict[str, int]:
    """The runtime calls, launches and copies since the last call."""
    function = ctypes.CDLL("libcuda.so.1").sim_counts
    function.restype = ctypes.c_char_p
    return json.loads(function())
