"""A trainer with its callback, on each rank under torchrun: `trainers.py FOLDER NAME...`."""

import os
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.strategies import ModelParallelStrategy
from scenarios import gathered
from support import assert_near, assert_same, oracle_tanh, oracle_update, to_numpy
from torch import nn
from torch.distributed.fsdp import fully_shard

import tadema
from tadema import posthoc
from tadema.integrations import lightning as for_lightning
from tadema.integrations import transformers as for_transformers
from tadema.schedules import Tanh

SCHEDULE = Tanh(tau=2)
DATA = [{"x": row, "labels": row.sum(0, True)} for row in torch.linspace(-1, 1, 96).view(32, 3)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, x, labels):
        return {"loss": (self.layers(x) - labels).square().mean()}


class Oracle:
    """Follows the weights in float64, and notes the loss that its average should give."""

    def __init__(self):
        self.t, self.exact = 0, {k: to_numpy(v) for k, v in Net().state_dict().items()}

    def step(self, net):
        self.t += 1
        for name, tensor in gathered(dict(net.named_parameters())).items():
            decay = oracle_tanh(self.t, tau=2)
            self.exact[name] = oracle_update(self.exact[name], to_numpy(tensor), decay)

    def check(self, ema, loss, prefix=""):
        assert ema.step == self.t == 8
        for name, tensor in gathered(ema.shadows).items():
            assert_near(tensor, self.exact[name.removeprefix(prefix)])
        net = Net()
        net.load_state_dict({name: torch.tensor(value) for name, value in self.exact.items()})
        assert_near(net(**torch.utils.data.default_collate(DATA))["loss"], float(loss), 1e-5)


def run_lightning(folder, strategy, sharded, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.oracle = Net(), Oracle()

        def configure_model(self):
            if sharded:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
            optimizer.register_step_post_hook(lambda *_: self.oracle.step(self.net))
            return optimizer

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def validation_step(self, batch, index):
            self.log("loss", self.net(**batch)["loss"], sync_dist=True, batch_size=2)

    def fit(epochs, resume=None):
        callback, module = (
            for_lightning.EMACallback(SCHEDULE, evaluate_live=True, **options),
            Module(),
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy(),
            max_epochs=epochs,
            accumulate_grad_batches=2,
            callbacks=[callback],
            logger=False,
            log_every_n_steps=2,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = torch.utils.data.DataLoader(DATA, 2)
        trainer.fit(module, loader, loader, ckpt_path=resume)
        trainer.save_checkpoint(folder / f"{epochs}.ckpt")
        metrics = trainer.callback_metrics
        assert metrics["ema_distance"] == callback.ema.distance() > 0
        assert metrics["loss_live"] != metrics["loss"]
        return callback.ema, module.oracle, trainer.callback_metrics["loss"]

    ema, oracle, loss = fit(2)
    oracle.check(ema, loss, "net.")
    fit(1)
    assert_same(gathered(fit(2, folder / "1.ckpt")[0].shadows), gathered(ema.shadows))


def lightning_ddp(folder):
    run_lightning(folder / "plain", lambda: "ddp", False)
    run_lightning(folder / "shard", lambda: "ddp", False, shard=True)


def lightning_fsdp2(folder):
    run_lightning(folder, lambda: ModelParallelStrategy(2, 1), True)


def run_transformers(folder, sharded, **options):
    def fit(resume=None):
        net, oracle = Net(), Oracle()

        class Follow(transformers.TrainerCallback):
            def on_optimizer_step(self, *args, **kwargs):
                oracle.step(net)

        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=8,
            save_steps=4,
            logging_steps=4,
            learning_rate=0.05,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            label_names=["labels"],
            report_to="none",
            disable_tqdm=True,
            **(
                {
                    "fsdp": True,
                    "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
                }
                if sharded
                else {}
            ),
        )
        callback = for_transformers.EMACallback(SCHEDULE, evaluate_live=True, **options)
        trainer = transformers.Trainer(
            net, arguments, train_dataset=DATA, callbacks=[Follow(), callback]
        )
        trainer.train(resume)
        assert hasattr(callback.ema.shadows["layers.0.weight"], "placements") == sharded
        assert trainer.state.log_history[1]["ema_distance"] == callback.ema.distance().item() > 0
        metrics = trainer.evaluate(DATA)
        assert metrics["eval_loss_live"] != metrics["eval_loss"]
        return callback.ema, oracle, metrics["eval_loss"]

    ema, oracle, loss = fit()
    oracle.check(ema, loss)
    assert_same(gathered(fit(str(folder / "checkpoint-4"))[0].shadows), gathered(ema.shadows))


def transformers_ddp(folder):
    run_transformers(folder / "plain", False)
    run_transformers(folder / "shard", False, shard=True)


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators. Told that it is on, it runs on the CPU."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def transformers_fsdp2(folder):
    allow_fsdp_on_the_cpu()
    run_transformers(folder, True)


def accelerate_fsdp2(folder):
    """The recipe of docs/trainers.md, with an EMA and with a Recorder's group."""

    def fit(steps, resume):
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
        )
        accelerator, net = Accelerator(cpu=True, fsdp_plugin=plugin), Net()
        net, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), 0.05))
        ema, group = tadema.EMA(net, SCHEDULE), tadema.EMAGroup(net, [0.5, SCHEDULE])
        recorder = posthoc.Recorder(group, folder / f"snapshots-{resume}", 2)
        ema.attach(optimizer)
        accelerator.register_for_checkpointing(ema, recorder)
        if resume:
            accelerator.load_state(folder / "state")
        for t in steps:
            optimizer.zero_grad()
            accelerator.backward(net(**DATA[t])["loss"])
            optimizer.step()
            group.update()
            recorder.record()
            if t == 2:
                accelerator.save_state(folder / "state")
        assert hasattr(ema.shadows["layers.0.weight"], "placements")
        return [gathered(average.shadows) for average in (ema, *group)]

    allow_fsdp_on_the_cpu()
    straight = fit(range(6), False)
    assert_same(fit(range(3, 6), True), straight)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1], name))
        if os.environ["RANK"] == "0":
            print("passed", name, flush=True)
    dist.destroy_process_group()
