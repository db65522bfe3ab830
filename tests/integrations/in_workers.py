"""Fits twice and tests in Lightning's worker processes, under the strategy that is given."""

import sys

import lightning
import torch
from support import assert_near, fill
from torch import nn
from torch.utils.data import DataLoader

from tadema.integrations.lightning import EMACallback
from tadema.schedules import Constant


class Module(lightning.LightningModule):
    """Each step adds 1 to the weight."""

    def __init__(self):
        super().__init__()
        self.layer = fill(nn.Linear(1, 1, bias=False), 0)

    def training_step(self, batch):
        return -self.layer.weight.sum()

    def test_step(self, batch):
        self.log("weight", self.layer.weight.sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


if __name__ == "__main__":
    module, callback, data = Module(), EMACallback(Constant(0.5)), DataLoader([0.0, 0.0])
    for expected in (0.5, 1.25):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=sys.argv[1],
            max_steps=1,
            callbacks=callback,
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(module, data)
        assert_near(callback.ema.shadows["layer.weight"], expected)
    assert trainer.test(module, data) == [{"weight": 1.25}]
    fill(module, 7)
    assert trainer.test(module, data) == [{"weight": 7}]
    print("all passed")
