"""The runs of `release_runs` for the callbacks, inside the real trainers.

Each function trains `model` until step `last`, and returns its weights after each step.
"""

from importlib import import_module
from pathlib import Path

import torch
from release_runs import wave
from support import clones
from torch import nn
from torch.utils.data import DataLoader


def callback_class(trainer):
    return import_module(f"tadema.integrations.{trainer}").EMACallback


def loss(model):
    return sum((param * wave(param, 1)).sin().sum() for param in model.parameters())


def watched_optimizer(model, history):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    optimizer.register_step_post_hook(lambda *_: history.append(clones(model.state_dict())))
    return optimizer


def lightning(model, callback, last, resume=None, save=None):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return loss(model)

        def configure_optimizers(self):
            return watched_optimizer(model, history)

    module, history = Module(), []
    for name, child in model.named_children():
        module.add_module(name, child)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=[callback], max_steps=last, enable_checkpointing=False, **quiet
    )
    trainer.fit(module, DataLoader([0.0]), ckpt_path=resume and Path(resume, "last.ckpt"))
    if save:
        trainer.save_checkpoint(Path(save, "last.ckpt"))
    return history


def transformers(model, callback, last, resume=None, save=None):
    from transformers import Trainer, TrainingArguments

    class Module(nn.Sequential):
        def forward(self, x):
            return {"loss": loss(model)}

    history = []
    arguments = TrainingArguments(
        "trainer",
        max_steps=last,
        save_strategy="steps" if save else "no",
        save_only_model=True,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        dataloader_pin_memory=False,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(
        Module(*model),
        arguments,
        train_dataset=[{"x": 0.0}],
        callbacks=[callback],
        optimizers=(watched_optimizer(model, history), None),
    ).train(resume and str(resume))
    if save:
        Path(f"trainer/checkpoint-{last}").rename(save)
        Path(save, "training_args.bin").unlink()  # not read again, and it describes this machine
    return history


TRAINERS = {"lightning": lightning, "transformers": transformers}
