"""The drop-ins, callbacks and post-hoc averages, with the model on a card.

TADEMA_TEST_DEVICE=cpu rehearses these tests without one.
"""

import copy
import os
from importlib import import_module

import pytest
import torch
from support import (
    assert_near,
    assert_same,
    no_sync,
    oracle_update,
    perturb,
    small_cnn,
    to_numpy,
)
from torch import nn

import tadema
from tadema.schedules import Constant, PowerFunction

DEVICE = os.environ.get("TADEMA_TEST_DEVICE", "cuda")
pytestmark = [pytest.mark.filterwarnings("ignore"), *[pytest.mark.gpu] * (DEVICE == "cuda")]


def averaged_model(library, model):
    ema = library.AveragedModel(model, DEVICE, multi_avg_fn=library.get_ema_multi_avg_fn(0.9))
    return lambda: ema.update_parameters(model), ema.module.parameters


def timm(library, model):
    ema = library.ModelEmaV3(model, 0.9)
    return lambda: ema.update(model), ema.module.parameters


def diffusers(library, model):
    ema = library.EMAModel(model.parameters(), 0.9)
    return lambda: ema.step(model.parameters()), lambda: ema.shadow_params


def ema_pytorch(library, model):
    ema = library.EMA(model, beta=0.9, update_after_step=0, update_every=1).to(DEVICE)
    return ema.update, ema.ema_model.parameters


def torch_ema(library, model):
    ema = library.ExponentialMovingAverage(model.parameters(), 0.9)
    return ema.update, lambda: ema.shadow_params


DROP_INS = {
    "swa_utils": ("torch.optim.swa_utils", averaged_model),
    "timm": ("timm.utils", timm),
    "diffusers": ("diffusers.training_utils", diffusers),
    "ema_pytorch": ("ema_pytorch", ema_pytorch),
    "torch_ema": ("torch_ema", torch_ema),
}


@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_follows_its_original_and_never_waits(name):
    original, build = DROP_INS[name]
    model = small_cnn().to(DEVICE)
    their_update, theirs = build(pytest.importorskip(original), model)
    update, ours = build(import_module(f"tadema.compat.{name}"), model)
    for t in range(12):
        perturb(model, t)
        their_update()
        if t < 2:  # counts that are kept on the card are read once
            update()
        else:
            with no_sync():
                update()
    torch.testing.assert_close(list(ours()), list(theirs()))


def test_a_drop_in_function_reads_the_count_of_torchs_class_on_the_device():
    from tadema.compat.swa_utils import get_swa_multi_avg_fn

    model = small_cnn().to(DEVICE)
    ours = torch.optim.swa_utils.AveragedModel(model, DEVICE, multi_avg_fn=get_swa_multi_avg_fn())
    theirs = torch.optim.swa_utils.AveragedModel(model, DEVICE)
    for t in range(5):
        perturb(model, t)
        for average in (ours, theirs):
            average.update_parameters(model)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_posthoc_snapshots_resume_and_give_back_the_average(tmp_path):
    posthoc = pytest.importorskip("tadema.posthoc", exc_type=ImportError)
    model, widths = small_cnn().to(DEVICE), [PowerFunction(0.05), PowerFunction(0.1)]
    state = None
    for seeds in (range(4), range(4, 8)):
        group = tadema.EMAGroup(model, widths)
        recorder = posthoc.Recorder(group, tmp_path, 4)
        if state is not None:
            recorder.load_state_dict(state)
        for seed in seeds:
            perturb(model, seed)
            group.update()
            recorder.record()
        state = copy.deepcopy(recorder.state_dict())
    result = posthoc.synthesize(tmp_path, width=0.1, progress=False)
    expected = group[1].averaged_state_dict(device="cpu")
    torch.testing.assert_close(dict(result.state_dict), dict(expected))


class Regression(nn.Module):
    """Its third training batch overflows where there is a scaler."""

    def __init__(self):
        super().__init__()
        self.layer, self.batches, self.evaluated = nn.Linear(4, 1), 0, None

    def forward(self, x, labels=None):
        self.batches += self.training
        if not self.training:
            self.evaluated = to_numpy(self.layer.weight)
        factor = 1e30 if self.training and self.batches == 3 and DEVICE == "cuda" else 1e-3
        return {"loss": self.layer(x).float().square().mean() * factor}


class Witness:
    """Averages the weight in float64, after each step that moved it."""

    def __init__(self, model):
        self.model, self.steps = model, 0
        self.last = self.average = to_numpy(model.layer.weight)

    def __call__(self, *hook_arguments):
        now = to_numpy(self.model.layer.weight)
        if (now != self.last).any():
            self.average, self.last = oracle_update(self.average, now, 0.9), now
            self.steps += 1

    def check(self, ema):
        assert ema.step == self.steps == (5 if DEVICE == "cuda" else 6)
        assert_near(torch.from_numpy(self.model.evaluated), self.average)
        assert_same(to_numpy(self.model.layer.weight), self.last)


@pytest.mark.parametrize("fused", [False, True])
def test_the_lightning_callback_under_a_scaler(fused, tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from tadema.integrations.lightning import EMACallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regression()

        def training_step(self, batch):
            return self.net(batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=fused)
            optimizer.register_step_post_hook(witness)
            return optimizer

    module, callback = Module(), EMACallback(Constant(0.9))
    witness, loader = Witness(module.net), torch.utils.data.DataLoader(torch.randn(6, 4))
    lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        precision="16-mixed" if DEVICE == "cuda" else "32-true",
        plugins=LightningEnvironment(),  # looking for a cluster would start MPI, if installed
        max_epochs=1,
        callbacks=callback,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    ).fit(module, loader, loader)
    witness.check(callback.ema)


@pytest.mark.parametrize("optimizer", ["adamw_torch", "adamw_torch_fused"])
def test_the_transformers_callback_under_a_scaler(optimizer, tmp_path):
    state = pytest.importorskip("accelerate.state").AcceleratorState
    transformers = pytest.importorskip("transformers")
    from tadema.integrations.transformers import EMACallback

    if DEVICE == "cuda" and torch.cuda.device_count() > 1:
        pytest.skip("the Trainer would copy the model to every card")
    model, callback = Regression(), EMACallback(Constant(0.9))
    witness = Witness(model)

    class Watching(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            witness()

    data = [{"x": x, "labels": 0} for x in torch.randn(6, 4)]
    try:
        arguments = transformers.TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=1,
            num_train_epochs=1,
            learning_rate=0.01,
            lr_scheduler_type="constant",
            optim=optimizer,
            fp16=DEVICE == "cuda",
            use_cpu=DEVICE == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        callbacks = [Watching(), callback]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train()
        trainer.evaluate(data)
    finally:
        state._reset_state(reset_partial_state=True)  # it is global, and now says fp16 on a card
    witness.check(callback.ema)
