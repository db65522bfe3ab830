"""Runs the Trainer of transformers on a small GPT-2, which has tied weights."""

from contextlib import nullcontext

import pytest
import torch
from support import assert_near, assert_same, clones, oracle_update, to_numpy
from watching import count_calls, oracle_distance

import tadema
from tadema.schedules import Constant

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from tadema.integrations.transformers import STATE_FILE, EMACallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
TOKENS = torch.randint(16, (32, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
NAME = "transformer.wte.weight"


def gpt2(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def weight(model):
    return model.get_parameter(NAME).detach().clone()


class Witness(transformers.TrainerCallback):
    def __init__(self):
        self.stepped, self.evaluated = [], []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.stepped.append(weight(model))

    def on_prediction_step(self, args, state, control, model, **kwargs):
        self.evaluated.append(weight(model))


def make_trainer(folder, model, *callbacks, optimizer=None, **options):
    options = {"max_steps": 8, "eval_steps": 4, "save_steps": 4, **options}
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=3,
        learning_rate=0.01,
        eval_strategy="steps",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        callbacks=list(callbacks),
        optimizers=(optimizer, None),
    )


def average_of(start, weights):
    average = to_numpy(start)
    for stepped in weights:
        average = oracle_update(average, to_numpy(stepped), 0.9)
    return average


@pytest.mark.parametrize("how", ["given", "added", "attached"])
def test_one_update_a_step_and_evaluation_with_the_average(tmp_path, how):
    model, witness, optimizer = gpt2(), Witness(), None
    callback = EMACallback(tadema.EMA(model, Constant(0.9)) if how == "attached" else Constant(0.9))
    if how == "attached":
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        callback.ema.attach(optimizer)
    callbacks = [witness] if how == "added" else [witness, callback]
    trainer = make_trainer(tmp_path, model, *callbacks, optimizer=optimizer, eval_on_start=True)
    if how == "added":
        trainer.add_callback(callback)
    else:
        assert callback.ema.step == 0
    model.load_state_dict(gpt2(1).state_dict())  # after the EMA was built
    start = weight(model)
    trainer.evaluate()
    trainer.train()
    trainer.evaluate({"a": DATA[:4], "b": DATA[:4]})
    trainer.predict(DATA[:4])
    assert callback.ema.step == 8
    for seen, steps in zip(witness.evaluated, (0, 0, 4, 8, 8, 8, 8), strict=True):
        assert_near(seen, average_of(start, witness.stepped[:steps]))
    callback.save_averaged(tmp_path / "average")
    exported = type(model).from_pretrained(tmp_path / "average")
    assert_same(exported.state_dict(), callback.ema.averaged_state_dict())
    assert_same(weight(model), witness.stepped[-1])
    trainer.remove_callback(callback)
    trainer.evaluate()
    assert_same(witness.evaluated[-1], witness.stepped[-1])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_resuming_from_another_folder_is_exact(tmp_path, dtype):
    whole, resumed = EMACallback(0.9, dtype=dtype), EMACallback(0.9, dtype=dtype)
    models = gpt2(), gpt2(1)
    make_trainer(tmp_path / "a", models[0], whole).train()
    make_trainer(tmp_path / "b", models[1], resumed).train(str(tmp_path / "a/checkpoint-4"))
    assert resumed.ema.step == 8
    assert_same(dict(resumed.ema.shadows), dict(whole.ema.shadows))
    assert_same(models[1].state_dict(), models[0].state_dict())


def test_resuming_a_run_without_an_average_starts_from_its_weights(tmp_path):
    before, after, callback = Witness(), Witness(), EMACallback(Constant(0.9))
    make_trainer(tmp_path, gpt2(), before, max_steps=4).train()
    trainer = make_trainer(tmp_path, gpt2(1), after, callback)
    assert callback.ema.step == 0
    with pytest.warns(UserWarning, match=STATE_FILE):
        trainer.train(resume_from_checkpoint=True)
    assert_near(callback.ema.shadows[NAME], average_of(before.stepped[-1], after.stepped))


def test_the_best_checkpoint_brings_its_average(tmp_path):
    callback = EMACallback(0.9)
    options = {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
    trainer = make_trainer(tmp_path, gpt2(), callback, load_best_model_at_end=True, **options)
    trainer.train()
    assert callback.ema.step == trainer.state.best_global_step == 4
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_an_exception_in_evaluation_restores_the_live_weights(tmp_path):
    model = gpt2()
    trainer = make_trainer(tmp_path, model, EMACallback(0.9), max_steps=2)
    trainer.train()
    live = clones(model.state_dict())
    trainer.compute_metrics = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate()
    assert_same(clones(model.state_dict()), live)


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1,)])
def test_two_callbacks_each_resume_their_own_average(tmp_path, order):
    whole, resumed = ([EMACallback(Constant(decay)) for decay in (0.9, 0.5)] for _ in range(2))
    witness = Witness()
    make_trainer(tmp_path / "a", gpt2(), *whole, witness, max_steps=6, eval_steps=6).train()
    assert_same(witness.evaluated[-1], whole[0].ema.shadows[NAME])
    trainer = make_trainer(tmp_path / "b", gpt2(1), *[resumed[i] for i in order], max_steps=6)
    trainer.train(str(tmp_path / "a/checkpoint-4"))
    for i in order:
        assert_same(dict(resumed[i].ema.shadows), dict(whole[i].ema.shadows))


