"""What every="auto" costs in error and accuracy on a real training run, beside `update_every`.

    python -m benchmarks.fewer_passes --data cifar10.npz    # as for `benchmarks.paper`

The error is the distance from the exact average, kept in float64, as a share of that average's
distance from the live weights. ema-pytorch is the only peer with an `update_every`.
"""

import argparse
import copy
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import ema_pytorch
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import trange

import tadema
from tadema.schedules import Constant, Tanh

from .paper import data

SCHEDULES = (Constant(0.999), Constant(0.9999), Tanh(0.999))
SAMPLED = 7  # shares no factor with the passes' periods, so every phase between them is seen
Arm = tuple[Callable[[], object], Callable[[], Iterable[Tensor]]]  # its update, and its weights


def network(classes: int) -> nn.Module:
    convolutions = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.5), nn.Linear(512, classes))


def arms_for(model: nn.Module, schedule: Constant | Tanh) -> dict[str, Arm]:
    ema = tadema.EMA(model, schedule, every="auto")
    arms: dict[str, Arm] = {'every="auto"': (ema.update, lambda: ema.shadows.values())}
    if isinstance(schedule, Constant):
        k = math.ceil(math.log(0.99) / math.log(schedule.decay))  # as many passes as ours
        for name, beta in (("", schedule.decay), (f", decay ** {k}", schedule.decay**k)):
            options = {"min_value": beta, "update_after_step": 0, "update_every": k}
            peer = ema_pytorch.EMA(model, beta=beta, **options)
            peer.update()  # its first call only copies
            arms[f"update_every={k}{name}"] = peer.update, peer.ema_model.parameters
    return arms


@torch.no_grad()
def accuracy(model: nn.Module, weights: Tensor, test: data.Split) -> float:
    model = copy.deepcopy(model).eval()
    vector_to_parameters(weights.float(), model.parameters())
    guesses = model(data.as_input(test.images, 32, "cpu")).argmax(1)
    return 100 * (guesses == test.labels).float().mean().item()


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return parameters_to_vector(tensors).detach().double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="by default torchvision's CIFAR-10")
    parser.add_argument("--steps", type=int, default=30_000)
    arguments = parser.parse_args()
    images = data.load("cifar10", arguments.data, 32, Path("runs/downloads"))
    torch.manual_seed(0)
    model, inputs = network(len(images.classes)), data.as_input(images.train.images, 32, "cpu")
    optimizer = tadema.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    exact = {schedule: flat(model.parameters()) for schedule in SCHEDULES}
    arms = {(s, name): arm for s in SCHEDULES for name, arm in arms_for(model, s).items()}
    errors: dict[object, list[float]] = {key: [] for key in arms}
    for t in trange(1, arguments.steps + 1, disable=None):
        batch = torch.randint(len(inputs), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), images.train.labels[batch]).backward()
        optimizer.step()
        live = flat(model.parameters())
        for schedule, average in exact.items():
            average.lerp_(live, 1 - schedule(t))
        for key, (update, weights) in arms.items():
            update()
            if t % SAMPLED == 0:
                average = exact[key[0]]
                errors[key].append(100 * float(flat(weights()).dist(average) / live.dist(average)))
    rows = [
        (
            *key,
            median(errors[key]),
            max(errors[key][1000 // SAMPLED :]),
            max(errors[key]),
            *[accuracy(model, w, images.test) for w in (flat(weights()), exact[key[0]])],
        )
        for key, (_, weights) in arms.items()
    ]
    headers = "", "", "median error %", "worst from step 1,000", "worst", "accuracy %", "exact's"
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    print(f"The live weights' accuracy is {accuracy(model, live, images.test):.2f}%")


if __name__ == "__main__":
    main()
