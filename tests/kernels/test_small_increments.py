"""Increments far below an ulp still add up in a shadow, and nothing else moves it."""

import numpy as np
import pytest
import torch
from gpu_support import captured
from support import CATCH_UP_ULPS, FLOATS, assert_same, clones, oracle_update, to_numpy, ulp

import tadema
import tadema_kernels as tk
from tadema.schedules import Constant, Uniform
from tadema_kernels import Rate
from tadema_kernels.reference.update import update_opaque

# Both ways from a power of two, across one, and far from 1.
START = [1.0, 1.0, -1.0, -1.0, 1.99999, 1.37, 3e-20, -5e20]
RATIO = [1.0005, 0.9998, 1.0002, 0.9998, 1.0005, 0.99995, 1.0001, 1.0003]


def pair(device="cpu"):
    shadow = torch.tensor(START, device=device)
    return shadow, shadow * torch.tensor(RATIO, device=device)


def assert_follows(shadow, start, param, decay, ulps=3):
    """`decay` is the product of every step's."""
    exact = oracle_update(to_numpy(start), to_numpy(param), decay)
    assert (np.abs(to_numpy(shadow) - exact) <= ulps * ulp(np.abs(exact), shadow.dtype)).all()


@pytest.mark.parametrize("how", ["unseeded", "seeded with the step", "by its step"])
def test_fp32_moves_at_a_very_high_decay(engine, how):
    steps = 40 if engine.interpreted else 1000
    shadow, param = pair(engine.device)
    for t in range(steps):
        if how == "by its step":
            engine.tadema_update_([shadow], [param], 10**9 + t, decay=0.9999)
        else:
            engine.ema_update_([shadow], [param], 0.9999, seed=None if how == "unseeded" else t)
    ulps = CATCH_UP_ULPS if engine.backend == "foreach" else 3
    assert_follows(shadow, pair()[0], param, 0.9999**steps, ulps)


def test_a_tensor_behind_its_operators_moves_too():
    shadow, param = (tensor[[0, 2, 5]] for tensor in pair())
    start = shadow.clone()
    for t in range(1000):
        update_opaque(shadow, param, Rate((1e-4,), t), 0, False)
    assert_follows(shadow, start, param, 0.9999**1000)


@pytest.mark.parametrize(
    ("schedule", "live", "decay"),
    [(Constant(0.9999), 1.0005, 0.9999**3000), (Uniform(), 1.05, 10**6 / (10**6 + 3000))],
)
def test_an_ema_moves_late_in_a_run_and_repeats_when_resumed(schedule, live, decay):
    param = torch.ones(5)
    ema, resumed = (tadema.EMA([param], schedule) for _ in range(2))
    ema._engine.averages[0].clock.set(10**6)
    param.fill_(live)
    for t in range(3000):
        if t == 2900:
            resumed.load_state_dict(ema.state_dict())
        ema.update()
    for _ in range(100):
        resumed.update()
    assert_follows(ema.shadows["0"], torch.ones(5), param, decay)
    assert_same(resumed.shadows["0"], ema.shadows["0"])


def test_a_16_bit_shadow_keeps_an_increment_that_fp32_would_drop():
    shadow, param = torch.ones(1 << 18, dtype=torch.float16), torch.full((1 << 18,), 1.04)
    for t in range(100):
        tk.ema_update_([shadow], [param], 1 - 1e-6, seed=t)
    assert to_numpy(shadow).mean() - 1 == pytest.approx(0.04 * (1 - (1 - 1e-6) ** 100), rel=0.15)


def test_a_constant_weight_comes_back_exactly(engine):
    powers = 2.0 ** torch.arange(-149, 128, dtype=torch.float64)
    values = torch.cat([powers * factor for factor in (0, 1, 1 + 2**-23, 1.3, 2 - 2**-23)])
    params = [torch.cat([values, -values]).to(engine.device, dtype) for dtype in FLOATS[1:]]
    shadows = clones(params)
    extremes = [turn * pow(0x9E3779B1, -1, 2**32) % 2**32 for turn in (2**31 - 1, 2**31, 0, -1)]
    for seed in [*extremes, *range(1, 2 if engine.interpreted else 50)]:
        engine.ema_update_(shadows, params, 0.9999, seed=seed)
        assert_same(shadows, params)


def test_fp32_bits_do_not_depend_on_where_an_element_is(device):
    """So shards, an offloaded average and another memory format all give the same average."""
    param = torch.randn(6, 50)
    start = param * 1.0001
    whole, turned, parts = start.clone(), start.T.contiguous(), clones(start.cpu().unbind())
    for t in range(1, 30):
        for shadows, params in (([whole], [param]), ([turned], [param.T]), (parts, param.unbind())):
            tk.tadema_update_(shadows, params, 10**9 + t, decay=0.9999)
    assert not torch.equal(whole, start)
    assert_same([turned.T, torch.stack(parts)], [whole, whole])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cuda", "triton"], indirect=True)
def test_replays_of_a_graph_dither_differently(kernel):
    shadow, param = pair("cuda")
    kernel.ema_update_([shadow], [param], 0.9999)
    graph = captured(lambda: kernel.ema_update_([shadow], [param], 0.9999))
    for _ in range(99):
        graph.replay()
    assert_follows(shadow, pair()[0], param, 0.9999**100)
