import math
from decimal import Decimal

import pytest
import torch
from support import assert_near, oracle_tanh

import tadema
from tadema.schedules import (
    Adaptive,
    BiasCorrected,
    Constant,
    Cosine,
    HalfLife,
    InversePower,
    PowerFunction,
    Tanh,
    Uniform,
)

FORMULAS = [
    (Tanh(), oracle_tanh),
    (Tanh(0.9, 7, 0), lambda t: 0.9 * math.tanh(t / 7)),
    (Tanh(1, 5000, 3), lambda t: oracle_tanh(t, 1, 5000, 3)),
    (Adaptive(0.99), lambda t: min(0.99, (1 + t) / (10 + t))),
    (Constant(0.9), lambda t: 0.9),
    (InversePower(0.999, 2, 0.75), lambda t: min(0.999, 1 - (1 + t / 2) ** -0.75)),
    (HalfLife(30), lambda t: 0.5 ** (1 / 30)),
    (Uniform(), lambda t: 1 - 1 / t),
    (BiasCorrected(0.9), lambda t: 1 - 0.1 / (1 - 0.9**t)),
    (BiasCorrected(0), lambda t: 0),
    (BiasCorrected(1), lambda t: 1 - 1 / t),
    (PowerFunction.from_exponent(3), lambda t: (1 - 1 / t) ** 4),
    (PowerFunction.from_exponent(0), lambda t: 1 - 1 / t),
    (Cosine(0.9, 1, 1000), lambda t: 1 - 0.05 * (1 + math.cos(math.pi * min(t / 1000, 1)))),
    (Cosine(0.9, 0.5, 60), lambda t: 0.5 + 0.2 * (1 + math.cos(math.pi * min(t / 60, 1)))),
]
STEPS = [1, 2, 50, 1000, 10**5, 10**9]


@pytest.mark.parametrize(("schedule", "formula"), FORMULAS)
def test_each_schedule_on_numbers_and_on_tensors(schedule, formula, device):
    expected = pytest.approx([formula(t) for t in STEPS], abs=1e-15)
    assert [schedule(t) for t in STEPS] == expected
    assert schedule(torch.tensor(STEPS)).tolist() == expected


@pytest.mark.parametrize("tau", [100, 10**8])
def test_the_weight_keeps_its_digits_after_a_billion_steps(tau):
    t = Decimal(10**9)
    e = (-2 * t / tau).exp()
    exact = 1 - (1 + t) / (10 + t) * (1 - e) / (1 + e)
    assert Tanh(1, tau).weight(10**9) == pytest.approx(float(exact), rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Tanh(1.01), "decay must be in"),
        (lambda: Tanh(tau=float("inf")), "tau must be"),
        (lambda: Constant(float("nan")), "not nan"),
        (lambda: InversePower(0.9, 0), "inv_gamma"),
        (lambda: InversePower(0.9, 1, -1), "power"),
        (lambda: HalfLife(0), "steps must be in"),
        (lambda: BiasCorrected(2), "decay must be in"),
        (lambda: Cosine(-0.1, 1, 10), "start must be in"),
        (lambda: Cosine(0.9, 1000, 1), "end must be in"),
        (lambda: Cosine(0.9, 1, 0), "steps must be in"),
        (lambda: PowerFunction(0.3), "width must be in"),
        (lambda: PowerFunction.from_exponent(-1), "exponent must be in"),
        (lambda: tadema.EMA([torch.ones(1)], Tanh), "not its class"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_teacher_rests_once_its_cosine_has_reached_one(device):
    student, teacher = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    ema, seen = tadema.EMA(student, Cosine(0, 1, 3), target=teacher), []
    for value in (0.0, 4.0, 8.0, 16.0):
        torch.nn.init.constant_(student.weight, value)
        ema.update()
        seen.append(teacher.weight.item())
    assert seen[1] == pytest.approx(0.75 * seen[0] + 0.25 * 4)
    assert seen[1] == seen[2] == seen[3]


def test_a_number_is_the_ceiling_of_tanh():
    assert tadema.EMA([torch.ones(1)]).schedule == Tanh(0.999, 100, 9)
    assert tadema.EMA([torch.ones(1)], decay=0.9).schedule == Tanh(0.9)


def test_a_callable_gets_t_from_one_and_its_decay_is_checked():
    weight = torch.zeros(1)
    ema = tadema.EMA([weight], lambda t: {1: 0.5, 2: torch.tensor(0.75), 3: 1.5}[t])
    weight.fill_(1)
    ema.update()
    ema.update()
    with pytest.raises(ValueError, match=r"decay at t=3 must be in \[0, 1\], not 1.5"):
        ema.update()
    assert (ema.step, ema.shadows["0"].item()) == (2, 0.625)


@pytest.mark.parametrize(
    ("schedule", "weight"),
    [
        (HalfLife(1e9), lambda t: 1 - Decimal("0.5") ** (1 / t)),
        (Uniform(), lambda t: 1 / t),
        (BiasCorrected(1 - 2**-40), lambda t: Decimal(2**-40) / (1 - (1 - Decimal(2**-40)) ** t)),
        (PowerFunction.from_exponent(7), lambda t: 1 - (1 - 1 / t) ** 8),
    ],
)
def test_other_weights_keep_their_digits_too(schedule, weight):
    exact = pytest.approx(float(weight(Decimal(10**9))), rel=1e-14, abs=0)
    assert schedule.weight(10**9) == exact
    assert schedule.weight(torch.tensor(10**9)).item() == exact


@pytest.mark.parametrize("schedule", [schedule for schedule, _ in FORMULAS])
def test_a_schedule_is_saved_and_counts_on_the_device_as_on_the_host(schedule):
    weight = torch.nn.Parameter(torch.zeros(1))
    host, remote = (tadema.EMA([weight], schedule, start_after=3, every=2) for _ in range(2))
    optimizer = torch.optim.SGD([weight], lr=1, fused=True)
    optimizer.found_inf, weight.grad = torch.tensor(0.0), torch.ones(1)
    remote.attach(optimizer)
    for _ in range(9):
        optimizer.step()
        host.update()
    assert_near(remote.shadows["0"], host.shadows["0"].item())
    loaded = tadema.EMA([weight])
    loaded.load_state_dict(host.state_dict())
    assert loaded.schedule == schedule


@pytest.mark.parametrize(
    ("schedule", "expected"), [(BiasCorrected(0.99999), 1), (HalfLife(100), 0.5), (Uniform(), 1)]
)
def test_from_zero_towards_one_for_a_hundred_updates(schedule, expected):
    weight = torch.zeros(1)
    ema = tadema.EMA([weight], schedule)
    weight.fill_(1)
    for _ in range(100):
        ema.update()
    assert_near(ema.shadows["0"], expected)


@pytest.mark.parametrize("width", [0.001, 0.05, 0.1, 0.2, 0.288])
def test_the_power_function_matches_ema_pytorch(width):
    theirs = pytest.importorskip("ema_pytorch").KarrasEMA(torch.nn.Linear(1, 1), sigma_rel=width)
    ours = PowerFunction(width)
    assert ours.exponent == pytest.approx(theirs.gamma, rel=1e-11)
    for t in (1, 2, 10, 1000):
        theirs.step.fill_(t - 1)
        assert ours(t) == pytest.approx(theirs.beta, abs=1e-12)
