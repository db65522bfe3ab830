"""The five arms, the settings tried for each, and the training runs that serve them."""

from dataclasses import dataclass

import torch
from torch import nn

import tadema
from tadema.schedules import Adaptive, Constant, Schedule, Tanh

from .presets import EACH_EPOCH, EACH_STEP, EVALUATED, Experiment

SGD, EMA, ADEMA, TADEMA, ADAM = ARMS = ("SGD", "SGD + EMA", "SGD + ADEMA", "SGD + T-ADEMA", "Adam")
SCHEDULES = {EMA: Constant, ADEMA: Adaptive, TADEMA: Tanh}
PAPER_DECAY = 0.9
# Every arm tries the same decays. Written back at each step, 0.999 would all but stop training.
DECAYS = {
    EVALUATED: (0.9, 0.99, 0.999),
    EACH_EPOCH: (0.9, 0.99, 0.999),
    EACH_STEP: (0.5, 0.9, 0.99),
}
# Compared with the default, and never chosen for the T-ADEMA arm, which would then have more tries.
TANH_VARIANTS = (
    Tanh(tau=10),
    Tanh(tau=1000),
    Tanh(warmup=3),
    Tanh(warmup=30),
    Tanh(warmup=0),
    Tanh(tau=1000, warmup=0),
)
LIVE = "live"


def candidates(experiment: Experiment, reading: str, arm: str) -> list[Schedule]:
    decays = DECAYS[reading] if experiment.tuned else (PAPER_DECAY,)
    return [SCHEDULES[arm](decay) for decay in decays]


@dataclass(frozen=True)
class Run:
    """One training. Its averages are only evaluated, or its single one is written back."""

    seed: int
    adam: bool = False
    reading: str = EVALUATED
    schedules: tuple[Schedule, ...] = ()

    @property
    def name(self) -> str:
        if self.reading == EVALUATED:
            return f"{'adam' if self.adam else 'sgd'}-seed{self.seed}"
        (schedule,) = self.schedules
        return f"{self.reading}-{type(schedule).__name__}-{schedule.decay}-seed{self.seed}"

    def optimizer(self, model: nn.Module, experiment: Experiment) -> torch.optim.Optimizer:
        if self.adam:
            return torch.optim.Adam(model.parameters(), experiment.adam_lr, fused=True)
        return torch.optim.SGD(model.parameters(), experiment.lr, experiment.momentum, fused=True)

    def average(self, model: nn.Module, epoch_steps: int) -> tadema.EMA | tadema.EMAGroup | None:
        if self.reading == EACH_STEP:
            # Averaging BatchNorm's statistics at every step would only make them stale.
            return tadema.EMA(model, *self.schedules, sync_every=1, buffers="copy")
        if self.reading == EACH_EPOCH:
            return tadema.EMA(model, *self.schedules, sync_every=epoch_steps)
        return tadema.EMAGroup(model, self.schedules) if self.schedules else None


def shared_run(experiment: Experiment, seed: int) -> Run:
    """The SGD run whose group holds every average that is only evaluated."""
    tried = [one for arm in SCHEDULES for one in candidates(experiment, EVALUATED, arm)]
    return Run(seed, schedules=(*tried, *(TANH_VARIANTS if experiment.tuned else ())))


def locate(
    experiment: Experiment, reading: str, arm: str, schedule: Schedule | None, seed: int
) -> tuple[Run, str]:
    """The run that serves an arm, and the name of the arm's weights in that run's record."""
    if arm == ADAM:
        return Run(seed, adam=True), LIVE
    if arm == SGD or reading == EVALUATED:
        return shared_run(experiment, seed), LIVE if arm == SGD else repr(schedule)
    return Run(seed, reading=reading, schedules=(schedule,)), LIVE
