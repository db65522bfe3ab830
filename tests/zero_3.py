"""DeepSpeed ZeRO-3 on two ranks: `torchrun ... zero_3.py FOLDER [NAME...]`.

tests/optim/sharded_steps.py runs all of these scenarios in its own processes.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import deepspeed
import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.strategies import DeepSpeedStrategy
from safetensors.torch import load_file
from support import assert_near, assert_same, has_leftovers, oracle_update, to_numpy
from torch import nn

import tadema
from tadema import posthoc
from tadema._torch.ranks import collectives_so_far
from tadema.integrations import lightning as for_lightning
from tadema.integrations.transformers import EMACallback
from tadema.schedules import Constant, PowerFunction
from tadema_kernels import whole

X = torch.linspace(-1, 1, 96).view(32, 3).sin()
HALF = Constant(0.5)


class Net(nn.Module):
    """Every size is odd, and rank 1 has only padding of the scalar and of the last bias."""

    def __init__(self, seed=0, tie=True):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.first, self.frozen = nn.Linear(3, 5), nn.Linear(5, 5).requires_grad_(False)
        self.middle, self.tied, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1)
        if tie:
            self.tied.weight = self.middle.weight
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x):
        self.calls += self.training
        x = x.to(self.scale.dtype)
        for layer in self.first, self.frozen, self.middle, self.tied:
            x = layer(x).tanh()
        return {"loss": (self.scale * self.last(x) - 1).square().mean()}


def config(**zero):
    """Biases are persistent, and weights are not."""
    zero = {"stage": 3, "stage3_param_persistence_threshold": 5, "sub_group_size": 20, **zero}
    buckets = {"reduce_bucket_size": 100, "stage3_prefetch_bucket_size": 100}
    return {"zero_optimization": zero | buckets, "zero_allow_untested_optimizer": True}


def start(net, make=torch.optim.AdamW, bf16=False, **zero):
    batches = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    optimizer = make([p for p in net.parameters() if p.requires_grad], lr=0.05)
    settings = config(**zero) | batches | {"bf16": {"enabled": bf16}}
    return deepspeed.initialize(model=net, optimizer=optimizer, config=settings)[0]


def step(engine, t, factor=1):
    for micro in range(2):
        engine.backward(engine(X[4 * t + 2 * micro + dist.get_rank() :][:2])["loss"] * factor)
        engine.step()


def weights(net):
    """As DeepSpeed itself gathers them."""
    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        return {name: tensor.clone() for name, tensor in net.state_dict().items()}


def gathered(tensors):
    return {name: whole(tensor).clone() for name, tensor in tensors.items()}


class Oracle:
    def __init__(self, first):
        self.exact = {name: to_numpy(tensor) for name, tensor in first.items()}

    def step(self, net):
        for name, tensor in weights(net).items():
            self.exact[name] = oracle_update(self.exact[name], to_numpy(tensor), 0.5)

    def check(self, tensors, frozen=False, tolerance=1e-6):
        assert set(tensors) == {name for name in self.exact if frozen or "frozen" not in name}
        for name, tensor in gathered(tensors).items():
            assert tensor.shape == self.exact[name].shape
            assert_near(tensor, self.exact[name], tolerance)

    def distance(self, net):
        live = weights(net)
        names = [name for name, parameter in net.named_parameters() if parameter.requires_grad]
        gap = sum(np.square(to_numpy(live[name]) - self.exact[name]).sum() for name in names)
        return np.sqrt(gap / sum(np.square(to_numpy(live[name])).sum() for name in names))

    def loss(self):
        net = Net(tie=False).eval()
        net.load_state_dict({name: torch.tensor(value) for name, value in self.exact.items()})
        return net(X)["loss"].item()


def trained(steps=3):
    engine = start(Net())
    ema, oracle = tadema.EMA(engine.module, HALF), Oracle(weights(engine.module))
    ema.attach(engine)
    for t in range(steps):
        step(engine, t)
        oracle.step(engine.module)
    return engine, ema, oracle


def every_way_to_update(folder):
    for way in "before", "zero.Init", "fused", "by hand", "bfloat16", "offload", "background":
        with deepspeed.zero.Init(dtype=torch.float32, enabled=way == "zero.Init"):
            net = Net()
        early = way in ("before", "zero.Init", "fused")
        ema = tadema.EMA(net, HALF) if early else None
        make = partial(tadema.optim.AdamW, ema=ema) if way == "fused" else torch.optim.AdamW
        offload = {"offload_param": {"device": "cpu"}} if way == "offload" else {}
        engine = start(net, make, way == "bfloat16", **offload)
        ema = ema or tadema.EMA(net, HALF, background=way == "background")
        oracle = Oracle(weights(net))
        if way not in ("fused", "by hand"):
            ema.attach(engine.optimizer if early else engine)
        for t in range(3):
            step(engine, t)
            if way == "by hand":
                before = collectives_so_far()
                ema.update()
                assert collectives_so_far() == before > 0
                assert not has_leftovers(ema)
            oracle.step(net)
        if way == "before":
            step(engine, 3, torch.inf)  # DeepSpeed skips it
        assert ema.step == 3
        assert (net.first.bias.ds_persist, net.first.weight.ds_persist) == (True, False)
        assert ema._average.shadows["first.weight"].shape == (8,)
        oracle.check(ema.shadows)
        assert_near(ema.distance(), oracle.distance(net), 1e-5)
        exported = ema.averaged_state_dict(full=True)
        assert exported["scale"].dtype == net.scale.dtype
        oracle.check(exported, True, 2**-8 if way == "bfloat16" else 1e-6)


def evaluating_leaves_training_as_it_was(folder):
    engine, ema, oracle = trained()
    net, undisturbed = engine.module, trained(5)[0].module
    for t in 3, 4:
        engine.eval()
        live = engine(X)["loss"].item()  # leaves gathered copies behind
        with torch.no_grad(), ema.applied():
            assert_near(engine(X)["loss"], oracle.loss())
            oracle.check(ema.averaged_state_dict(), frozen=True)
            assert_near(engine(X)["loss"], oracle.loss())
        assert engine(X)["loss"].item() == live != pytest.approx(oracle.loss(), 1e-3)
        with pytest.raises(RuntimeError, match="shapes"), torch.no_grad(), ema.applied():
            engine(X[:, :2])
        engine.train()
        step(engine, t)
        oracle.step(net)
    assert_same(weights(net), weights(undisturbed))


def partitioning_inside_the_block(folder):
    net = Net()
    ema, live = tadema.EMA(net), Net(1).state_dict()
    net.load_state_dict(live)
    with ema.applied():
        start(net)
    assert_same(weights(net), dict(live))


def exporting(folder):
    engine, ema, oracle = trained()
    exported = ema.averaged_state_dict(full=True, device="cpu")
    assert exported["tied.weight"] is exported["middle.weight"]
    assert {type(tensor) for tensor in exported.values()} == {torch.Tensor}
    plain, other = Net(1), start(Net(2)).module
    ema.copy_to(plain)
    ema.copy_to(other)
    for state in exported, plain.state_dict(), weights(other):
        oracle.check(state, frozen=True)
    listed = tadema.EMA(engine.module.named_parameters()).averaged_state_dict(full=True)
    assert_same(listed["first.weight"], weights(engine.module)["first.weight"])
    ema.copy_to()
    oracle.check(weights(engine.module), frozen=True)
    master = deepspeed.utils.safe_get_full_fp32_param(engine.module.first.weight)
    assert_near(master, oracle.exact["first.weight"])


def resuming(folder):
    engine, ema, oracle = trained()
    engine.save_checkpoint(folder, "3", client_state={"ema": ema.state_dict()})
    dcp.save({"ema": ema}, checkpoint_id=folder / "dcp")
    torch.save(ema.state_dict(), folder / f"{dist.get_rank()}.pt")
    plain = tadema.EMA(Net())
    dcp.load({"ema": plain}, checkpoint_id=folder / "dcp")
    oracle.check(plain.shadows)

    again = start(Net(1))
    emas = [tadema.EMA(again.module, HALF) for _ in range(4)]
    emas[0].load_state_dict(again.load_checkpoint(folder, "3")[1]["ema"])
    dcp.load({"ema": emas[1]}, checkpoint_id=folder / "dcp")
    emas[2].load_state_dict(plain.state_dict())
    emas[3].load_average(ema.averaged_state_dict(full=True), step=3)
    with pytest.raises(ValueError, match="only the shards of the rank that saved it"):
        emas[0].load_state_dict(torch.load(folder / "0.pt"))
    wrong = copy.deepcopy(plain.state_dict())
    wrong["shadows"]["first.weight"] = torch.zeros(5 * 3)
    with pytest.raises(ValueError, match=r"first\.weight"):
        emas[0].load_state_dict(wrong)
    for t in 3, 4:
        step(engine, t)
        step(again, t)
        for resumed in emas:
            resumed.update()
    for resumed in emas:
        assert resumed.step == 5
        assert_same(gathered(resumed.shadows), gathered(ema.shadows))


def a_group_with_snapshots(folder):
    engine = start(Net())
    group = tadema.EMAGroup(engine.module, [PowerFunction(0.05), PowerFunction(0.1)])
    recorder = posthoc.Recorder(group, folder, 2)
    for t in range(2):
        step(engine, t)
        group.update()
        recorder.record()
    expected = group[1].averaged_state_dict(full=True)
    dist.barrier()
    for name, tensor in posthoc.synthesize(folder, width=0.1, progress=False).state_dict.items():
        assert_near(tensor, to_numpy(expected[name]), 1e-5)


def refusals(folder):
    engine, ema, _ = trained(1)
    net = engine.module
    for options in {"shard": True}, {"sync_every": 2}, {"target": Net()}:
        with pytest.raises(ValueError, match=f"{next(iter(options))}.* under DeepSpeed ZeRO-3"):
            tadema.EMA(net, HALF, **options)
    with pytest.raises(ValueError, match="sync_every"):
        ema.sync_every = 2
    with pytest.raises(ValueError, match=r"pickling.*state_dict"):
        copy.deepcopy(ema)
    # These features need compiled operators, so only DeepSpeed's marks of them are set.
    engine.optimizer.zenflow = True
    with pytest.raises(TypeError, match="ZenFlow"):
        tadema.EMA(net).attach(engine)
    net.frozen.weight.ds_tensor.ds_quant_scale = torch.ones(1)
    with pytest.raises(TypeError, match=r"'frozen\.weight' in the model is quantized"):
        ema.averaged_state_dict()
    net.last.weight.nvme_swapper = object()
    with pytest.raises(TypeError, match=r"'last\.weight' in the model is under ZeRO-3's NVMe"):
        tadema.EMA(net)


def the_transformers_callback(folder):
    def fit(resume=None):
        class Follow(transformers.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                oracle.step(net)

        net, callback = Net(tie=False), EMACallback(HALF, evaluate_live=True)
        oracle = Oracle(net.state_dict())
        batches = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=4,
            learning_rate=0.05,
            optim="adamw_torch",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=2,
            logging_steps=4,
            deepspeed=config() | batches,
            ddp_backend="gloo",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"x": x} for x in X]
        trainer = transformers.Trainer(
            net, arguments, train_dataset=data, eval_dataset=data, callbacks=[callback, Follow()]
        )
        trainer.can_return_loss = True
        trainer.train(resume)
        assert hasattr(net.first.weight, "ds_tensor")
        return trainer, callback, oracle

    trainer, callback, oracle = fit()
    oracle.check(callback.ema.shadows)
    (logs,) = [entry for entry in trainer.state.log_history if "loss" in entry]
    np.testing.assert_allclose(logs["ema_distance"], oracle.distance(trainer.model), 1e-4)
    np.testing.assert_allclose(trainer.evaluate()["eval_loss"], oracle.loss(), 1e-5)
    callback.save_averaged(folder / "average")
    dist.barrier()
    for name, tensor in load_file(folder / "average/model.safetensors").items():
        assert_near(tensor, oracle.exact[name])
    plain = tadema.EMA(Net(tie=False))
    plain.load_state_dict(torch.load(folder / "checkpoint-4/tadema.pt"))
    oracle.check(plain.shadows)
    resumed = fit(str(folder / "checkpoint-2"))[1].ema
    assert resumed.step == 4
    assert_same(gathered(resumed.shadows), gathered(callback.ema.shadows))


class StrategyOnTheCPU(DeepSpeedStrategy):
    """Lightning allows DeepSpeed only on GPUs. This leaves those checks out."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        self.set_world_ranks()


