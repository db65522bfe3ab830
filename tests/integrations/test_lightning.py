"""Runs Lightning's trainer, under both of its names."""

import copy
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import (
    ROOT,
    assert_near,
    assert_same,
    clones,
    oracle_update,
    run_python,
    small_cnn,
    to_numpy,
)
from torch.utils.data import DataLoader
from watching import count_calls, oracle_distance

import tadema
from tadema.schedules import Constant

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = DataLoader(torch.randn(24, 3, 6, 6, generator=torch.Generator().manual_seed(0)), 4)


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lit(request, tmp_path):
    pl = pytest.importorskip(request.param)
    from tadema.integrations.lightning import EMACallback

    class Module(pl.LightningModule):
        """Notes its first weight after each step and in each evaluation."""

        def __init__(self):
            super().__init__()
            self.net, self.stepped, self.evaluated = small_cnn(), [], []

        @property
        def weight(self):
            return self.net[0].weight.detach().clone()

        def training_step(self, batch, index):
            return (self.net(batch) - 1).square().mean()

        def validation_step(self, batch, index):
            self.evaluated.append(self.weight)

        test_step = predict_step = validation_step

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)
            optimizer.register_step_post_hook(lambda *_: self.stepped.append(self.weight))
            return optimizer

    def trainer(*callbacks, max_epochs=2, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return pl.Trainer(
            accelerator="cpu",
            default_root_dir=tmp_path,
            callbacks=list(callbacks),
            max_epochs=max_epochs,
            **quiet,
            **options,
        )

    return SimpleNamespace(pl=pl, Module=Module, trainer=trainer, EMACallback=EMACallback)


def average_of(start, weights):
    average = to_numpy(start)
    for weight in weights:
        average = oracle_update(average, to_numpy(weight), 0.9)
    return average


@pytest.mark.parametrize("supplied", [None, "ready", "attached"])
def test_one_update_a_step_and_evaluation_with_the_average(lit, supplied):
    class Attaching(lit.Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            callback.ema.attach(optimizer)
            return optimizer

    module = Attaching() if supplied == "attached" else lit.Module()
    ready = tadema.EMA(module.net, Constant(0.9))
    callback = lit.EMACallback(ready if supplied == "ready" else Constant(0.9))
    module.load_state_dict(lit.Module().state_dict())  # after the ready-made one was built
    start, trainer = module.weight, lit.trainer(callback, accumulate_grad_batches=4)
    trainer.fit(module, DATA, DATA)
    assert callback.ema.step == trainer.global_step == len(module.stepped) == 4
    assert_same(module.evaluated[0], start)
    expected = average_of(start, module.stepped)
    assert_near(module.evaluated[-1], expected)
    for evaluate in (trainer.validate, trainer.test, trainer.predict):
        module.evaluated.clear()
        evaluate(module, DATA)
        assert_near(module.evaluated[-1], expected)
        assert_same(module.weight, module.stepped[-1])
    exported = lit.Module()
    (exported.net if supplied == "ready" else exported).load_state_dict(
        callback.ema.averaged_state_dict()
    )
    assert_near(exported.weight, expected)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_resuming_is_exact(lit, dtype):
    def fit(module, epochs, path=None):
        callback = lit.EMACallback(0.9, dtype=dtype)
        trainer = lit.trainer(callback, max_epochs=epochs, accumulate_grad_batches=2)
        trainer.fit(module, DATA, DATA, ckpt_path=path)
        return callback.ema, trainer.checkpoint_callback.best_model_path

    whole, resumed = lit.Module(), lit.Module()
    _, path = fit(copy.deepcopy(whole), 2)
    (expected, _), (actual, _) = fit(whole, 4), fit(resumed, 4, path)
    assert actual.step == expected.step == 12
    assert_same(dict(actual.shadows), dict(expected.shadows))
    assert_same(resumed.state_dict(), whole.state_dict())


def test_testing_a_checkpoint_uses_its_average(lit):
    trained, fresh, trainer = lit.Module(), lit.Module(), lit.trainer(lit.EMACallback(0.9))
    trainer.fit(trained, DATA, DATA)
    path = trainer.checkpoint_callback.best_model_path
    lit.trainer(lit.EMACallback(0.9)).test(fresh, DATA, ckpt_path=path)
    assert_same(fresh.evaluated[-1], trained.evaluated[-1])


@pytest.mark.parametrize("weights_only", [False, True])
def test_weights_without_an_average_are_never_replaced(lit, weights_only, tmp_path):
    trained, trainer, path = lit.Module(), lit.trainer(), tmp_path / "plain.ckpt"
    trainer.fit(trained, DATA)
    trainer.save_checkpoint(path, weights_only=weights_only)
    module, callback = lit.Module(), lit.EMACallback(Constant(0.9))
    trainer = lit.trainer(callback)
    trainer.fit(module, DATA)
    trainer.test(trained, DATA)  # another module
    assert_same(trained.evaluated[-1], trained.weight)
    trainer.test(module, DATA, ckpt_path=path)
    assert_same(module.evaluated[-1], trained.weight)
    if not weights_only:
        module.stepped.clear()
        lit.trainer(callback, max_epochs=3).fit(module, DATA, ckpt_path=path)
        assert_near(
            callback.ema.shadows["net.0.weight"], average_of(trained.weight, module.stepped)
        )


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_save_or_an_exception_in_validation_keeps_the_live_weights(lit, tmp_path, weights_only):
    class Failing(lit.Module):
        def on_validation_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / "inside.ckpt", weights_only=weights_only)
            assert callback.state_dict()["step"] == 6
            self.evaluated.append(self.weight)
            raise ZeroDivisionError

    module, callback = Failing(), lit.EMACallback(Constant(0.9))
    with pytest.raises(ZeroDivisionError):
        lit.trainer(callback, num_sanity_val_steps=0).fit(module, DATA, DATA)
    assert_same(module.weight, module.stepped[-1])
    assert_same(module.evaluated[-1], callback.ema.shadows["net.0.weight"])
    saved = torch.load(tmp_path / "inside.ckpt", weights_only=True)
    assert_same(saved["state_dict"], clones(module.state_dict()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_manual_steps_that_a_scaler_skips(lit, fused, optimizers):
    class Manual(lit.Module):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index) * (torch.inf if index == 2 else 1)
            self.zero_grad()
            scaler.scale(loss).backward()
            for optimizer in self.trainer.optimizers[: 1 + index % 2]:
                scaler.step(optimizer)
            scaler.update()
            if index != 2:
                self.stepped.append(self.weight)

        def configure_optimizers(self):
            parts = (self.net[0], self.net[4])[:optimizers]
            return [torch.optim.Adam(part.parameters(), fused=fused) for part in parts]

    module, callback, scaler = Manual(), lit.EMACallback(Constant(0.9)), torch.GradScaler("cpu")
    module.automatic_optimization, start = False, module.weight
    lit.trainer(callback, max_epochs=1).fit(module, DATA)
    assert callback.ema.step == 5
    assert_near(callback.ema.shadows["net.0.weight"], average_of(start, module.stepped))


def test_bad_arguments(lit):
    with pytest.raises(TypeError, match="bufers"):
        lit.EMACallback(bufers="copy")
    with pytest.raises(TypeError, match="ready-made"):
        lit.EMACallback(tadema.EMA(small_cnn()), every=2)
    with pytest.raises(RuntimeError, match="no EMA yet"):
        _ = lit.EMACallback().ema


@pytest.mark.parametrize("package", ["pytorch_optimizer", "timm.optim"])
def test_lookahead(lit, package):
    lookahead = pytest.importorskip(package).Lookahead

    class Wrapping(lit.Module):
        def configure_optimizers(self):
            return lookahead(torch.optim.SGD(self.parameters(), lr=0.02), k=2)

        def on_train_batch_end(self, *arguments):
            self.stepped.append(self.weight)

    module, callback = Wrapping(), lit.EMACallback(Constant(0.9))
    start = module.weight
    lit.trainer(callback, max_epochs=1).fit(module, DATA)
    assert callback.ema.step == 6
    assert_near(callback.ema.shadows["net.0.weight"], average_of(start, module.stepped))


@pytest.mark.parametrize(
    "hooks", [("start", "end"), ("epoch_start", "epoch_end"), ("start", "epoch_end")]
)
def test_a_schedule_free_optimizer_trains_as_without_the_callback(lit, hooks):
    schedulefree = pytest.importorskip("schedulefree")

    class Free(lit.Module):
        def configure_optimizers(self):
            optimizer = schedulefree.AdamWScheduleFree(self.parameters(), lr=0.02)
            optimizer.train()
            return optimizer

    setattr(Free, f"on_validation_{hooks[0]}", lambda self: self.optimizers().eval())
    setattr(Free, f"on_validation_{hooks[1]}", lambda self: self.trainer.optimizers[0].train())
    module, callback = Free(), lit.EMACallback(Constant(0.9))
    plain, trainer = copy.deepcopy(module), lit.trainer(callback)
    lit.trainer().fit(plain, DATA, DATA)
    trainer.fit(module, DATA, DATA)
    assert_same(module.state_dict(), plain.state_dict())
    assert_same(module.evaluated[-1], callback.ema.shadows["net.0.weight"])
    trainer.optimizers[0].eval()  # this is no load
    trainer.test(module, DATA)
    assert_same(module.evaluated[-1], callback.ema.shadows["net.0.weight"])


def test_a_module_undoes_its_own_change_for_validation(lit):
    class Doubling(lit.Module):
        def on_validation_start(self):
            self.net[0].weight.data *= 2

        def on_validation_end(self):
            self.net[0].weight.data /= 2

    module = Doubling()
    lit.trainer(lit.EMACallback(0.9), max_epochs=1).fit(module, DATA, DATA)
    assert_same(module.weight, module.stepped[-1])


def test_a_checkpoint_of_weights_only_has_the_average(lit):
    trained, fresh = lit.Module(), lit.Module()
    saver = lit.pl.callbacks.ModelCheckpoint(save_weights_only=True)
    lit.trainer(lit.EMACallback(Constant(0.9)), saver, max_epochs=1).fit(trained, DATA, DATA)
    lit.trainer(lit.EMACallback(Constant(0.9))).test(fresh, DATA, ckpt_path=saver.best_model_path)
    assert_same(fresh.evaluated[-1], trained.evaluated[-1])
    assert_same(fresh.weight, trained.weight)
    assert not torch.equal(fresh.weight, fresh.evaluated[-1])


def test_an_average_that_has_not_moved_is_not_evaluated(lit):
    module, callback = lit.Module(), lit.EMACallback(Constant(0.9), every=10)
    lit.trainer(callback, num_sanity_val_steps=0).fit(module, DATA, DATA)
    assert_same(module.evaluated[0], module.stepped[5])
    assert_same(module.evaluated[-1], callback.ema.shadows["net.0.weight"])


@pytest.mark.parametrize("how", ["load", "write", "cast", "with the average", "copy_to"])
def test_weights_changed_after_a_fit(lit, how):
    module, other, callback = lit.Module(), lit.Module(), lit.EMACallback(Constant(0.9))
    trainer = lit.trainer(callback, max_epochs=1, enable_checkpointing=False)
    trainer.fit(module, DATA)
    if how == "write":
        module.net[0].weight.data.copy_(other.weight)
    elif how == "cast":
        module.bfloat16().float()
    elif how == "copy_to":
        callback.ema.copy_to()
    else:
        module.load_state_dict(other.state_dict())
    if how == "with the average":
        callback.ema.load_state_dict(
            {**tadema.EMA(lit.Module(), Constant(0.9)).state_dict(), "step": 6}
        )
    kept = how not in ("load", "write")
    expected = callback.ema.shadows["net.0.weight"].clone() if kept else other.weight
    trainer.test(module, DATA)
    assert_same(module.evaluated[-1], expected)
    module.stepped.clear()
    lit.trainer(callback, max_epochs=1, enable_checkpointing=False).fit(module, DATA)
    assert callback.ema.step == 6 + 6 * kept
    assert_near(callback.ema.shadows["net.0.weight"], average_of(expected, module.stepped))


def test_fp16_clipping_with_a_capturable_optimizer(lit):
    def fit(make):
        torch.manual_seed(0)
        module = lit.Module()
        module.configure_optimizers = lambda: make(module.parameters())
        scaler = torch.GradScaler("cpu", init_scale=128)
        precision = lit.pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        lit.trainer(max_epochs=1, plugins=precision, gradient_clip_val=0.01).fit(module, DATA)
        return module.net[4].weight.detach()

    actual = fit(lambda params: tadema.optim.Adam(params, eps=0.01, capturable=True))
    torch.testing.assert_close(actual, fit(lambda params: torch.optim.Adam(params, eps=0.01)))


def test_the_average_comes_back_from_worker_processes(tmp_path):
    pytest.importorskip("lightning")
    script = Path(__file__).with_name("in_workers.py")
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])}
    env |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    assert "all passed" in run_python(script, "ddp_fork", env=env, cwd=tmp_path)


