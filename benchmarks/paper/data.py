"""Images from torchvision, a folder or an .npz file, split three ways and held in memory."""

import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor
from torchvision import datasets
from torchvision.transforms import v2

DOWNLOADS = {"mnist": datasets.MNIST, "cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
NPZ_KEYS = ("train_images", "train_labels", "test_images", "test_labels", "classes")
AUGMENT = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.ColorJitter(0.2, 0.2)])


class StudyError(Exception):
    """Something that the user can put right."""


@dataclass(frozen=True)
class Split(torch.utils.data.Dataset):
    images: Tensor  # uint8, (count, 1 or 3, height, width)
    labels: Tensor
    augment: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        return AUGMENT(self.images[i]) if self.augment else self.images[i], self.labels[i]

    def take(self, which: Tensor | np.ndarray) -> "Split":
        return Split(self.images[which], self.labels[which])

    def hold_out(self, count: float) -> tuple["Split", "Split"]:
        """The rest, and that share or number of images, in the classes' proportions."""
        places = np.arange(len(self))
        rest, held = train_test_split(places, test_size=count, stratify=self.labels, random_state=0)
        return self.take(rest), self.take(held)


@dataclass(frozen=True)
class Data:
    train: Split
    validation: Split
    test: Split
    classes: list[str]


def as_input(images: Tensor, size: int, device: str) -> Tensor:
    """A batch as the models take it: three channels of `size` pixels a side, in [-1, 1]."""
    batch = v2.functional.resize(images.to(device) / 127.5 - 1, [size, size])
    return batch.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def _from_arrays(images: np.ndarray | Tensor, labels: np.ndarray | Tensor | list) -> Split:
    pixels, targets = torch.as_tensor(images), torch.as_tensor(labels).long().flatten()
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise ValueError(
            f"images must be uint8, (count, height, width[, 3]), not {images.dtype} {images.shape}"
        )
    if len(pixels) != len(targets):
        raise ValueError(f"there are {len(pixels)} images and {len(targets)} labels")
    return Split(pixels.permute(0, 3, 1, 2).contiguous(), targets)


def _from_npz(path: Path) -> tuple[Split, Split, list[str]]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a whole .npz file")
    with np.load(path, allow_pickle=False) as arrays:
        if missing := [key for key in NPZ_KEYS if key not in arrays]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        *parts, classes = (arrays[key] for key in NPZ_KEYS)
    return _from_arrays(*parts[:2]), _from_arrays(*parts[2:]), list(map(str, classes))


def _read_class_folders(folder: Path, size: int) -> tuple[Split, list[str]]:
    found = datasets.ImageFolder(folder, v2.Compose([v2.Resize((size, size)), v2.PILToTensor()]))
    images = torch.stack([image for image, _ in found])
    if (images == images[:, :1]).all():  # grey, so that a GAN does not invent colours
        images = images[:, :1].clone()
    return Split(images, torch.tensor(found.targets)), found.classes


def _from_folder(folder: Path, size: int) -> tuple[Split, Split, list[str]]:
    if not ((folder / "train").is_dir() and (folder / "test").is_dir()):
        everything, classes = _read_class_folders(folder, size)
        return *everything.hold_out(0.2), classes
    (train, classes), (test, tested) = (
        _read_class_folders(folder / part, size) for part in ("train", "test")
    )
    if classes != tested:
        raise ValueError(f"train has the classes {classes}, and test has {tested}")
    return train, test, classes


def _by_name(dataset: str, downloads: Path) -> tuple[Split, Split, list[str]]:
    if dataset == "digits":
        digits = load_digits()
        everything = _from_arrays((digits.images * 255 / 16).astype(np.uint8), digits.target)
        return *everything.hold_out(0.2), list(map(str, digits.target_names))
    if dataset not in DOWNLOADS:
        raise ValueError("torchvision cannot download it; give --data")
    parts = [DOWNLOADS[dataset](downloads, train, download=True) for train in (True, False)]
    return *(_from_arrays(part.data, part.targets) for part in parts), parts[0].classes


@lru_cache(maxsize=1)
def load(dataset: str, source: str | None, size: int, downloads: Path) -> Data:
    """The same splits for every seed and arm. Validation comes out of the training images."""
    try:
        if source is None:
            train, test, classes = _by_name(dataset, downloads)
        elif Path(source).is_dir():
            train, test, classes = _from_folder(Path(source), size)
        else:
            train, test, classes = _from_npz(Path(source))
        labels = torch.cat([train.labels, test.labels])
        if labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError(f"labels must be from 0 to {len(classes) - 1}, one for each class")
        # A tenth, or up to a fifth where that is too few to choose a decay by.
        held = max(len(train) // 10, min(len(train) // 5, 500), len(classes))
        return Data(*train.hold_out(held), test, classes)
    except (ValueError, OSError, RuntimeError) as error:
        raise StudyError(f"cannot use {source or dataset}: {error}") from error
