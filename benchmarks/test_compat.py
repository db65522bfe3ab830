"""Each drop-in beside its own original, at the original's fastest setting."""

from functools import partial
from importlib import import_module

import peers
import pytest
from architectures import trainable
from models import build, randomise
from race import micros, quickest, race


def averaged_model(compat, model):
    ema = compat.AveragedModel(model, multi_avg_fn=compat.get_ema_multi_avg_fn(peers.DECAY))
    return partial(ema.update_parameters, model), peers.averaged_model(model)


def timm(compat, model):
    return partial(compat.ModelEmaV3(model, peers.DECAY).update, model), peers.timm(model)


def diffusers(compat, model):
    parameters = trainable(model)
    ema = compat.EMAModel(parameters, peers.DECAY)
    return partial(ema.step, parameters), peers.diffusers(model)


def ema_pytorch(compat, model):
    ema = compat.EMA(model, beta=peers.DECAY, update_after_step=0, update_every=1)
    return ema.update, peers.ema_pytorch(model)


def torch_ema(compat, model):
    ema = compat.ExponentialMovingAverage(trainable(model), peers.DECAY)
    return ema.update, peers.torch_ema(model)


def walking(step, model):
    return lambda: step(model.parameters())


def diffusers_walking(compat, model):
    original = import_module("diffusers.training_utils").EMAModel
    emas = [original(model.parameters(), peers.DECAY, foreach=f) for f in (False, True)]
    ours = compat.EMAModel(model.parameters(), peers.DECAY)
    return walking(ours.step, model), [walking(ema.step, model) for ema in emas]


def torch_ema_walking(compat, model):
    ours, theirs = (
        library.ExponentialMovingAverage(model.parameters(), peers.DECAY)
        for library in (compat, import_module("torch_ema"))
    )
    return walking(ours.update, model), [walking(theirs.update, model)]


DROP_INS = {
    "AveragedModel": ("swa_utils", averaged_model),
    "timm": ("timm", timm),
    "diffusers": ("diffusers", diffusers),
    "diffusers, fresh parameters()": ("diffusers", diffusers_walking),
    "ema-pytorch": ("ema_pytorch", ema_pytorch),
    "torch-ema": ("torch_ema", torch_ema),
    "torch-ema, fresh parameters()": ("torch_ema", torch_ema_walking),
}


def contenders(drop_in, model):
    module, make = DROP_INS[drop_in]
    compat = pytest.importorskip(f"tadema.compat.{module}", exc_type=ImportError)
    update, originals = make(compat, model)
    return update, {"original": quickest(next(model.parameters()).device.type, originals, 2)}


def row(model_name, drop_in, ours, theirs):
    times = {"tadema µs": micros(ours), "original µs": micros(theirs["original"])}
    lead = round(theirs["original"] / ours, 2)
    return {"model": model_name, "drop-in": drop_in, **times, "lead": lead}


@pytest.mark.parametrize("drop_in", DROP_INS)
def test_drop_in(benchmark, record, device, model_name, drop_in):
    model = build(model_name, device)
    runners = contenders(drop_in, model)
    randomise(model)
    record("Drop-ins, fp32", row(model_name, drop_in, *race(benchmark, device, *runners, turns=5)))


@pytest.mark.parametrize("drop_in", [name for name in DROP_INS if "fresh" not in name])
def test_drop_in_on_an_architecture(benchmark, record, subject, drop_in):
    times = race(benchmark, subject.device, *contenders(drop_in, subject.model), turns=5)
    record("Drop-ins on the architectures", row(subject.name, drop_in, *times))
