"""bf16 and fp16 optimizers lose neither small steps nor small moments."""

import copy

import numpy as np
import pytest
import torch
from gpu_support import captured
from support import HALVES, assert_same, to_numpy
from test_optimizer_parity import Oracle
from torch import nn

import tadema

CASES = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.999, "dampening": 0.999}),
    ("RMSprop", {"alpha": 0.999}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "alpha": 0.999}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
]
each_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
each_half = pytest.mark.parametrize("dtype", HALVES)


def start(name, dtype, length=2048, module=tadema.optim, device=None, **options):
    param = nn.Parameter(torch.ones(length, dtype=dtype, device=device))
    return param, getattr(module, name)([param], **{"lr": 1e-4, **options})


def train(param, optimizer, gradients, oracle=None):
    for gradient in gradients:
        param.grad = torch.full_like(param, gradient)
        optimizer.step()
        if oracle is not None:
            oracle.step(param.grad[:1])


@each_case
@each_half
def test_weights_and_moments_follow_float64_in_the_mean(name, options, dtype):
    param, optimizer = start(name, dtype, **options)
    oracle = Oracle(name, optimizer.param_groups[0], param[:1])
    moments = {"momentum_buffer": "m", "exp_avg": "m", "exp_avg_sq": "v", "square_avg": "v"}
    moments |= {"grad_avg": "mean", "max_exp_avg_sq": "peak"}
    for gradients in ([-1] * 1000, [0] * 500):
        train(param, optimizer, gradients, oracle)
        assert to_numpy(param).mean() - 1 == pytest.approx(oracle.p[0] - 1, rel=0.03)
        for key in optimizer.state[param].keys() - {"step"}:
            mean, exact = (
                to_numpy(optimizer.state[param][key]).mean(),
                getattr(oracle, moments[key]),
            )
            assert mean == pytest.approx(exact[0], rel=0.02)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_an_fp16_gradient_whose_square_underflows(engine, name):
    param, optimizer = start(name, torch.float16, lr=1e-3, backend=engine.backend)
    param.data = engine.full(64, 0, torch.float16)
    oracle = Oracle(name, optimizer.param_groups[0], param[:1])
    train(param, optimizer, [1e-3, 0, 1e-4], oracle)
    np.testing.assert_allclose(to_numpy(param), oracle.p[0], rtol=4e-3)


def test_a_centered_variance_in_bf16_stays_positive(engine):
    options = {"centered": True, "alpha": 0.3, "backend": engine.backend, "device": engine.device}
    param, optimizer = start("RMSprop", torch.bfloat16, 256, **options)
    train(param, optimizer, [0.7] * 12)
    assert ((param - 1).abs() < 0.05).all()


@each_case
@each_half
def test_a_resumed_run_repeats_with_or_without_an_average(device, name, options, dtype):
    param, optimizer = start(name, dtype, **options)
    gradients = [1e-3, -0.3, 0.7, 0.2]
    train(param, optimizer, gradients)
    # Here the parameter has another place in the launch, as it may on another rank.
    twin, resumed = start(name, dtype, **options)
    twin.data.copy_(param)
    resumed.ema = tadema.EMA([torch.ones(3), twin])
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(param, optimizer, gradients)
    train(twin, resumed, gradients)
    assert param.unique().numel() > 1
    assert_same([twin, resumed.state[twin]], [param, optimizer.state[param]])


@each_case
@each_half
def test_the_state_dict_loads_in_both_directions(name, options, dtype):
    param, ours = start(name, dtype, lr=0.01, **options)
    oracle = Oracle(name, ours.param_groups[0], param[:1])
    theirs = getattr(torch.optim, name)([param], lr=0.01, **options)
    for optimizer, following in ((theirs, ours), (ours, theirs), (theirs, ours), (ours, theirs)):
        train(param, optimizer, [1], oracle)
        following.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert to_numpy(param).mean() == pytest.approx(oracle.p[0], abs=0.015)


@each_half
def test_kernels_round_a_step_as_the_reference_does(kernel, dtype):
    results = []
    for backend in (kernel.backend, "reference"):
        param, optimizer = start(
            "SGD", dtype, 4203, device=kernel.device, momentum=0.9, backend=backend
        )
        train(param, optimizer, [0.7, 3.1, -1.3])
        results.append([param, optimizer.state[param]])
    assert_same(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cuda", "triton"], indirect=True)
def test_replays_of_sgd_round_as_its_steps_do(kernel):
    results = []
    for replayed in (True, False):
        param, optimizer = start("SGD", torch.bfloat16, device="cuda", backend=kernel.backend)
        train(param, optimizer, [-9])
        step = captured(optimizer.step).replay if replayed else optimizer.step
        for _ in range(5):
            step()
        results.append([param, optimizer.state[param]])
    assert_same(*results)
