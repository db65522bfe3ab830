"""Frozen weights cost nothing, and are never touched."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_near, assert_same, clones, fill, oracle_update, to_numpy
from torch import nn

import tadema
from tadema.schedules import Constant

pytestmark = pytest.mark.filterwarnings("ignore")
HALF = Constant(0.5)


def on_base(base):
    """A frozen base of 64 features, and a head that trains."""
    return nn.Sequential(base.requires_grad_(False), fill(nn.Linear(64, 2), 0))


def saved_bytes(state):
    torch.save(state, file := io.BytesIO())
    return file.tell()


def test_lora_on_distilgpt2_under_the_default_callback(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from tadema.integrations.transformers import EMACallback

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model, callback = peft.get_peft_model(base, peft.LoraConfig(r=4)), EMACallback()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(999, (2, 4))]
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=1, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    adapter = sum(param.nbytes for param in model.parameters() if param.requires_grad)
    assert all("lora" in name for name in callback.ema.shadows)
    assert adapter < (tmp_path / "checkpoint-1/tadema.pt").stat().st_size < 1.1 * adapter


def nf4(storage):
    bnb = pytest.importorskip("bitsandbytes")
    return bnb.nn.Linear4bit(64, 64, quant_type="nf4", quant_storage=storage).to("cpu")


def torchao_int8():
    ao, layer = pytest.importorskip("torchao.quantization"), nn.Sequential(nn.Linear(64, 64))
    ao.quantize_(layer, ao.Int8WeightOnlyConfig())
    return layer


class Gptq(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("qweight", torch.randint(9, (64, 64), dtype=torch.int32))
        self.register_buffer("scales", torch.rand(64))

    def forward(self, x):
        return x @ (self.qweight * self.scales)


BASES = {
    "nf4": lambda: nf4(torch.uint8),
    "nf4 stored as bf16": lambda: nf4(torch.bfloat16),
    "torchao int8": torchao_int8,
    "integer buffers": Gptq,
}


@pytest.mark.parametrize("base", BASES)
@torch.no_grad()
def test_a_quantized_base_is_left_alone(base):
    model, x = on_base(BASES[base]()), torch.randn(2, 64)
    ema = tadema.EMA(model, HALF)
    fill(model[1], 2)
    ema.update()
    assert list(ema.shadows) == ["1.weight", "1.bias"]
    outputs = []
    for _ in range(2):
        with ema.applied():
            outputs.append(model.eval()(x).float())
    assert_same(outputs[0], outputs[1])
    torch.testing.assert_close(2 * outputs[0], model(x).float(), rtol=0.02, atol=0.1)
    assert_near(ema.averaged_state_dict()["1.weight"], 1)


def test_packed_weights_are_not_averaged_even_on_request():
    assert "0.weight" not in tadema.EMA(on_base(nf4(torch.bfloat16)), trainable_only=False).shadows


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("options", [{}, {"trainable_only": False}, {"include": "weight"}])
def test_a_table_that_is_mapped_read_only(tmp_path, kind, options):
    np.save(tmp_path / "table.npy", np.ones((99, 99), np.float32))
    model = fill(nn.Linear(2, 2), 0)
    model.table = kind(torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
    model.table.requires_grad_(False)
    ema = tadema.EMA(model, HALF, **options)
    model.weight.data.fill_(1)
    ema.update()
    with ema.applied():
        assert_near(model.weight, 0.5)
    assert_near(model.weight, 1)
    ema.copy_to()
    assert_near(model.weight, 0.5)


def test_a_buffer_in_memory_from_elsewhere_is_still_averaged_and_restored():
    model = nn.Linear(2, 2)
    model.mean = nn.Buffer(torch.from_numpy(np.zeros(2, np.float32)))
    ema = tadema.EMA(model, HALF)
    ema.update(fill(model, 1))
    with ema.applied():
        assert_near(model.mean, 0.5)
    assert_near(model.mean, 1)


@pytest.mark.parametrize("frozen_at_first", ["", "g", "all"])
def test_a_gan_that_freezes_each_network_outside_its_phase(frozen_at_first):
    model = fill(nn.ModuleDict({"g": nn.Linear(1, 1), "d": nn.Linear(1, 1)}), 0)
    if frozen_at_first:
        (model if frozen_at_first == "all" else model.g).requires_grad_(False)
    ema, expected = tadema.EMA(model, HALF), None if frozen_at_first == "g" else 0
    for _ in range(3):
        for network in (model.g, model.d):
            model.requires_grad_(False)
            network.requires_grad_(True).zero_grad()
            network(torch.ones(1)).backward()
            torch.optim.SGD(network.parameters(), 1).step()
        ema.update()
        live = to_numpy(model.g.bias)
        expected = live if expected is None else oracle_update(expected, live, 0.5)
    assert_near(ema.shadows["g.bias"], expected)


def test_plain_tensors_in_a_list_are_tracked_beside_parameters():
    assert len(tadema.EMA(nn.BatchNorm1d(2).state_dict(keep_vars=True)).shadows) == 5


@pytest.mark.parametrize("distributed", [False, True])
def test_a_checkpoint_that_holds_frozen_tensors_opens(tmp_path, distributed):
    model = on_base(nn.Linear(64, 64))
    old, new = tadema.EMA(model, HALF, trainable_only=False), tadema.EMA(model, HALF)
    fill(model[1], 2)
    old.update()
    if distributed:
        dcp.save({"ema": old}, checkpoint_id=tmp_path)
        dcp.load({"ema": new}, checkpoint_id=tmp_path)
    else:
        new.load_state_dict(old.state_dict())
    assert_same(dict(new.averaged_state_dict()), dict(old.averaged_state_dict()))
    assert saved_bytes(new.state_dict()) < saved_bytes(old.state_dict()) / 4


@pytest.mark.parametrize("options", [{}, {"trainable_only": False}])
def test_the_average_of_a_weight_that_was_frozen_later_is_resumed(options):
    model = fill(on_base(nn.Linear(64, 64)), 0)
    first = tadema.EMA(model, HALF, **options)
    first.update(model.requires_grad_(True))
    first.update(fill(model, 1))
    model[0].requires_grad_(False)
    resumed = tadema.EMA(model, HALF)
    resumed.load_state_dict(first.state_dict())
    assert_near(resumed.shadows["0.weight"], 0.5)


def test_another_model_gets_the_frozen_weights_too():
    model, other, teacher = (on_base(nn.Linear(64, 64)) for _ in range(3))
    ema = tadema.EMA(model, HALF, target=teacher)
    saved = copy.deepcopy(ema.state_dict())
    model.load_state_dict(on_base(nn.Linear(64, 64)).state_dict())
    ema.load_state_dict(saved)
    ema.copy_to(other)
    for module in (other, teacher):
        assert_same(clones(module.state_dict()), clones(model.state_dict()))
