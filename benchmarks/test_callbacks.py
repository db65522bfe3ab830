"""What a callback adds to a training step, beside what a user of that trainer has today.

The trainers are real but do not run: their events are called directly, around an idle optimizer.
"""

import peers
import pytest
import torch
from race import micros, quickest, race
from torch.optim.swa_utils import get_ema_multi_avg_fn


def idle_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def compare(benchmark, subject, ours, theirs):
    seconds, best = race(benchmark, subject.device, ours, {"peer": theirs}, turns=5)
    return {
        "model": subject.name,
        "tadema µs": micros(seconds),
        "lead": round(best["peer"] / seconds, 2),
    }


def test_lightning(benchmark, record, subject):
    lightning = pytest.importorskip("lightning.pytorch")
    from tadema.integrations.lightning import EMACallback

    module = lightning.LightningModule()
    module.model = subject.model
    trainer = lightning.Trainer(accelerator=subject.device, devices=1, logger=False)
    trainer.optimizers = [idle_optimizer()]
    callback = EMACallback()
    callback.setup(trainer, module, "fit")
    callback.on_train_start(trainer, module)

    def ours():
        callback.on_train_batch_start(trainer, module, None, 0)
        trainer.optimizers[0].step()
        callback.on_train_batch_end(trainer, module, None, None, 0)

    def theirs(use_buffers):
        averaging = lightning.callbacks.WeightAveraging(
            subject.device, use_buffers, multi_avg_fn=get_ema_multi_avg_fn(peers.DECAY)
        )
        averaging.setup(trainer, module, "fit")
        optimizer = idle_optimizer()

        def step():
            optimizer.step()
            averaging._latest_update_step = -1  # the trainer's count stands still
            averaging.on_train_batch_end(trainer, module, None, None, 0)

        return step

    row = compare(benchmark, subject, ours, [theirs(False), theirs(True)])
    assert callback.ema.step > 0
    record("Lightning's callback, beside WeightAveraging", row)


def test_transformers(benchmark, record, subject, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tadema.integrations.transformers import EMACallback

    callback = EMACallback()
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=subject.device == "cpu")
    trainer = transformers.Trainer(subject.model, arguments, callbacks=[callback])
    trainer.optimizer, optimizer = idle_optimizer(), idle_optimizer()
    (update,) = quickest(subject.device, peers.all_updates(subject.model), 1)

    def ours():
        callback.on_step_begin(arguments, trainer.state, trainer.control)
        trainer.optimizer.step()
        callback.on_optimizer_step(arguments, trainer.state, trainer.control)

    row = compare(benchmark, subject, ours, [lambda: (optimizer.step(), update())])
    assert callback.ema.step > 0
    record("transformers' callback, beside the fastest library's update", row)
