"""The update beside the fastest peer with warm caches, and after they have been swept."""

from functools import partial

import peers
import pytest
import torch
from architectures import ARCHITECTURES
from models import MID_SIZED, MODELS, randomise
from race import quickest, race, race_in_loop

import tadema

SWEPT_BYTES = 96 << 20
BUILDERS = {
    "RL policy": ARCHITECTURES["RL policy"].build,
    **MODELS,
    "10,000 tensors": ARCHITECTURES["10,000 tensors"].build,
}


def row(name, ours, peer):
    times = {"tadema µs": round(ours * 1e6, 1), "peer µs": round(peer * 1e6, 1)}
    return {"model": name, **times, "lead": round(peer / ours, 2)}


def contenders(build, device):
    with torch.device(device):
        model = build()
    ema, updates = tadema.EMA(model), quickest(device, peers.all_updates(model), 3)
    randomise(model)
    return ema.update, updates


@pytest.mark.parametrize("name", BUILDERS)
def test_warm(benchmark, record, device, name):
    update, rivals = contenders(BUILDERS[name], device)
    ours, times = race(benchmark, device, update, {"peer": rivals})
    record("EMA.update(), warm", row(name, ours, times["peer"]))


@pytest.mark.parametrize("name", BUILDERS)
def test_cold(benchmark, record, device, name):
    sweep = partial(torch.zeros(SWEPT_BYTES // 4, device=device).add_, 1)
    times = race_in_loop(benchmark, device, sweep, *contenders(BUILDERS[name], device))
    record("EMA.update(), cold", row(name, *times))


@pytest.mark.parametrize("name", MID_SIZED)
def test_mid_sized(benchmark, record, device, name):
    update, rivals = contenders(MID_SIZED[name], device)
    ours, times = race(benchmark, device, update, {"peer": rivals})
    record("Architectures of middle size, warm", row(name, ours, times["peer"]))
