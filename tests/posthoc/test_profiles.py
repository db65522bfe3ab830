import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import WIDTHS, posthoc
from support import assert_near

import tadema
from tadema._core.profiles import Weighting
from tadema.posthoc.fit import fit
from tadema.schedules import BUILT_IN, Constant, PowerFunction, Tanh

SETTINGS = {"HalfLife": [7], "Cosine": [0.8, 0.99, 30]}
SCHEDULES = [kind(*SETTINGS.get(name, [])) for name, kind in BUILT_IN.items()]
SCHEDULES += [Constant(0), Constant(1), lambda t: 1 / (1 + t % 3)]


@given(st.sampled_from(SCHEDULES), st.integers(0, 20), st.integers(0, 6), st.integers(1, 4))
def test_a_profile_is_what_ema_does_to_one_hot_weights(schedule, steps, start_after, every):
    one_hot = torch.eye(steps + 1, dtype=torch.float64)
    weight = one_hot[0].clone()
    ema = tadema.EMA([weight], schedule, start_after=start_after, every=every)
    for row in one_hot[1:]:
        weight.copy_(row)
        ema.update()
    profile = posthoc.profile(schedule, steps, start_after=start_after, every=every)
    assert_near(ema.shadows["0"], profile.numpy(), 1e-14)


@pytest.mark.parametrize("width", [0.02, 0.1, 0.25])
def test_the_width_is_the_profiles_relative_deviation(width):
    variance = np.cov(
        np.linspace(0, 1, 10001), aweights=posthoc.profile(PowerFunction(width), 10000), ddof=0
    )
    assert variance**0.5 == pytest.approx(width, rel=1e-3)


@given(st.sampled_from(SCHEDULES), st.sets(st.integers(0, 59), max_size=12), st.integers(1, 3))
def test_the_reported_error_is_that_of_the_combined_profiles(target, steps, every):
    steps = [*sorted(steps), 60]
    recorded = [Weighting(schedule, 0, every) for schedule in WIDTHS]
    best = fit(recorded, steps, Weighting(target, 0, every), 2.0**-23)
    residual = -posthoc.profile(target, 60, every=every)
    for step, row in zip(steps, best.coefficients, strict=True):
        for schedule, coefficient in zip(WIDTHS, row, strict=True):
            residual[: step + 1] += coefficient * posthoc.profile(schedule, step, every=every)
    assert best.error == pytest.approx(residual.abs().sum().item() / 2, abs=1e-3)
    assert best.coefficients.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("target", [PowerFunction(0.15), Tanh(0.9999)])
def test_a_million_steps_and_five_hundred_snapshots(target):
    steps = range(0, 10**6 + 1, 2000)
    best = fit([Weighting(schedule) for schedule in WIDTHS], steps, Weighting(target), 2.0**-23)
    assert best.error + best.noise < 2e-3