def the_lightning_callback(folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.oracle = Oracle(self.net.state_dict())

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.05)

        def training_step(self, batch, index):
            return self.net(batch)["loss"]

        def on_train_batch_end(self, *args):
            self.oracle.step(self.net)

        def validation_step(self, batch, index):
            self.log("loss", self.net(X)["loss"])

    def fit(epochs, resume=None):
        callback, module = for_lightning.EMACallback(HALF), Module()
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=StrategyOnTheCPU(config=config()),
            max_epochs=epochs,
            callbacks=[callback],
            enable_checkpointing=False,
            **quiet,
        )
        loader = torch.utils.data.DataLoader(X[:8], 2)
        trainer.fit(module, loader, loader, ckpt_path=resume)
        trainer.save_checkpoint(folder / str(epochs))
        shadows = {name.removeprefix("net."): s for name, s in callback.ema.shadows.items()}
        return gathered(shadows), module.oracle, trainer.callback_metrics["loss"]

    shadows, oracle, loss = fit(2)
    oracle.check(shadows)
    assert_near(loss, oracle.loss())
    fit(1)
    assert_same(fit(2, folder / "1")[0], shadows)


SCENARIOS = [
    every_way_to_update,
    evaluating_leaves_training_as_it_was,
    partitioning_inside_the_block,
    exporting,
    resuming,
    a_group_with_snapshots,
    refusals,
    the_transformers_callback,
    the_lightning_callback,
]


def run_all(folder, names=()):
    for scenario in [globals()[name] for name in names] or SCENARIOS:
        scenario(folder / scenario.__name__)


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling
    deepspeed.init_distributed("gloo")
    run_all(Path(sys.argv[1]), sys.argv[2:])
    dist.destroy_process_group()
