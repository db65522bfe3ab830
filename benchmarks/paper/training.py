"""One training run, saved after every epoch."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from sklearn.metrics import accuracy_score, precision_recall_fscore_support
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from tqdm import tqdm

import tadema

from . import gan
from .arms import LIVE, Run
from .data import Split, as_input
from .networks import NETWORKS
from .store import Store, whole

METRICS = ("accuracy", "precision", "recall", "f1")
VALIDATED_STEPS = (100, 300, 1000)  # besides the last: schedules differ most while they warm up
_EVALUATION_BATCH = 128


def new_model(store: Store, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = NETWORKS[store.experiment.model](len(store.data().classes), store.experiment.size)
    return model.to(store.device, memory_format=torch.channels_last)


def backpropagate(model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
    model.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()


def classification_metrics(labels: Tensor, predicted: Tensor) -> dict[str, float]:
    macro = precision_recall_fscore_support(labels, predicted, average="macro", zero_division=0)
    figures = (accuracy_score(labels, predicted), *macro[:3])
    return {name: 100 * float(figure) for name, figure in zip(METRICS, figures, strict=True)}


class Training:
    def __init__(self, store: Store, run: Run) -> None:
        self.store, self.run = store, run
        self.experiment = experiment = store.experiment
        self.data = store.data()
        images = gan.filled(store) if experiment.gan else self.data.train
        self.images = replace(images, augment=experiment.augment)
        count = experiment.epoch_images or len(images)
        # BatchNorm cannot train on a last batch of one.
        self.epoch_images = count - (count % experiment.batch == 1)
        self.epoch_steps = math.ceil(self.epoch_images / experiment.batch)
        order = torch.randperm(len(self.data.train), generator=torch.Generator().manual_seed(0))
        self.probe = self.data.train.take(order[: experiment.probe_images])
        self.model = new_model(store, run.seed)
        self.optimizer = run.optimizer(self.model, experiment)
        self.average = run.average(self.model, self.epoch_steps)
        self.epoch = 0
        self.record: dict[str, Any] = {}

    def _each_set_of_weights(self) -> Iterator[dict[str, Any]]:
        """Puts each in the model in turn, and yields its part of the record."""
        self.model.eval()
        yield self.record.setdefault(LIVE, {})
        for ema in self.average if isinstance(self.average, tadema.EMAGroup) else ():
            with ema.applied():
                yield self.record.setdefault(repr(ema.schedule), {})
        self.model.train()

    @torch.no_grad()
    def _predict(self, split: Split) -> tuple[float, Tensor]:
        size, device = self.experiment.size, self.store.device
        batches = split.images.split(_EVALUATION_BATCH)
        logits = torch.cat([self.model(as_input(batch, size, device)) for batch in batches]).cpu()
        return nn.functional.cross_entropy(logits, split.labels).item(), logits.argmax(1)

    def _score(self, split: Split) -> dict[str, float]:
        loss, predicted = self._predict(split)
        return {"loss": loss, **classification_metrics(split.labels, predicted)}

    def _measure(self, step: int) -> None:
        last = step == self.experiment.epochs * self.epoch_steps
        validated = last or step in VALIDATED_STEPS
        if step % self.experiment.log_every and not validated:
            return
        for own in self._each_set_of_weights():
            own.setdefault("loss", {})[str(step)] = self._predict(self.probe)[0]
            if validated:
                scores = self._score(self.data.validation)
                own.setdefault("validation", {})["last" if last else str(step)] = scores
            if last:
                own["test"] = self._score(self.data.test)

    def train_epoch(self, bar: tqdm) -> None:
        # Every arm of a seed sees the same batches, whether or not it was resumed.
        torch.manual_seed((self.run.seed + 1) * 1_000_003 + self.epoch)
        sampler = RandomSampler(self.images, num_samples=self.epoch_images)
        device = self.store.device
        workers = 0 if device == "cpu" else 4
        loader = DataLoader(
            self.images, self.experiment.batch, sampler=sampler, num_workers=workers
        )
        for step, (images, labels) in enumerate(loader, self.epoch * self.epoch_steps + 1):
            inputs = as_input(images, self.experiment.size, device)
            backpropagate(self.model, inputs, labels.to(device))
            self.optimizer.step()
            if self.average is not None:
                self.average.update()
            self._measure(step)
            bar.update()
        self.epoch += 1

    def finish(self, quiet: bool = False) -> None:
        """Trains on from the last saved epoch, and writes the run's record."""
        path = self.store.path(f"{self.run.name}.pt")
        parts = {"model": self.model, "optimizer": self.optimizer, "average": self.average}
        parts = {name: part for name, part in parts.items() if part is not None}
        if path.exists():
            saved = torch.load(path, map_location="cpu", weights_only=True)
            self.epoch, self.record = saved["epoch"], saved["record"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        done, total = self.epoch * self.epoch_steps, self.experiment.epochs * self.epoch_steps
        with tqdm(None, self.run.name, total, leave=False, initial=done, disable=quiet) as bar:
            while self.epoch < self.experiment.epochs:
                self.train_epoch(bar)
                state = {name: part.state_dict() for name, part in parts.items()}
                with whole(path) as partial:
                    torch.save({**state, "epoch": self.epoch, "record": self.record}, partial)
        self.store.write(self.run.name, self.record)
        path.unlink()


def train(store: Store, run: Run, quiet: bool = False) -> None:
    Training(store, run).finish(quiet)
