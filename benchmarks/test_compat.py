"""Each drop-in beside its own original, at its fastest setting, and the callbacks' own cost."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

import peers
import pytest
import torch
from models import build, randomise
from race import race

import tadema


def averaged_model(compat, model):
    ema = compat.AveragedModel(model, multi_avg_fn=compat.get_ema_multi_avg_fn(peers.DECAY))
    return partial(ema.update_parameters, model), peers.averaged_model(model)


def timm(compat, model):
    return partial(compat.ModelEmaV3(model, peers.DECAY).update, model), peers.timm(model)


def diffusers(compat, model):
    parameters = list(model.parameters())
    ema = compat.EMAModel(parameters, peers.DECAY)
    return partial(ema.step, parameters), peers.diffusers(model)


def ema_pytorch(compat, model):
    ema = compat.EMA(model, beta=peers.DECAY, update_after_step=0, update_every=1)
    return ema.update, peers.ema_pytorch(model)


def torch_ema(compat, model):
    ema = compat.ExponentialMovingAverage(model.parameters(), peers.DECAY)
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


@pytest.mark.parametrize("drop_in", DROP_INS)
def test_drop_in(benchmark, record, device, model_name, drop_in):
    module, contenders = DROP_INS[drop_in]
    compat = pytest.importorskip(f"tadema.compat.{module}", exc_type=ImportError)
    model = build(model_name, device)
    update, originals = contenders(compat, model)
    originals = list(originals)
    randomise(model)
    ours, theirs = race(benchmark, device, update, {"original": originals})
    row = {
        "model": model_name,
        "drop-in": drop_in,
        "tadema µs": round(ours * 1e6),
        "original µs": round(theirs["original"] * 1e6),
        "lead": round(theirs["original"] / ours, 2),
    }
    record("Drop-ins, fp32", row)


def lightning_hooks(integration, model, optimizer, folder):
    callback = integration.EMACallback()
    trainer = SimpleNamespace(
        is_global_zero=True, ckpt_path=None, strategy=None, optimizers=[optimizer]
    )
    callback.setup(trainer, model, "fit")
    callback.on_train_start(trainer, model)
    return callback, partial(callback.on_train_batch_start, trainer), callback.on_train_batch_end


def transformers_hooks(integration, model, optimizer, folder):
    callback, library = integration.EMACallback(), import_module("transformers")
    on_cpu = next(model.parameters()).is_cpu
    arguments = library.TrainingArguments(str(folder), use_cpu=on_cpu, report_to=[])
    library.Trainer(model, arguments, callbacks=[callback], optimizers=(optimizer, None))
    hooks = (callback.on_step_begin, callback.on_optimizer_step)
    return callback, *(partial(hook, arguments, None, None) for hook in hooks)


CALLBACKS = {"lightning": lightning_hooks, "transformers": transformers_hooks}


@pytest.mark.parametrize("trainer", CALLBACKS)
def test_callback(benchmark, record, device, trainer, tmp_path):
    """The hooks of one training step, around an optimizer that has nothing to do."""
    integration = pytest.importorskip(f"tadema.integrations.{trainer}", exc_type=ImportError)
    model = build("MobileNetV3-Small", device)
    optimizer, bare = (torch.optim.SGD([next(model.parameters())]) for _ in range(2))
    callback, before, after = CALLBACKS[trainer](integration, model, optimizer, tmp_path)
    ema = tadema.EMA(model)
    randomise(model)
    rivals = {"direct": [lambda: (bare.step(), ema.update())]}
    ours, times = race(benchmark, device, lambda: (before(), optimizer.step(), after()), rivals)
    assert callback.ema.step > 0
    row = {
        "trainer": trainer,
        "callback µs": round(ours * 1e6),
        "EMA.update() µs": round(times["direct"] * 1e6),
    }
    record("Callbacks, MobileNetV3-Small", row)
