"""Checkpoints that the real libraries write, averaged and then loaded by them."""

import argparse
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from saved import assert_mean, average, copy_of, saved, states, trained
from support import assert_same, small_cnn
from torch import nn
from torch.distributed.checkpoint import metadata, planner

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def gpt2():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def test_save_pretrained_sharded_in_different_ways(tmp_path, gpt2):
    inputs = []
    for i, size in enumerate([1000, "1GB", 3000]):
        inputs.append(states(1, gpt2)[0])
        gpt2.save_pretrained(tmp_path / f"checkpoint-{500 * (i + 1)}", max_shard_size=size)
    last = tmp_path / "checkpoint-1500"
    names = {path.name for path in last.iterdir()}
    torch.save(gpt2.state_dict(), last / "pytorch_model.bin")  # it would be stale in the output
    output = average(tmp_path, tmp_path / "mean")
    assert {path.name for path in output.iterdir()} == names > {"model.safetensors.index.json"}
    loaded = type(gpt2).from_pretrained(output)
    assert_mean(loaded.state_dict(), inputs)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight

    next(last.glob("model-00002-*")).unlink()
    with pytest.raises(ValueError, match=r"lists model-00002.*missing"):
        average(tmp_path)


def test_every_kind_in_one_average(tmp_path, gpt2):
    savers = [
        gpt2.save_pretrained,
        lambda path: torch.save(nn.DataParallel(gpt2).state_dict(), path),
        lambda path: dcp.save({"model": gpt2.state_dict()}, checkpoint_id=path),
        lambda path: torch.save({"state_dict": gpt2.state_dict(prefix="net.")}, path),
    ]
    inputs, paths = [], [tmp_path / name for name in "abcd"]
    for save, path, _ in zip(savers, paths, trained(gpt2, 4), strict=True):
        save(path)
        inputs.append(copy_of(gpt2))
    output = average(paths[::-1], tmp_path / "mean")
    assert_mean(type(gpt2).from_pretrained(output).state_dict(), inputs)
    assert_mean(average([*paths[:2], paths[3], paths[2]]), inputs)


def test_the_folders_of_a_trainer(tmp_path, gpt2):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=12, save_steps=4, learning_rate=0.01, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    transformers.Trainer(gpt2, arguments, train_dataset=data).train()
    load = type(gpt2).from_pretrained
    output = average(sorted(tmp_path.glob("checkpoint-*")), tmp_path / "mean", last=2)
    inputs = [load(tmp_path / f"checkpoint-{step}").state_dict() for step in (8, 12)]
    assert_mean(load(output).state_dict(), inputs)
    kept = {"config.json", "generation_config.json", "model.safetensors", "training_args.bin"}
    assert {path.name for path in output.iterdir()} == kept


@pytest.mark.parametrize("last_is_safetensors", [False, True])
def test_peft_adapters(tmp_path, gpt2, last_is_safetensors):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model, inputs = peft.get_peft_model(gpt2, config), []
    for i, _ in enumerate(trained(model)):
        model.save_pretrained(
            tmp_path / f"step{i}", safe_serialization=i % 2 != last_is_safetensors
        )
        inputs.append({n: t.clone() for n, t in peft.get_peft_model_state_dict(model).items()})
    loaded = peft.PeftModel.from_pretrained(model.unload(), average(tmp_path, tmp_path / "mean"))
    assert_mean(peft.get_peft_model_state_dict(loaded), inputs)


def test_adapters_that_are_scaled_differently_are_refused(tmp_path, gpt2):
    peft = pytest.importorskip("peft")
    for alpha in (8, 16):
        model = peft.get_peft_model(gpt2, peft.LoraConfig(lora_alpha=alpha, fan_in_fan_out=True))
        model.save_pretrained(tmp_path / f"run{alpha}")
        gpt2 = model.unload()
        vars(gpt2).pop("peft_config", None)
    with pytest.raises(ValueError, match=r"run8.* has lora_alpha=8, but .*run16.* has 16"):
        average(tmp_path)


def test_a_folder_with_a_model_in_each_subfolder(tmp_path, gpt2):
    inputs = {"encoder": [], "decoder": []}
    for i in range(2):
        for part, own in inputs.items():
            own.append(states(1, gpt2)[0])
            gpt2.save_pretrained(tmp_path / f"step{i}" / part)
    output = average(tmp_path, tmp_path / "mean")
    for part, own in inputs.items():
        assert_mean(type(gpt2).from_pretrained(output / part).state_dict(), own)


