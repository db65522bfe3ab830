"""With `attach`, there is one update for each real optimizer step."""

import pytest
import torch
from support import assert_near, assert_same, clones, fill
from torch import nn

import tadema
from tadema.schedules import Constant, Tanh


def test_gradient_accumulation_and_removal():
    model = nn.Linear(2, 2)
    optimizer, ema = torch.optim.SGD(model.parameters(), 0.1), tadema.EMA(model)
    handle = ema.attach(optimizer)
    for batch in range(1, 13):
        model(torch.randn(2)).sum().backward()
        if batch % 4 == 0:
            optimizer.step()
    assert ema.step == 3
    for twice in (ema.update, lambda: ema.attach(optimizer)):
        with pytest.raises(RuntimeError, match="count twice"):
            twice()
    handle.remove()
    optimizer.step()
    ema.update()
    assert ema.step == 4


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"decay": Tanh(tau=3)},
        {"decay": lambda t: t / (t + 1)},
        {"decay": Tanh(tau=3), "every": 2, "start_after": 3, "sync_every": 4},
        {"decay": Constant(0.5), "dtype": torch.bfloat16},
    ],
)
def test_steps_that_a_scaler_skips_do_not_count(device, counting, fused, options):
    def train(overflows):
        model = fill(nn.Linear(8, 8), 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.125, fused=fused)
        scaler = torch.amp.GradScaler(device, enabled=overflows)
        ema = tadema.EMA(model, **options)
        ema.attach(optimizer)
        for step in range(12):
            for factor in [torch.inf, 1] if overflows and step % 3 != 1 else [1]:
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(8)).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        return ema, model

    (ema, model), (expected, expected_model) = train(True), train(False)
    assert ema.step == 12
    assert_same(clones(ema.shadows), clones(expected.shadows))
    assert_same(model.weight, expected_model.weight)
    ema.load_state_dict({**ema.state_dict(), "step": 5})
    assert ema.state_dict()["step"] == 5


def test_a_subclass_that_calls_super_updates_once_at_its_end():
    class Clamped(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            fill(model, 1)

    model = fill(nn.Linear(2, 2), 0)
    torch.optim.SGD(model.parameters())  # once one exists, the base class runs hooks as well
    optimizer, ema = Clamped(model.parameters()), tadema.EMA(model, Constant(0.9))
    ema.attach(optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    assert ema.step == 1
    assert_near(ema.shadows["weight"], 0.1)


def test_accelerates_wrapper():
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=3
    )
    model = nn.Linear(2, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    ema = tadema.EMA(model)
    ema.attach(optimizer)
    for _ in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.randn(2)).sum())
            optimizer.step()
    assert ema.step == 2


def test_a_wrapper_that_runs_no_hooks_is_followed_to_the_end_of_its_step():
    model = fill(nn.Linear(2, 2), 0)
    timm = pytest.importorskip("timm.optim")
    optimizer = timm.Lookahead(torch.optim.SGD(model.parameters(), 1), k=2)
    ema = tadema.EMA(model, Constant(0))
    with ema.attach(optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        for _ in range(4):
            model.bias.grad = torch.ones(2)
            optimizer.step()
            scheduler.step()
            assert_same(ema.shadows["bias"], model.bias.detach())
    optimizer.step()
    assert (ema.step, ema.attached) == (4, False)


def test_an_average_on_the_cpu_rests_between_updates_under_a_scaler():
    model = nn.Linear(2, 2)
    optimizer, ema = torch.optim.SGD(model.parameters(), fused=True), tadema.EMA(model, every=10)
    ema.attach(optimizer)
    optimizer.found_inf = torch.tensor(0.0)
    version = ema.shadows["bias"]._version
    optimizer.step()
    assert (ema.step, ema.shadows["bias"]._version) == (1, version)
