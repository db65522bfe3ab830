"""A state dict holds the EMA's own tensors, yet no loader can spoil the average through it."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_same, clones, fill, perturb
from torch import nn
from torch.utils._pytree import tree_map_only

import tadema
from tadema.schedules import Constant, Tanh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def layers(count=2):
    return nn.Sequential(*[nn.Linear(2, 2) for _ in range(count)])


def trained(model, make=tadema.EMA):
    ema = make(model)
    for seed in range(3):
        perturb(model, seed)
        ema.update()
    return ema


class Holder:
    def __init__(self, ema):
        self.ema = ema

    def state_dict(self):
        return {"averages": [self.ema.state_dict()]}

    def load_state_dict(self, state):
        self.ema.load_state_dict(state["averages"][0])


def load_object(ema, path):
    dcp.load({"app": {"averages": [ema.state_dict()]}}, checkpoint_id=path)  # never handed over
    dcp.load({"app": Holder(ema)}, checkpoint_id=path)


def load_dict(ema, path):
    state = ema.state_dict()
    dcp.load({"app": {"averages": [state]}}, checkpoint_id=path)
    ema.load_state_dict(state)


def make_group(model):
    return tadema.EMAGroup(model, [0.9, 0.99])


@pytest.mark.parametrize("load", [load_object, load_dict])
@pytest.mark.parametrize("make", [tadema.EMA, make_group])
@pytest.mark.parametrize("fault", ["another model", "newer", "cut short"])
def test_a_refused_distributed_load_changes_nothing(tmp_path, load, make, fault):
    state = trained(layers(3 if fault == "another model" else 2), make).state_dict()
    state["format_version"] += fault == "newer"
    dcp.save({"app": {"averages": [state]}}, checkpoint_id=tmp_path)
    if fault == "cut short":
        (data,) = tmp_path.glob("*.distcp")
        data.write_bytes(data.read_bytes()[:-900])
    ema = make(layers())
    members = [ema] if make is tadema.EMA else list(ema)
    before = [clones(member.shadows) for member in members]
    with pytest.raises(dcp.CheckpointException if fault == "cut short" else ValueError):
        load(ema, tmp_path)
    assert_same([dict(member.shadows) for member in members], before)
    assert ema.step == 0


@pytest.mark.parametrize("load", [load_object, load_dict])
def test_a_distributed_load_brings_keys_that_the_ema_lacks(tmp_path, load):
    saved = trained(layers(), lambda model: tadema.EMA(model, Tanh(tau=2)))
    dcp.save({"app": Holder(saved)}, checkpoint_id=tmp_path)
    model = layers()
    model[0].requires_grad_(False)
    ema = tadema.EMA(model, Constant(0.5), trainable_only=True)
    load(ema, tmp_path)
    assert ema.step == 3
    assert_same(dict(ema.shadows), dict(saved.shadows))


def test_a_state_dict_that_was_kept_across_updates_is_refused():
    model = layers()
    ema = trained(model)
    kept, copied = ema.state_dict(), copy.deepcopy(ema.state_dict())
    ema.load_state_dict({**kept, "step": 7})
    ema.update()
    with pytest.raises(ValueError, match=r"of step 3.*updated since"):
        ema.load_state_dict(kept)
    ema.load_state_dict(copied)
    assert ema.step == 3


def test_a_saved_state_dict_names_no_class_of_ours():
    file = io.BytesIO()
    torch.save(tadema.EMA(layers()).state_dict(), file)
    assert b"tadema" not in file.getvalue()


def test_torchs_own_copies_of_a_state_dict_are_checkpoints(tmp_path):
    model = layers()
    ema = trained(model)
    before, mapped = clones(ema.shadows), tree_map_only(torch.Tensor, torch.clone, ema.state_dict())
    saving = dcp.async_save({"ema": ema}, checkpoint_id=tmp_path, no_dist=True)
    ema.update()
    saving.result()
    dcp.load({"ema": ema}, checkpoint_id=tmp_path)
    assert_same(dict(ema.shadows), before)
    ema.update()
    ema.load_state_dict(mapped)
    assert_same(dict(ema.shadows), before)


def test_shadows_follow_a_cast_model():
    model = fill(layers(), 0)
    ema = tadema.EMA(model, Constant(0.5))
    shadows = ema.shadows
    fill(model.double(), 1)
    ema.update()
    assert_same(shadows["0.bias"], torch.full((2,), 0.5, dtype=torch.float64))
