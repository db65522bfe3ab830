"""What a CUDA graph can record."""

import torch
from torch import Tensor

from .dtensor import local


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_capturable(tensor: Tensor, name: str) -> None:
    """Call it during a capture. Work on any other device would run now, and never in a replay."""
    device = torch.device("cuda", torch.cuda.current_device())
    if tensor.numel() and local(tensor).device != device:
        where = "the CPU" if tensor.is_cpu else tensor.device
        raise RuntimeError(
            f"{name} is on {where}, and a CUDA graph on {device} cannot replay work there; "
            "move it, or make this call outside the graph"
        )
