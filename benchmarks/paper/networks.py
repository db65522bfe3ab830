"""The classifiers, all from timm and untrained."""

import timm
from timm.models.byobnet import ByoBlockCfg, ByobNet, ByoModelCfg
from torch import nn


def _small_resnet(classes: int, size: int) -> nn.Module:
    stages = [ByoBlockCfg("basic", d=1, c=c, s=s) for c, s in ((16, 1), (32, 2), (64, 2))]
    layout = ByoModelCfg(tuple(stages), stem_chs=16, stem_type="3x3", stem_pool=None)
    return ByobNet(layout, num_classes=classes)


def _resnet50(classes: int, size: int) -> nn.Module:
    return timm.create_model("resnet50", num_classes=classes)


def _vit(classes: int, size: int) -> nn.Module:
    """ViT-S on the paper's 16 patches."""
    patches = {"img_size": size, "patch_size": size // 4}
    return timm.create_model("vit_small_patch16_224", num_classes=classes, **patches)


NETWORKS = {"small-resnet": _small_resnet, "resnet50": _resnet50, "vit": _vit}
