"""What an experiment is, and the ready-made studies."""

from dataclasses import dataclass, replace

EVALUATED, EACH_STEP, EACH_EPOCH = READINGS = ("evaluated", "each-step", "each-epoch")
DATASETS = ("mnist", "cifar10", "cifar100", "covid_xray", "digits")


@dataclass(frozen=True)
class Gan:
    """One DCGAN for each class, which fills that class up to `fill_to` training images."""

    fill_to: int
    epochs: int
    size: int  # a power of two, from 8
    width: int


@dataclass(frozen=True)
class Experiment:
    dataset: str
    model: str
    size: int  # of the model's square input
    epochs: int
    batch: int = 32
    lr: float = 0.001
    momentum: float = 0.0
    adam_lr: float = 0.001
    augment: bool = False
    gan: Gan | None = None
    # Set with a GAN, so that the runs with and without it take the same number of steps.
    epoch_images: int | None = None
    log_every: int = 50
    probe_images: int = 256  # the training images on which the loss curves are measured
    tuned: bool = True  # otherwise every average has the paper's decay of 0.9
    timed_rounds: int = 200
    seeds: int = 5
    readings: tuple[str, ...] = READINGS
    source: str | None = None

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.model}{'-gan' if self.gan else ''}"


def _with_and_without(gan: Gan, xrays: Experiment) -> list[Experiment]:
    xrays = replace(xrays, epoch_images=3 * gan.fill_to)
    return [replace(xrays, gan=gan), replace(xrays, readings=(EVALUATED,))]


# At the paper's rate, plain SGD would hardly begin to learn in a few thousand steps.
_SMALL = {"lr": 0.01, "momentum": 0.9, "seeds": 3}
_ONCE = {"momentum": 0.9, "seeds": 1, "tuned": False, "readings": (EVALUATED,), "timed_rounds": 12}
_CIFAR = {"augment": True, "log_every": 1000, "probe_images": 1024}

PRESETS = {
    "paper": [
        Experiment("mnist", "resnet50", 224, epochs=5, batch=30),
        Experiment("cifar10", "resnet50", 224, epochs=100, **_CIFAR),
        Experiment("cifar100", "resnet50", 224, epochs=100, **_CIFAR),
        *_with_and_without(Gan(1200, 200, 128, 64), Experiment("covid_xray", "vit", 224, 100)),
    ],
    "small": [
        Experiment("mnist", "small-resnet", 28, epochs=3, batch=30, **_SMALL),
        Experiment("cifar10", "small-resnet", 32, epochs=15, augment=True, **_SMALL),
        Experiment("cifar100", "small-resnet", 32, epochs=20, augment=True, **_SMALL),
        *_with_and_without(
            Gan(200, 500, 64, 16),
            Experiment(
                "covid_xray", "small-resnet", 64, 20, log_every=20, probe_images=96, **_SMALL
            ),
        ),
    ],
    "short": [
        Experiment("cifar10", "resnet50", 32, epochs=2, augment=True, **_ONCE),
        Experiment("covid_xray", "vit", 64, 12, log_every=12, probe_images=64, **_ONCE),
    ],
    "smoke": [
        Experiment(
            "digits",
            "small-resnet",
            16,
            2,
            batch=16,
            lr=0.1,
            momentum=0.9,
            adam_lr=0.01,
            epoch_images=400,
            log_every=10,
            probe_images=64,
            tuned=False,
            timed_rounds=6,
            seeds=1,
        ),
    ],
}
