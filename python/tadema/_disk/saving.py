"""Writes a state dict that is in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._extras import needs_extra
from .files import atomically


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def save_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    with needs_extra("posthoc"):
        from safetensors import SafetensorError
        from safetensors.torch import save_file

    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _untied(state: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors, seen = {}, set()
    for name, value in state.items():
        if not is_dense(value) or value.dtype in (torch.complex32, torch.complex128):
            raise ValueError(f"safetensors cannot hold {name!r}; save to a .pt file")
        tensors[name] = value.clone() if id(value) in seen else value
        seen.add(id(value))
    return tensors


def save_state_dict(state: Mapping[str, Any], path: Path) -> None:
    """As safetensors if the name ends so, or else with torch.save."""
    with atomically(path) as partial:
        if path.suffix == ".safetensors":
            save_safetensors(_untied(state), partial, {"format": "pt"})
        else:
            with partial.open("wb") as file:  # given a path, torch hides the system's error
                torch.save(state, file)
