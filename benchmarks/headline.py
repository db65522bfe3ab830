"""The jobs by which the GPU kernels are judged, for test_headline.py and scripts/gpu_sweep.py."""

import copy
from collections.abc import Callable, Iterator

import torch
from models import build, randomise
from race import SIMULATED, Call
from torch import nn

import tadema
import tadema_kernels as tk

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DECAY, LR = 0.999, 1e-6


def _model(name: str, dtype: torch.dtype) -> nn.Module:
    if not SIMULATED:
        return build(name, "cuda", dtype)
    stand_in = nn.Sequential(nn.Linear(64, 160), nn.LayerNorm(160))  # a few tiles, in four rows
    return randomise(stand_in.to("cuda", dtype))


def _floats(model: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class Update:
    """`EMA.update()`, where the model and the shadows have one dtype."""

    rival_name = "_foreach_lerp_"

    def __init__(self, name: str, dtype: str) -> None:
        self.dtype = DTYPES[dtype]
        self.model = _model(name, self.dtype)
        self.tensors = _floats(self.model)
        self.traffic = 3 * sum(tensor.nbytes for tensor in self.tensors)

    def call(self, backend: str) -> Call:
        ema = tadema.EMA(self.model, dtype=self.dtype, backend=backend)
        randomise(self.model)
        return ema.update

    def rival(self) -> Call:
        shadows = [torch.randn_like(tensor) for tensor in self.tensors]
        return lambda: torch._foreach_lerp_(shadows, self.tensors, 1 - DECAY)

    def agrees_with_reference(self, backend: str) -> bool:
        """Bit for bit, at the size that is timed."""
        ours = [torch.randn_like(tensor) for tensor in self.tensors]
        expected = [shadow.clone() for shadow in ours]
        tk.ema_update_(ours, self.tensors, 0.75, seed=1, backend=backend)
        tk.ema_update_(expected, self.tensors, 0.75, seed=1, backend="reference")
        return all(map(torch.equal, ours, expected))


class AdamW:
    """One fp32 step of `tadema.optim.AdamW`, with its average."""

    rival_name = "fused AdamW + _foreach_lerp_"

    def __init__(self, name: str) -> None:
        self.update = Update(name, "fp32")
        self.model = self.update.model
        for param in self.model.parameters():
            param.grad = torch.randn_like(param)
        # The parameter, its two states and its shadow are read and written; the gradient is read.
        self.traffic = 9 * sum(param.nbytes for param in self.model.parameters())

    def call(self, backend: str) -> Call:
        ema = tadema.EMA(self.model, backend=backend)
        return tadema.optim.AdamW(self.model.parameters(), LR, ema=ema, backend=backend).step

    def rival(self) -> Call:
        step = torch.optim.AdamW(self.model.parameters(), LR, fused=True).step
        lerp = self.update.rival()
        return lambda: (step(), lerp())

    def _two_steps(self, backend: str) -> Iterator[torch.Tensor]:
        model = copy.deepcopy(self.model)
        for param, original in zip(model.parameters(), self.model.parameters(), strict=True):
            param.grad = original.grad
        ema = tadema.EMA(model, tadema.schedules.Constant(0.75), backend=backend)
        optimizer = tadema.optim.AdamW(model.parameters(), 0.01, ema=ema, backend=backend)
        optimizer.step()
        optimizer.step()
        yield from _floats(model)
        yield from (shadow for shadow in ema.shadows.values() if shadow.is_floating_point())

    def agrees_with_reference(self, backend: str) -> bool:
        """To rounding, which is a thousandth of what a missed or repeated step would change."""
        pairs = zip(self._two_steps(backend), self._two_steps("reference"), strict=True)
        return all(torch.allclose(ours, expected, 1e-6, 1e-6) for ours, expected in pairs)


JOBS: dict[str, Callable[[], Update | AdamW]] = {
    "ResNet-50, fp32": lambda: Update("ResNet-50", "fp32"),
    "ViT-L/16, fp32": lambda: Update("ViT-L/16", "fp32"),
    "ViT-L/16, bf16": lambda: Update("ViT-L/16", "bf16"),
    "AdamW on ViT-L/16": lambda: AdamW("ViT-L/16"),
    "600 tensors, fp32": lambda: Update("600 tensors of 3,072", "fp32"),
    "600 tensors, bf16": lambda: Update("600 tensors of 3,072", "bf16"),
    "ResNet-50, bf16": lambda: Update("ResNet-50", "bf16"),
    "AdamW on ResNet-50": lambda: AdamW("ResNet-50"),
}