@pytest.mark.parametrize("package", ["pytorch_optimizer", "timm.optim"])
def test_lookahead(tmp_path, package):
    model, witness, callback = gpt2(), Witness(), EMACallback(Constant(0.9))
    inner, start = torch.optim.SGD(model.parameters(), lr=0.1), weight(model)
    optimizer = pytest.importorskip(package).Lookahead(inner, k=2)
    options = {"optimizer": optimizer, "max_steps": 4, "save_strategy": "no"}
    make_trainer(tmp_path, model, callback, witness, **options).train()
    assert callback.ema.step == 4
    assert_near(callback.ema.shadows[NAME], average_of(start, witness.stepped))


def test_a_schedule_free_optimizer_trains_as_without_the_callback(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")

    def train(*callbacks):
        model, options = gpt2(), {"max_steps": 4, "eval_steps": 2, "save_strategy": "no"}
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.02)
        make_trainer(tmp_path, model, *callbacks, optimizer=optimizer, **options).train()
        return model.state_dict()

    callback, witness = EMACallback(Constant(0.9)), Witness()
    assert_same(train(callback, witness), train())
    assert_same(witness.evaluated[-1], callback.ema.shadows[NAME])


@pytest.mark.parametrize("interrupted", [False, True])
def test_weights_loaded_after_training_are_evaluated(tmp_path, interrupted):
    model, witness = gpt2(), Witness()
    trainer = make_trainer(tmp_path, model, EMACallback(Constant(0.9)), witness, max_steps=2)
    witness.on_epoch_end = lambda *_, **__: 1 / (not interrupted) and None
    with pytest.raises(ZeroDivisionError) if interrupted else nullcontext():
        trainer.train()
    model.load_state_dict(gpt2(1).state_dict())
    trainer.evaluate()
    assert_same(witness.evaluated[-1], weight(gpt2(1)))


def test_the_decay_and_the_distance_are_logged_with_the_loss(tmp_path, monkeypatch):
    model, callback, heard = gpt2(), EMACallback(Constant(0.9)), []
    logger = transformers.TrainerCallback()
    logger.on_log = lambda *_, logs, **__: heard.append(dict(logs))
    others = EMACallback(Constant(0.5)), EMACallback(log_stats=False)
    options = {"max_steps": 4, "logging_steps": 2, "save_strategy": "no"}
    trainer = make_trainer(tmp_path, model, logger, callback, *others, **options)
    distances = count_calls(monkeypatch, tadema.EMA, "distance")
    trainer.train()
    steps = [logs for logs in heard if "ema_decay" in logs]
    assert len(steps) == 2 == len(distances) / 2
    assert {key: value for key, value in steps[-1].items() if key.endswith("_decay")} == {
        "ema_decay": pytest.approx(0.9),
        "ema2_decay": 0.5,
    }
    assert steps[-1]["ema_distance"] == pytest.approx(oracle_distance(callback.ema, model), 1e-4)
    assert trainer.state.log_history[0] == {**steps[0], "step": 2}


def test_live_metrics_come_beside_the_averages_and_change_no_training(tmp_path):
    options = {"max_steps": 4, "eval_steps": 2, "save_strategy": "no"}
    callbacks = [], [EMACallback(Constant(0.9))], [EMACallback(Constant(0.9), evaluate_live=True)]
    trainers = []
    for each in callbacks:
        trainers.append(make_trainer(tmp_path, gpt2(), *each, **options))  # this sets the seed
        trainers[-1].train()
    plain, averaged, both = (
        [entry for entry in trainer.state.log_history if "eval_loss" in entry]
        for trainer in trainers
    )
    assert [entry["eval_loss_live"] for entry in both] == [entry["eval_loss"] for entry in plain]
    assert [entry["eval_loss"] for entry in both] == [entry["eval_loss"] for entry in averaged]
    assert both[1]["eval_loss"] != both[1]["eval_loss_live"]
    assert "test_loss_live" not in trainers[2].predict(DATA[:4]).metrics


def test_automatic_passes_resume_exactly_and_are_waited_for(tmp_path):
    options = {"every": "auto", "exclude": "*.bias", "background": True}
    whole, resumed = (EMACallback(Constant(0.996), **options) for _ in range(2))  # 1 pass in 3
    witness, steps = Witness(), {"max_steps": 7, "eval_steps": 2}
    make_trainer(tmp_path / "a", gpt2(), whole, witness, **steps).train()
    assert_same(witness.evaluated[0], witness.stepped[1])
    assert not torch.equal(witness.evaluated[1], witness.stepped[3])
    make_trainer(tmp_path / "b", gpt2(1), resumed, **steps).train(str(tmp_path / "a/checkpoint-4"))
    assert_same(dict(resumed.ema.shadows), dict(whole.ema.shadows))
    assert NAME in whole.ema.shadows
    assert not any(name.endswith(".bias") for name in whole.ema.shadows)
