"""The back end for machines with no kernel, against the fastest library."""

import peers
import pytest
import torch
from models import MID_SIZED, MODELS, randomise
from race import Call, micros, quickest, race

import tadema
from tadema.schedules import Constant
from tadema_kernels import choice, link
from tadema_kernels.backends.foreach.average import PERIOD

# The least lead that each should have.
TARGETS = {
    "3 x Linear(256, 256)": None,
    "600 tensors of 3,072": 2,
    "MobileNetV3-Small": 1,
    "ShuffleNetV2": 1,
    "EfficientNet-B0": 1,
    "ResNet-18": 1,
    "ResNet-50": 0.95,
}


def period_of(model: torch.nn.Module) -> Call:
    """Updates differ in their work, so a sample has one of each."""
    ema = tadema.EMA(model, Constant(peers.DECAY), backend="foreach")
    return lambda: [ema.update() for _ in range(PERIOD)]


@pytest.mark.parametrize("name", TARGETS)
def test_foreach(benchmark, record, device, monkeypatch, name):
    with torch.device(device):
        model = randomise({**MODELS, **MID_SIZED}[name]())
    rivals = quickest(device, peers.all_updates(model), 3)
    present = period_of(model)
    monkeypatch.setattr(link, "native_module", lambda: None)
    monkeypatch.setattr(choice, "table_builder", lambda name: None)
    others = {"library": rivals, "present": [present]}
    absent, times = race(benchmark, device, period_of(model), others, turns=5)
    row = {"model": name, "fastest library µs": micros(times["library"])}
    for extension, seconds in (("no extension", absent), ("extension", times["present"])):
        row[f"{extension} µs"] = micros(seconds / PERIOD)
        row[f"lead, {extension}"] = round(times["library"] * PERIOD / seconds, 2)
    record('EMA(backend="foreach").update(), fp32', {**row, "target": TARGETS[name]})
