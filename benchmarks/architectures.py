"""Real architectures, and the two extremes, with a loss so that each can take a training step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

import tadema


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module], Tensor] | None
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


def _from_transformers(name: str) -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained(name)


def _from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=True)


def _pretrained(load: Callable[[str], nn.Module], name: str, package: str) -> Architecture:
    return Architecture(partial(load, name), None, package)


# Downloaded, and left as they load: in a map of their file, and with some of their weights frozen.
PRETRAINED = {
    "ResNet-18": _pretrained(_from_timm, "resnet18.a1_in1k", "timm"),
    "DINOv2-S": _pretrained(_from_transformers, "facebook/dinov2-small", "transformers"),
    "DETR": _pretrained(_from_transformers, "facebook/detr-resnet-50", "transformers"),
    "wav2vec 2.0": _pretrained(_from_transformers, "facebook/wav2vec2-base-960h", "transformers"),
}


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


class Subject:
    """One architecture, with its own initial weights."""

    def __init__(self, name: str, device: str) -> None:
        self.name, self.device = name, device
        self.architecture = (ARCHITECTURES | PRETRAINED)[name]
        pytest.importorskip(self.architecture.package)
        torch.manual_seed(0)
        with torch.device("cpu" if name in PRETRAINED else device):
            try:
                self.model = self.architecture.build().to(device)
            except OSError as error:
                pytest.skip(f"{name} cannot be downloaded: {error}")

    def ema(self) -> tadema.EMA:
        return tadema.EMA(self.model)

    def backpropagate(self) -> None:
        self.model.zero_grad()
        with torch.device(self.device):
            loss = self.architecture.loss(self.model)
        loss.backward()
