"""The time that a batch takes in each arm, each with a model of its own."""

import random
import time
from typing import Any

import torch
from tqdm import trange

import tadema

from .arms import ADAM, ARMS, PAPER_DECAY, SCHEDULES, Run
from .data import as_input
from .store import Store
from .training import backpropagate, new_model

_WARM_UP_ROUNDS = 2


def time_arms(store: Store) -> dict[str, Any]:
    """Milliseconds for each batch, and for its update: the optimizer's step and the average.

    The arms take turns in random order, so that a change in the machine's speed falls on all.
    """
    experiment, device, train = store.experiment, store.device, store.data().train

    def now() -> float:
        if device != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() * 1e3

    runners = []
    for arm in ARMS:
        model = new_model(store, 0)
        updates = [Run(0, adam=arm == ADAM).optimizer(model, experiment).step]
        if arm in SCHEDULES:
            updates.append(tadema.EMA(model, SCHEDULES[arm](PAPER_DECAY)).update)
        runners.append((arm, model, updates))

    times = {arm: {"batch": [], "update": []} for arm in ARMS}
    order = random.Random(0)
    for i in trange(-_WARM_UP_ROUNDS, experiment.timed_rounds, desc="timing", leave=False):
        batch = train.take(torch.randint(len(train), (experiment.batch,)))
        inputs, labels = as_input(batch.images, experiment.size, device), batch.labels.to(device)
        for arm, model, updates in order.sample(runners, len(runners)):
            start = now()
            backpropagate(model, inputs, labels)
            middle = now()
            for update in updates:
                update()
            end = now()
            if i >= 0:
                times[arm]["batch"].append(end - start)
                times[arm]["update"].append(end - middle)
    return times
