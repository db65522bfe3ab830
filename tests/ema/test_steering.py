"""exclude=, update(decay=), last_decay, distance() and update_bn()."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import (
    assert_near,
    assert_same,
    clones,
    fill,
    no_sync,
    oracle_tanh,
    perturb,
    small_cnn,
    to_numpy,
)
from torch import nn

import tadema
from tadema import schedules
from tadema._weights import distance


def test_exclude_comes_after_include_and_survives_a_pickle():
    ema = tadema.EMA(small_cnn(), include=["0.*", "4.*"], exclude="*.bias")
    ema = pickle.loads(pickle.dumps(ema))
    ema.update()
    assert list(ema.shadows) == ["0.weight", "4.weight"]
    assert "4.bias" not in tadema.EMAGroup(small_cnn(), [0.9], exclude="4.*")[0].shadows


@pytest.mark.parametrize("every", [1, 3])
def test_a_decay_of_the_callers_holds_for_one_update_and_through_a_resume(every):
    model = fill(nn.Linear(2, 2), 0)
    ema = tadema.EMA(model, schedules.Constant(0.9), every=every)
    fill(model, 1)
    ema.update(decay=0.5)
    assert ema.last_decay == 0.5
    resumed = tadema.EMA(model)
    resumed.load_state_dict(copy.deepcopy(ema.state_dict()))
    for average in (ema, resumed):
        average.update(decay=torch.tensor(0.25))
        average.update()
        assert average.last_decay == pytest.approx(0.9)
        assert_near(average.shadows["weight"], 1 - 0.5 * 0.25 * 0.9)


@pytest.mark.parametrize("decay", [1.5, float("nan"), "0.9", schedules.Constant(0.9)])
def test_a_bad_decay_changes_nothing(decay):
    ema = tadema.EMA(nn.Linear(2, 2))
    with pytest.raises((TypeError, ValueError), match="decay"):
        ema.update(decay=decay)
    assert (ema.step, ema.last_decay) == (0, None)


def test_last_decay_follows_the_schedule_wherever_the_count_is(counting):
    model = nn.Linear(2, 2)
    ema = tadema.EMA(model, start_after=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ema.attach(optimizer):
        for skipped, expected in [(0, 0), (0, oracle_tanh(1)), (1, oracle_tanh(1))]:
            optimizer.found_inf = torch.tensor(float(skipped))
            for hook in optimizer._optimizer_step_post_hooks.values():
                hook(optimizer)
            assert ema.last_decay == pytest.approx(expected)
    ema.update(decay=0.5)
    assert (ema.step, ema.last_decay) == (3, 0.5)
    ema.reset()
    assert ema.last_decay is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("home", [None, "cpu"])
def test_distance_is_the_relative_norm_over_the_averaged_parameters(
    device, dtype, home, monkeypatch
):
    monkeypatch.setattr(distance, "_CPU_BATCH", 50)
    monkeypatch.setattr(distance, "_ACCELERATOR_BATCH", 50)
    model = fill(small_cnn(), 300).to(dtype)  # its squares overflow fp16
    model[0].bias.requires_grad_(False)
    model.tied = model[4]
    ema = tadema.EMA(model, schedules.Constant(0.5), device=home)
    assert ema.distance() == 0
    with torch.no_grad():
        for tensor in (*model.parameters(), model[1].running_mean):
            tensor.mul_(torch.rand_like(tensor))
    ema.update()
    with no_sync():
        found = ema.distance()
    live = {n: to_numpy(p) for n, p in model.named_parameters() if p.requires_grad}
    gap = sum(((live[name] - to_numpy(ema.shadows[name])) ** 2).sum() for name in live)
    assert found.shape == ()
    assert_near(found, np.sqrt(gap / sum((p**2).sum() for p in live.values())), 1e-5)
    with ema.applied(), pytest.raises(RuntimeError, match="inside applied"):
        ema.distance()


class Keyed(nn.Sequential):
    def forward(self, pixels, labels=None):
        return super().forward(pixels)


def trained(**options):
    model = Keyed(*small_cnn())
    ema = tadema.EMA(model, schedules.Constant(0.5), **options)
    perturb(model, 0)
    ema.update()
    return model, ema


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: [x, 0], lambda x: {"pixels": x, "labels": 0}]
)
def test_update_bn_measures_the_averaged_model_and_leaves_the_live_one(device, wrap):
    model, ema = trained()
    model.eval()
    live, batches = clones(model.state_dict()), [torch.randn(5, 3, 6, 6) for _ in range(3)]
    ema.update_bn(wrap(batch.cpu()) for batch in batches)
    weight, bias = (ema.shadows[name].double().cpu() for name in ("0.weight", "0.bias"))
    outputs = [to_numpy(torch.conv2d(x.double().cpu(), weight, bias)) for x in batches]
    means = [y.mean((0, 2, 3)) for y in outputs]
    variances = [y.var((0, 2, 3), ddof=1) for y in outputs]
    assert_near(ema.shadows["1.running_mean"], np.mean(means, 0), 1e-5)
    assert_near(ema.shadows["1.running_var"], np.mean(variances, 0), 1e-5)
    assert_same(model.state_dict(), live)
    assert (model[1].momentum, model[1].training) == (0.1, False)


def test_update_bn_reaches_a_target_and_spares_untracked_buffers():
    teacher = Keyed(*small_cnn())
    model, ema = trained(target=teacher, exclude="*.num_batches_tracked")
    live, before = clones(model.state_dict()), teacher[1].running_mean.clone()
    ema.update_bn([3], lambda size: model(torch.randn(size, 3, 6, 6)))
    assert_same(teacher[1].running_mean, ema.shadows["1.running_mean"])
    assert not torch.equal(before, teacher[1].running_mean)
    assert_same(model.state_dict(), live)


@pytest.mark.parametrize(
    ("options", "batches", "message"),
    [
        ({}, [], "no batches"),
        ({}, [torch.ones(2, 3, 6, 6), torch.ones(2, 3, 9, 9)], "shapes cannot be multiplied"),
        ({"buffers": "ignore"}, [torch.ones(2, 3, 6, 6)], "no BatchNorm statistics"),
        ({"start_after": 5}, [torch.ones(2, 3, 6, 6)], "start_after"),
    ],
)
def test_an_update_bn_that_fails_changes_nothing(options, batches, message):
    model, ema = trained(**options)
    live, shadows = clones(model.state_dict()), clones(ema.shadows)
    with pytest.raises((RuntimeError, ValueError), match=message):
        ema.update_bn(batches)
    assert_same(model.state_dict(), live)
    assert_same(dict(ema.shadows), shadows)
    assert model[1].momentum == 0.1
