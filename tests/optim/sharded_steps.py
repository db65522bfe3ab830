"""Runs on two ranks: DeepSpeed's ZeRO and torch's, whose inner optimizers step only a shard."""

import sys
from functools import partial
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import transformers
import zero_3
from support import assert_near, oracle_update, to_numpy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import tadema
from tadema.integrations.transformers import EMACallback
from tadema.schedules import Constant


class Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 2))

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def assert_averages(ema, history):
    expected = history[0]
    for weights in history[1:]:
        expected = oracle_update(expected, weights, 0.5)
    assert ema.step == len(history) - 1 == 5
    assert (history[-1] != history[-2]).all()
    assert_near(flat(ema.shadows.values()), expected)


def groups(model):
    return [{"params": list(layer.parameters())} for layer in model]


def config(stage):
    return {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}


def zero(stage, given_to):
    model = Model()
    ema, history = tadema.EMA(model, Constant(0.5)), [to_numpy(flat(model.parameters()))]
    make = partial(tadema.optim.AdamW, ema=ema) if given_to == "fused" else torch.optim.AdamW
    inner = make(groups(model), lr=0.1)
    if given_to == "inner":
        ema.attach(inner)
    batches = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2}
    engine, outer, *_ = deepspeed.initialize(
        model=model, optimizer=inner, config=config(stage) | batches
    )
    if given_to in ("engine", "outer"):
        ema.attach(engine if given_to == "engine" else outer)
    for batch in range(12):
        overflows = stage > 0 and batch == 4
        if stage == 0 and batch in (4, 5):
            continue
        engine.backward(engine(torch.randn(3, 4))["loss"] * (torch.inf if overflows else 1))
        engine.step()
        if batch % 2 and batch != 5:
            history.append(to_numpy(flat(model.parameters())))
    assert_averages(ema, history)


def writes_outlast_the_next_step(stage, bf16, sync_every):
    """The last step has no learning rate, so it only copies DeepSpeed's master weights back."""
    model = Model()
    inner = torch.optim.AdamW(groups(model), lr=0.1)
    settings = {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": bf16}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=inner, config=config(stage) | settings)
    ema = tadema.EMA(model, Constant(0.5), sync_every=sync_every)
    ema.attach(engine)

    def step():
        engine.backward(engine(torch.randn(3, 4, dtype=model[0].bias.dtype))["loss"])
        engine.step()

    step()
    step()
    if not sync_every:
        ema.copy_to()
    average = flat(ema.shadows.values()).to(model[0].bias.dtype)
    for group in inner.param_groups:
        group["lr"] = 0
    step()
    assert torch.equal(flat(model.parameters()), average), (stage, bf16, sync_every)


def zero_redundancy(fused):
    model = Model()
    ema, history = tadema.EMA(model, Constant(0.5)), [to_numpy(flat(model.parameters()))]
    make = partial(tadema.optim.AdamW, ema=ema) if fused else torch.optim.AdamW
    optimizer = ZeroRedundancyOptimizer(groups(model), make, lr=0.1)
    if not fused:
        ema.attach(optimizer)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(3, 4))["loss"].backward()
        optimizer.step()
        history.append(to_numpy(flat(model.parameters())))
    assert_averages(ema, history)


def transformers_trainer(folder):
    class Witness(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            history.append(to_numpy(flat(model.parameters())))

    model, callback = Model(), EMACallback(Constant(0.5))
    history = [to_numpy(flat(model.parameters()))]
    batches = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=5,
        learning_rate=0.1,
        optim="adamw_torch",
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        deepspeed=config(2) | batches,
        ddp_backend="gloo",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"x": x} for x in torch.randn(64, 4)]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=[callback, Witness()]
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    assert_averages(callback.ema, history)
    assert torch.load(f"{folder}/checkpoint-5/tadema.pt")["step"] == 5


if __name__ == "__main__":
    # Otherwise DeepSpeed spends a minute compiling collectives of its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    for stage in (0, 1, 2):
        for given_to in ("engine", "outer", "inner", "fused"):
            zero(stage, given_to)
        for sync_every in None, 2:
            writes_outlast_the_next_step(stage, stage != 1, sync_every)
    for fused in (False, True):
        zero_redundancy(fused)
    transformers_trainer(sys.argv[1])
    zero_3.run_all(Path(sys.argv[1], "zero-3"))  # here, as starting DeepSpeed takes seconds
    dist.destroy_process_group()
    print("all passed")
