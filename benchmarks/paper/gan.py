"""The DCGAN (Radford et al., arXiv:1511.06434) that fills up each class of the training split."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchvision.transforms.v2.functional import resize
from tqdm import trange

import tadema

from .data import Split
from .presets import Gan
from .store import Store, whole

_NOISE, _BATCH = 100, 32
PLOTTED = 100  # images of a class in the t-SNE plot, so at least so many are generated


def _networks(settings: Gan, channels: int) -> tuple[nn.Module, nn.Module]:
    """Mirror images of each other, between the picture and a 4 x 4 map."""
    widths = [settings.width << min(i, 3) for i in range(settings.size.bit_length() - 3)]
    up = [nn.ConvTranspose2d(widths[0], channels, 4, 2, 1), nn.Tanh()]
    down = [nn.Conv2d(channels, widths[0], 4, 2, 1), nn.LeakyReLU(0.2)]
    for fine, coarse in pairwise(widths):
        up[:0] = nn.ConvTranspose2d(coarse, fine, 4, 2, 1), nn.BatchNorm2d(fine), nn.ReLU()
        down += nn.Conv2d(fine, coarse, 4, 2, 1), nn.BatchNorm2d(coarse), nn.LeakyReLU(0.2)
    up[:0] = nn.ConvTranspose2d(_NOISE, widths[-1], 4), nn.BatchNorm2d(widths[-1]), nn.ReLU()
    down.append(nn.Conv2d(widths[-1], 1, 4))
    for layer in up + down:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
    return nn.Sequential(*up), nn.Sequential(*down)


def _imitate(real: Tensor, settings: Gan, count: int, quiet: bool) -> Tensor:
    """Trains on `real`, in [-1, 1], and returns `count` new images."""
    generator, critic = networks = _networks(settings, real.shape[1])
    for network in networks:
        network.to(real.device, memory_format=torch.channels_last)
    forging, judging = (torch.optim.Adam(n.parameters(), 2e-4, (0.5, 0.999)) for n in networks)
    average = tadema.EMA(generator, 0.99)

    def noise(length: int) -> Tensor:
        return torch.randn(length, _NOISE, 1, 1, device=real.device)

    for _ in trange(settings.epochs, desc="DCGAN", leave=False, disable=quiet):
        # Batches of even size, as BatchNorm would tell a short one apart.
        for batch in real[torch.randperm(len(real))].tensor_split(-(-len(real) // _BATCH)):
            fake = generator(noise(len(batch)))
            judging.zero_grad()
            (softplus(-critic(batch)) + softplus(critic(fake.detach()))).mean().backward()
            judging.step()
            forging.zero_grad()
            softplus(-critic(fake)).mean().backward(inputs=list(generator.parameters()))
            forging.step()
            average.update()
    with torch.no_grad(), average.applied():
        return torch.cat([generator.eval()(part) for part in noise(count).split(_BATCH)])


def file_name(label: int) -> str:
    return f"generated-{label}.pt"


def generate(store: Store, label: int, quiet: bool = False) -> None:
    """Sees neither the validation images nor the test images."""
    torch.manual_seed(label)
    settings, train = store.experiment.gan, store.data().train
    own = train.images[train.labels == label]
    real = resize(own.to(store.device) / 127.5 - 1, [settings.size] * 2)
    made = _imitate(real, settings, max(settings.fill_to - len(own), PLOTTED), quiet)
    pixels = (resize(made, list(own.shape[2:])) + 1) * 127.5
    with whole(store.path(file_name(label))) as partial:
        torch.save(pixels.round().clamp(0, 255).byte().cpu().contiguous(), partial)


def generated(store: Store, label: int) -> Tensor:
    return torch.load(store.path(file_name(label)), weights_only=True)


def filled(store: Store) -> Split:
    train = store.data().train
    images, labels = [train.images], [train.labels]
    for label, count in enumerate(train.labels.bincount().tolist()):
        images.append(generated(store, label)[: max(store.experiment.gan.fill_to - count, 0)])
        labels.append(torch.full((len(images[-1]),), label))
    return Split(torch.cat(images), torch.cat(labels))