def test_the_folders_of_accelerate(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    models, inputs = nn.ModuleList([nn.Linear(2, 2), nn.Linear(3, 9)]), []
    accelerator.prepare(*models, torch.optim.Adam(models.parameters()))
    for i, _ in enumerate(trained(models)):
        accelerator.save_state(tmp_path / f"checkpoint_{i}")
        inputs.append(copy_of(models))
    accelerator.load_state(average(tmp_path, tmp_path / "mean"))
    assert_mean(models.state_dict(), inputs)


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Task(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = small_cnn()

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.settings.lr)

    def fit(epochs, **options):
        saver = lightning.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=saver, **quiet)
        trainer.fit(
            Task(argparse.Namespace(lr=0.01)),
            torch.utils.data.DataLoader(torch.randn(8, 3, 6, 6), 2),
            **options,
        )
        return trainer

    fit(3)
    paths = [tmp_path / f"epoch={i}-step={4 * i + 4}.ckpt" for i in range(3)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the callback's scores are not taken for weights
        output = average(tmp_path, tmp_path / "mean.ckpt")
    inputs = [torch.load(path, weights_only=False) for path in paths]
    loaded = Task.load_from_checkpoint(output, weights_only=False)
    assert_mean(loaded.state_dict(), [each["state_dict"] for each in inputs])
    optimizers = [torch.load(output, weights_only=False), inputs[-1]]
    assert_same(*(each["optimizer_states"][0]["state"] for each in optimizers))
    assert fit(4, ckpt_path=output, weights_only=False).global_step == 16


def test_timm(tmp_path):
    utils, models = pytest.importorskip("timm.utils"), pytest.importorskip("timm.models")
    model, live, averaged = small_cnn(), [], []
    ema, optimizer = utils.ModelEmaV3(model, 0.5), torch.optim.SGD(model.parameters())
    arguments = argparse.Namespace(model="cnn")
    saver = utils.CheckpointSaver(model, optimizer, arguments, ema, checkpoint_dir=str(tmp_path))
    for epoch, _ in enumerate(trained(model)):
        ema.update(model)
        saver.save_checkpoint(epoch, float(epoch))
        live.append(copy_of(model))
        averaged.append(copy_of(ema.module))
    output = str(average(tmp_path, tmp_path / "mean.pth.tar"))
    assert_mean(models.load_state_dict(output, use_ema=False), live)
    assert_mean(models.load_state_dict(output, use_ema=True), averaged)


class InPieces(dcp.DefaultSavePlanner):
    """Has torch's writer cut each matrix as it would for several ranks, without starting them."""

    def __init__(self, dim, count):
        super().__init__()
        self.dim, self.count, self.pieces = dim, count, {}

    def create_local_plan(self):
        items = []
        for item in super().create_local_plan().items:
            whole, name, done = self.state_dict[item.index.fqn], item.index.fqn, 0
            if not isinstance(whole, torch.Tensor) or whole.dim() < 2:
                items.append(item)
                continue
            for piece in whole.chunk(self.count, self.dim):
                corner = torch.Size(done * (d == self.dim) for d in range(whole.dim()))
                chunk = metadata.ChunkStorageMetadata(corner, piece.shape)
                data = planner.TensorWriteData(chunk, item.tensor_data.properties, whole.shape)
                index = metadata.MetadataIndex(name, corner)
                items.append(
                    planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
                )
                self.pieces[index], done = piece, done + piece.shape[self.dim]
        return planner.SavePlan(items, planner_data=self.mappings)

    def lookup_object(self, index):
        return self.pieces[index] if index in self.pieces else super().lookup_object(index)


def test_distributed_checkpoints_sharded_in_different_ways(tmp_path):
    model, cuts = small_cnn(), iter([InPieces(0, 2), InPieces(0, 1), InPieces(1, 3)])
    optimizer, inputs = torch.optim.Adam(model.parameters()), states()

    def nested(state, step):
        return {"app": {"model": state, "optim": optimizer.state_dict()}, "step": step}

    def save(state, path):
        model(torch.randn(2, 3, 6, 6)).sum().backward()
        optimizer.step()
        writer = dcp.FileSystemWriter(path, thread_count=2)
        dcp.save(nested(state, path.name), storage_writer=writer, planner=next(cuts))

    paths = saved(tmp_path, inputs, "step-{}", save)
    moments = optimizer.state_dict()["state"][0]["exp_avg"]
    expected, loaded = moments.clone(), nested(copy_of(model), "")
    moments.zero_()
    dcp.load(loaded, checkpoint_id=average(paths, tmp_path / "mean"))
    assert_mean(loaded["app"]["model"], inputs)
    assert_same(moments, expected)
    assert loaded["step"] == "step-1500"

    shard = next(paths[0].glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    with pytest.raises(ValueError, match=rf"step-500.*{shard.name} is truncated"):
        average(paths)
