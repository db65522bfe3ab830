"""Real architectures, and the two extremes, with a loss so that each can take a training step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import tadema


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module], Tensor]
    package: str = "torch"


def _gpt2() -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config())


def _unet() -> nn.Module:
    """The size of DDPM's for CIFAR-10."""
    from diffusers import UNet2DModel

    return UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )


def _lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertModel

    return get_peft_model(BertModel(BertConfig()), LoraConfig(r=8, target_modules="all-linear"))


def _detector() -> nn.Module:
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model = ssdlite320_mobilenet_v3_large(weights_backbone=None)
    return model.to(memory_format=torch.channels_last)


def _detection_loss(model: nn.Module) -> Tensor:
    target = {"boxes": torch.tensor([[20.0, 30, 200, 180]]), "labels": torch.tensor([1])}
    return sum(model(list(torch.rand(2, 3, 320, 320)), [target] * 2).values())


def _policy() -> nn.Module:
    return nn.Sequential(
        nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6)
    )


def _tokens() -> Tensor:
    return torch.randint(30_000, (1, 32))


ARCHITECTURES = {
    "GPT-2": Architecture(_gpt2, lambda m: m(_tokens()).logits.square().mean(), "transformers"),
    "U-Net": Architecture(
        _unet, lambda m: m(torch.randn(1, 3, 32, 32), 1).sample.square().mean(), "diffusers"
    ),
    "LoRA on BERT": Architecture(_lora, lambda m: m(_tokens()).pooler_output.mean(), "peft"),
    "SSDlite": Architecture(_detector, _detection_loss, "torchvision"),
    "RL policy": Architecture(_policy, lambda m: m(torch.randn(256, 17)).square().mean()),
    "1 tensor": Architecture(
        lambda: nn.Linear(1024, 1024, bias=False), lambda m: m(torch.randn(32, 1024)).mean()
    ),
    "10,000 tensors": Architecture(
        lambda: nn.ModuleList(nn.Linear(16, 16) for _ in range(5000)),
        lambda m: torch.stack([layer(torch.ones(16)) for layer in m]).square().mean(),
    ),
}


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


class Subject:
    """One architecture, with its own random initial weights."""

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        with torch.device(device):
            self.model = ARCHITECTURES[name].build()

    def ema(self) -> tadema.EMA:
        return tadema.EMA(self.model)

    def backpropagate(self) -> None:
        self.model.zero_grad()
        with torch.device(self.device):
            loss = ARCHITECTURES[self.name].loss(self.model)
        loss.backward()
