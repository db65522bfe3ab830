"""The models that the benchmarks average."""

import torch
from torch import nn


def _torchvision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


MODELS = {
    "3 x Linear(256, 256)": lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))),
    "600 tensors of 3,072": lambda: nn.ModuleList(
        nn.Linear(768, 4, bias=False) for _ in range(600)
    ),
    "MobileNetV3-Small": lambda: _torchvision("mobilenet_v3_small"),
    "ResNet-50": lambda: _torchvision("resnet50"),
    "ViT-B/16": lambda: _torchvision("vit_b_16"),
}
GPU_MODELS = {**MODELS, "ViT-L/16": lambda: _torchvision("vit_l_16")}
# From 1 to 12 million parameters. Nothing was tuned on them.
MID_SIZED = {
    "ResNet-18": lambda: _torchvision("resnet18"),
    "EfficientNet-B0": lambda: _torchvision("efficientnet_b0"),
    "DenseNet-121": lambda: _torchvision("densenet121"),
    "ShuffleNetV2": lambda: _torchvision("shufflenet_v2_x1_0"),
    "RegNetY-400MF": lambda: _torchvision("regnet_y_400mf"),
    "Encoder, 6 x 256": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 6
    ),
    "Transformer, 4 + 4 x 128": lambda: nn.Transformer(128, 4, 4, 4, 512, batch_first=True),
    "LSTM, 3 x 256, both ways": lambda: nn.LSTM(128, 256, 3, bidirectional=True),
    "GRU, 2 x 512": lambda: nn.GRU(256, 512, 2),
}


@torch.no_grad()
def randomise(model: nn.Module) -> nn.Module:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.normal_()
    return model


def build(name: str, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    with torch.device(device):
        return randomise(GPU_MODELS[name]().to(dtype))


def layers(count: int, inputs: int, outputs: int, device: str) -> nn.Module:
    made = (nn.Linear(inputs, outputs, bias=False, device=device) for _ in range(count))
    return nn.Sequential(*made)
