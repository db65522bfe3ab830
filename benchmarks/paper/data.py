"""Images from torchvision, a folder or an .npz file, split three ways and held in memory."""

import hashlib
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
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

    def digest(self) -> str:
        digest = hashlib.sha256()
        for split in (self.train, self.validation, self.test):
            digest.update(split.images.contiguous().numpy())
            digest.update(split.labels.contiguous().numpy())
        return digest.hexdigest()[:16]


def as_input(images: Tensor, size: int, device: str) -> Tensor:
    """A batch as the models take it: three channels of `size` pixels a side, in [-1, 1]."""
    batch = v2.functional.resize(images.to(device) / 127.5 - 1, [size, size])
    return batch.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def _from_arrays(images: np.ndarray | Tensor, labels: np.ndarray | Tensor | list) -> Split:
    pixels, targets = np.asarray(images), np.asarray(labels)
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise ValueError(
            f"images must be uint8, (count, height, width[, 3]), not {images.dtype} {images.shape}"
        )
    if targets.dtype.kind not in "iuf" or not 0 < len(pixels) == targets.size:
        raise ValueError(
            f"a split needs images, each with the number of its class; there are {len(pixels)} "
            f"images, and labels of {targets.dtype} {targets.shape}"
        )
    return Split(
        torch.tensor(pixels).permute(0, 3, 1, 2).contiguous(),
        torch.tensor(targets.astype(np.int64)).flatten(),
    )


def _from_npz(path: Path) -> tuple[Split, Split, list[str]]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not a whole .npz file")
    with np.load(path, allow_pickle=False) as arrays:
        if missing := [key for key in NPZ_KEYS if key not in arrays]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        *parts, classes = (arrays[key] for key in NPZ_KEYS)
    return _from_arrays(*parts[:2]), _from_arrays(*parts[2:]), list(map(str, classes.flat))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")


def _is_image(path: str) -> bool:
    return Path(path).name[0] != "." and datasets.folder.is_image_file(path)


def _open(path: str) -> Image.Image:
    with Image.open(path) as image:
        if image.mode[0] not in "IF":
            return image.convert("RGB")
        deep = np.asarray(image, np.float64)  # as X-rays often are; `convert` would clip to white
    grey = (deep - deep.min()) * 255 / (np.ptp(deep) or 1)
    return Image.fromarray(grey.round().astype(np.uint8)).convert("RGB")


class _ClassFolders(datasets.ImageFolder):
    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        folders = _subfolders(Path(directory))
        if nested := next(filter(_subfolders, folders), None):
            raise ValueError(
                f"{nested} holds folders, so it is not a class; give a folder of class folders, "
                "or one with `train` and `test`"
            )
        names = [folder.name for folder in folders]
        return names, {name: i for i, name in enumerate(names)}


def _read_class_folders(folder: Path, size: int) -> tuple[Split, list[str]]:
    shrink = v2.Compose([v2.Resize((size, size)), v2.PILToTensor()])
    found = _ClassFolders(folder, shrink, loader=_open, is_valid_file=_is_image)
    images = torch.stack([image for image, _ in found])
    if (images == images[:, :1]).all():  # grey, so that a GAN does not invent colours
        images = images[:, :1].clone()
    return Split(images, torch.tensor(found.targets)), found.classes


def _check_classes(split: Split, classes: list[str], least: int) -> None:
    if len(classes) < 2:
        raise ValueError(f"there must be two classes or more, not {classes}")
    for name, count in zip(classes, split.labels.bincount(minlength=len(classes)), strict=True):
        if count < least:
            raise ValueError(
                f"the class {name!r} has {count} images, and needs {least} to be split"
            )


def _from_folder(folder: Path, size: int) -> tuple[Split, Split, list[str]]:
    if not ((folder / "train").is_dir() and (folder / "test").is_dir()):
        everything, classes = _read_class_folders(folder, size)
        _check_classes(everything, classes, 5)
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
        _check_classes(train, classes, 4)
        # A tenth, or up to a fifth where that is too few to choose a decay by.
        held = max(len(train) // 10, min(len(train) // 5, 500), len(classes))
        return Data(*train.hold_out(held), test, classes)
    except (ValueError, OSError, RuntimeError) as error:
        raise StudyError(f"cannot use {source or dataset}: {error}") from error