def test_other_assignments_are_refused(lit):
    callback = lit.EMACallback()
    for name in ("decai", "dtype", "step", "ema"):
        with pytest.raises(AttributeError, match=name):
            setattr(callback, name, 1)
    for name, value in (("decay", 2), ("every", 0)):
        with pytest.raises(ValueError, match=name):
            setattr(callback, name, value)
    assert (callback.decay, callback.every) == (0.999, 1)
    subclass = type("Subclass", (lit.EMACallback,), {})()
    subclass.own = 1
    assert subclass.own == 1


@pytest.mark.parametrize("when", ["before", "during"])
def test_assigned_settings_take_effect(lit, when):
    def assign():
        callback.decay, callback.every = 0.9, 1

    module, callback = lit.Module(), lit.EMACallback(Constant(0.5), every=4)
    start = module.weight
    if when == "before":
        assign()
    else:
        module.on_train_start = assign
    lit.trainer(callback, max_epochs=1).fit(module, DATA)
    assert_near(callback.ema.shadows["net.0.weight"], average_of(start, module.stepped))
    assert (callback.schedule, callback.every) == (Constant(0.9), 1)


def test_the_decay_and_the_distance_reach_the_logger(lit, monkeypatch):
    class Logger(lit.pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            heard[step] = metrics

    module, callback, heard = lit.Module(), lit.EMACallback(Constant(0.9)), {}
    trainer = lit.trainer(callback, accumulate_grad_batches=2, log_every_n_steps=3)
    trainer.logger, distances = Logger(), count_calls(monkeypatch, tadema.EMA, "distance")
    trainer.fit(module, DATA)
    assert (list(heard), len(distances)) == ([2, 5], 2)
    assert heard[5]["ema_decay"] == pytest.approx(0.9)
    assert heard[5]["ema_distance"] == pytest.approx(oracle_distance(callback.ema, module), 1e-4)


def test_live_metrics_come_beside_the_averages_and_change_no_training(lit):
    class Module(lit.Module):
        def validation_step(self, batch, index):
            self.log_dict({"loss": self.training_step(batch, index)})

        test_step = validation_step

    def fit(*callbacks):
        torch.manual_seed(0)
        seen, module, other = [], Module(), lit.pl.Callback()
        other.on_validation_end = lambda trainer, _: seen.append(dict(trainer.callback_metrics))
        trainer = lit.trainer(*callbacks, other, num_sanity_val_steps=0, enable_checkpointing=False)
        trainer.fit(module, DataLoader(DATA.dataset, 4, shuffle=True), DATA)
        return seen + trainer.test(module, DATA, verbose=False)

    plain, averaged = fit(), fit(lit.EMACallback(Constant(0.9)))
    both = fit(lit.EMACallback(Constant(0.9), evaluate_live=True))
    for live, average, metrics in zip(plain, averaged, both, strict=True):
        assert metrics == {"loss": average["loss"], "loss_live": live["loss"]}
        assert metrics["loss"] != metrics["loss_live"]


def test_automatic_passes_resume_exactly_and_are_waited_for(lit, tmp_path):
    def fit(epochs, resume=None):
        torch.manual_seed(0)
        options = {"every": "auto", "exclude": "*.bias", "background": True}
        module, callback = lit.Module(), lit.EMACallback(Constant(0.9985), **options)  # 1 pass in 7
        trainer = lit.trainer(callback, max_epochs=epochs, num_sanity_val_steps=0)
        trainer.fit(module, DATA, DATA, ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module, dict(callback.ema.shadows)

    module, shadows = fit(3)
    assert_same(module.evaluated[0], module.stepped[5])
    assert_same(module.evaluated[-1], shadows["net.0.weight"])
    assert "net.0.bias" not in shadows
    fit(1)
    assert_same(fit(3, tmp_path / "1.ckpt")[1], shadows)
