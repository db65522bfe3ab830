"""A card on which neither kernel works gets the foreach back end."""

import copy

import pytest
import torch
from gpu_support import captured, churn, device_events
from support import assert_near, assert_same, clones, fill, no_sync, perturb, small_cnn
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import tadema
from tadema.schedules import Constant
from tadema_kernels import choice
from tadema_kernels.backends.foreach.average import PERIOD

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_gpu_kernels(monkeypatch):
    loaded = choice._module_or_reason
    monkeypatch.setattr(choice, "_warn_once", lambda reason: None)
    monkeypatch.setattr(
        choice, "_module_or_reason", lambda name, on: loaded(name, on) if name == "cpu" else "off"
    )


def test_launch_count_is_no_more_than_averaged_models():
    model = small_cnn().cuda()
    ema = tadema.EMA(model, Constant(0.999))
    theirs = AveragedModel(model, "cuda", multi_avg_fn=get_ema_multi_avg_fn(0.999))
    assert ema.backend == "foreach"
    for _ in range(2):
        ema.update()
        theirs.update_parameters(model)
    ours = device_events(lambda: [ema.update() for _ in range(PERIOD)])
    assert (
        PERIOD <= len(ours) <= PERIOD * len(device_events(lambda: theirs.update_parameters(model)))
    )


@pytest.mark.parametrize("shadow", [torch.float32, torch.bfloat16])
def test_a_16_bit_model_with_a_mask(shadow):
    model = fill(small_cnn(), 0).to("cuda", torch.bfloat16)
    ema = tadema.EMA(model, Constant(0.75), dtype=shadow)
    fill(model, 1)[1].running_mean.fill_(-float("inf"))
    ema.update()
    with no_sync():
        ema.update()
    assert_near(ema.shadows["4.weight"], 1 - 0.75**2)
    assert_same(ema.shadows["1.running_mean"], model[1].running_mean.float())


def test_a_model_that_is_partly_on_the_cpu():
    model = fill(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).cuda()), 0)
    ema = tadema.EMA(model, Constant(0.75))
    ema.update(fill(model, 1))
    assert_near(torch.cat([shadow.flatten().cpu() for shadow in ema.shadows.values()]), 0.25)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"fused": True}),
        ("SGD", {"momentum": 0.9, "fused": True}),
        ("RMSprop", {"capturable": True}),
    ],
)
def test_a_scaler_skips_steps_with_no_wait(name, options):
    models = [model := small_cnn().cuda(), copy.deepcopy(model)]
    results = []
    for model, backend in zip(models, (None, "reference"), strict=True):
        ema = tadema.EMA(model, backend=backend)
        optimizer = getattr(tadema.optim, name)(model.parameters(), 0.01, ema=ema, **options)
        optimizer.grad_scale = torch.full((), 4.0, device="cuda")
        for t, overflows in enumerate((0, 0, 2, 0)):
            optimizer.found_inf = torch.full((), float(overflows), device="cuda")
            model[1].running_var.fill_(float("nan") if overflows else t)
            for param in model.parameters():
                param.grad = torch.full_like(param, float("inf") if overflows else t + 1)
            if t and backend is None:
                with no_sync():
                    optimizer.step()
            else:
                optimizer.step()
        assert ema.step == 3
        results.append([clones(ema.shadows), clones(model.state_dict())])
    torch.testing.assert_close(*results)


def test_replays_of_a_graph_give_the_bits_of_the_reference():
    model = small_cnn().cuda()
    ema, expected = (tadema.EMA(model, backend=name) for name in (None, "reference"))
    ema.update()
    expected.load_state_dict(ema.state_dict())
    graph = captured(ema.update)
    churn()
    for t in range(3):
        perturb(model, t)
        graph.replay()
        expected.update()
    assert_same(dict(ema.shadows), dict(expected.shadows))
