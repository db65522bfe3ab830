"""Evaluating with the average, and exporting it."""

import copy
import signal

import pytest
import torch
from support import assert_near, assert_same, clones, fill, perturb, small_cnn
from torch import nn

import tadema
from tadema._weights.backup import Backup
from tadema.schedules import Constant

pytestmark = pytest.mark.usefixtures("device")


def trained(**options):
    model = small_cnn()
    ema = tadema.EMA(model, Constant(0.9), **options)
    for seed in range(3):
        perturb(model, seed)
        ema.update()
    return model, ema


def state(model):
    return clones(model.state_dict())


@pytest.mark.parametrize("options", [{}, {"buffers": "ignore"}, {"include": "4"}])
def test_everything_comes_back_after_a_training_pass_and_an_exception(options):
    model, ema = trained(**options)
    live, average = state(model), clones(ema.shadows)
    tensors = list(model.state_dict(keep_vars=True).values())
    addresses = [tensor.data_ptr() for tensor in tensors]

    def evaluate():
        assert_same({name: model.state_dict()[name] for name in average}, average)
        model(torch.randn(2, 3, 6, 6))
        model[1].running_var = torch.ones(9)
        raise KeyError

    with pytest.raises(KeyError), ema.applied(backup_device="cpu"):
        evaluate()
    assert_same(state(model), live)
    assert_same(clones(ema.shadows), average)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses


def test_an_interrupt_during_the_restore_loses_nothing(monkeypatch):
    model, ema = trained()
    live, restore = state(model), Backup.restore

    def interrupted(self):
        signal.raise_signal(signal.SIGINT)
        restore(self)

    monkeypatch.setattr(Backup, "restore", interrupted)
    with pytest.raises(KeyboardInterrupt), ema.applied():
        pass
    assert_same(state(model), live)


def test_nesting_and_exporting_are_right_and_writes_are_refused():
    model, ema = trained()
    live, average = state(model), clones(ema.shadows)
    saved = ema.state_dict()
    with ema.applied():
        with ema.applied():
            assert_same(state(model), average)
            fill(model, 7)
        assert_same(state(model), average)
        assert_same(dict(ema.averaged_state_dict()), average)
        for refused in (
            ema.update,
            ema.copy_to,
            ema.state_dict,
            lambda: ema.load_state_dict(saved),
        ):
            with pytest.raises(RuntimeError, match="inside applied"):
                refused()
    assert_same(state(model), live)
    assert_same(saved["shadows"], average)


def test_autocast_sees_the_average_and_then_the_live_weights(device):
    model = fill(nn.Linear(1, 1), 0)
    ema = tadema.EMA(model)
    fill(model, 1)
    x = torch.ones(1, 1)
    with torch.autocast(device, torch.bfloat16):
        assert model(x).item() == 2
        with ema.applied():
            assert model(x).item() == 0
        assert model(x).item() == 2
        ema.copy_to()
        assert model(x).item() == 0


def test_evaluating_in_fp16_does_not_clip_the_average():
    model = fill(nn.Linear(1, 1), 70_000)
    ema = tadema.EMA(model)
    fill(model.half(), 1)
    with ema.applied():
        assert model.weight.isinf()
    assert (model.weight.item(), ema.shadows["weight"].item()) == (1, 70_000)


@pytest.mark.parametrize("cast_back", [False, True])
def test_a_cast_inside_the_block_stays_and_gets_the_live_values(cast_back):
    model, ema = trained()
    live = state(model)
    with ema.applied():
        model.half()
        if cast_back:
            model.float()
    assert model[1].running_mean.dtype == (torch.float32 if cast_back else torch.float16)
    assert_same(state(model), {name: live[name].to(t.dtype) for name, t in state(model).items()})


def test_autograd_notices_the_swap():
    model, ema = trained()
    loss = model(torch.randn(2, 3, 6, 6)).sum()
    with ema.applied():
        pass
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_export_is_a_copy_that_loads_strictly(tmp_path):
    class Stateful(nn.Identity):
        def get_extra_state(self):
            return {"mode": 3}

        def set_extra_state(self, state):
            self.mode = state["mode"]

    model, ema = trained(include="0")
    model.append(Stateful()).bfloat16()
    exported = ema.averaged_state_dict()
    expected = {**state(model[:5]), **{k: v.bfloat16() for k, v in ema.shadows.items()}}
    perturb(model, 9)
    ema.update()
    torch.save(exported, tmp_path / "average.pt")
    plain = small_cnn().append(Stateful()).bfloat16()
    plain.load_state_dict(torch.load(tmp_path / "average.pt", weights_only=True), strict=True)
    assert_same(state(plain[:5]), expected)
    assert plain[5].mode == 3


def test_the_export_goes_through_state_dict_hooks():
    def transpose(module, state, prefix, metadata):
        state["weight"] = state["weight"].T

    model = fill(nn.Linear(2, 3), 0)
    model.register_state_dict_post_hook(transpose)
    ema = tadema.EMA(model, Constant(0.9))
    ema.update(fill(model, 1))
    exported = ema.averaged_state_dict()["weight"]
    assert exported.shape == (2, 3)
    assert_near(exported, 0.1)
    assert_near(model.weight, 1)


def test_copy_to_checks_everything_first():
    _, ema = trained()
    other = small_cnn()
    other[4] = nn.Linear(64, 1)
    before = state(other)
    with pytest.raises(ValueError, match=r"'4.weight' in the destination has shape \(1, 64\)"):
        ema.copy_to(other)
    assert_same(state(other), before)


def test_a_submodule_swapped_inside_the_block_gets_the_live_values():
    model, ema = trained()
    live = state(model)
    with ema.applied():
        model[0] = copy.deepcopy(model[0])
    assert_same(state(model), live)


def test_weights_that_cannot_be_put_back_are_handed_over():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    ema = tadema.EMA(model)
    live = state(fill(model, 3))
    with pytest.raises(RuntimeError, match="left the model") as raised, ema.applied():
        nn.utils.parametrize.remove_parametrizations(model, "weight")
    assert_same({"bias": model.bias.detach(), **raised.value.live_values}, live)


def test_copy_to_refuses_to_tie_averages_that_differ():
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match=r"ties '0.weight', '1.weight'"):
        tadema.EMA(untied).copy_to(tied)
