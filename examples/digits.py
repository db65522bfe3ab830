"""Trains a small CNN on scikit-learn's handwritten digits, and keeps an average of its weights."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import tadema

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_data() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=DEVICE).unsqueeze(1)
    labels = torch.tensor(digits.target, device=DEVICE)
    parts = train_test_split(range(len(labels)), stratify=digits.target, random_state=0)
    train, test = (TensorDataset(images[part], labels[part]) for part in parts)
    return train, test


def build_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*block(1, 16), *block(16, 32), nn.MaxPool2d(2), *block(32, 32)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 4 * 4, 10)).to(DEVICE)


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    images, labels = data.tensors
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


def microseconds(call: Callable[[], None]) -> float:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1e6 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15, choices=range(1, 1001), metavar="N")
    parser.add_argument("--backend", help="by default, the fastest that works")
    parser.add_argument("--save", metavar="FILE", help="where to write the averaged weights")
    options = parser.parse_args()

    torch.manual_seed(0)
    train, test = load_data()
    loader = DataLoader(train, batch_size=32, shuffle=True)
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    ema = tadema.EMA(model, backend=options.backend)

    # Only for the comparison. The two take turns to go first, when the caches are coldest.
    rival = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    updates = {"tadema": ema.update, "AveragedModel": lambda: rival.update_parameters(model)}
    times: dict[str, list[float]] = {name: [] for name in updates}

    with tqdm(total=options.epochs * len(loader), desc="training", unit="batch") as progress:
        for _ in range(options.epochs):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
                for name in sorted(updates, reverse=ema.step % 2 == 0):
                    times[name].append(microseconds(updates[name]))
                progress.update()

    print(f"device             {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}")
    print(f"back end           {ema.backend}")
    print(f"live accuracy      {accuracy(model, test):.1%} of {len(test)} test images")
    with ema.applied():
        print(f"averaged accuracy  {accuracy(model, test):.1%}")
    ours, theirs = map(statistics.median, times.values())
    print(f"update time        {ours:.0f} µs; AveragedModel {theirs:.0f} µs ({theirs / ours:.1f}x)")
    if options.save:
        torch.save(ema.averaged_state_dict(), options.save)


if __name__ == "__main__":
    main()
