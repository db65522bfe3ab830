"""every="auto": a pass whenever the skipped weights reach 1%."""

import copy
import pickle

import numpy as np
import pytest
import torch
from support import assert_near, assert_same, clones, no_sync, oracle_tanh, perturb, to_numpy
from torch import nn

import tadema
from tadema import schedules


def oracle(decays, history, start, forced=lambda t: False):
    """The average after each update, and the updates that made a pass."""
    average, kept, averages, passes = start, 1.0, [], []
    for t, (decay, live) in enumerate(zip(decays, history, strict=True), 1):
        kept *= decay
        if 1 - kept >= 0.01 or forced(t):
            average, kept = kept * average + (1 - kept) * live, 1.0
            passes.append(t)
        averages.append(average)
    return averages, passes


def train(model, ema, steps):
    history = []
    for t in steps:
        perturb(model, t)
        history.append(to_numpy(model.weight))
        ema.update()
    return history


@pytest.mark.parametrize(
    ("schedule", "formula", "count"),
    [
        (schedules.Constant(0.999), lambda t: 0.999, 330 // 11),
        (schedules.Constant(0.9999), lambda t: 0.9999, 330 // 101),
        (schedules.Constant(0.9), lambda t: 0.9, 330),
        (schedules.Tanh(0.999, 10, 1), lambda t: oracle_tanh(t, 0.999, 10, 1), None),
        (lambda t: 1 - 0.3 / t, lambda t: 1 - 0.3 / t, None),
    ],
)
def test_it_follows_the_oracle_with_few_passes(schedule, formula, count):
    model = nn.Linear(5, 3)
    start, ema = to_numpy(model.weight), tadema.EMA(model, schedule, every="auto")
    history, seen = [], []
    for t in range(330):
        history += train(model, ema, [t])
        seen.append(to_numpy(ema.shadows["weight"]))
    expected, passes = oracle(map(formula, range(1, 331)), history, start)
    np.testing.assert_allclose(seen, expected, rtol=1e-5, atol=1e-6)
    moved = [t for t in range(1, 331) if (seen[t - 1] != [start, *seen][t - 1]).any()]
    assert moved == passes
    assert count in (None, len(passes))


def test_the_error_on_a_training_run_stays_near_one_per_cent_of_the_distance():
    model, teacher = nn.Linear(64, 16), nn.Linear(64, 16)
    ema = tadema.EMA(model, schedules.Constant(0.999), every="auto")
    optimizer = tadema.optim.AdamW(model.parameters(), 1e-3, ema=ema)
    exact, worst = to_numpy(model.weight), 0
    for t in range(1, 600):
        x = torch.randn(16, 64)
        optimizer.zero_grad()
        (model(x) - teacher(x).detach()).square().mean().backward()
        optimizer.step()
        live = to_numpy(model.weight)
        exact += 0.001 * (live - exact)
        error = np.linalg.norm(to_numpy(ema.shadows["weight"]) - exact)
        worst = max(worst, error / np.linalg.norm(live - exact)) if t > 100 else 0
    assert 0 < worst < 0.011


def reloaded(model, ema):
    fresh = tadema.EMA(model, ema.schedule, every="auto", dtype=ema.shadows["weight"].dtype)
    fresh.load_state_dict(copy.deepcopy(ema.state_dict()))
    return model, fresh


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("resume", [reloaded, lambda *both: pickle.loads(pickle.dumps(both))])
def test_a_run_saved_between_two_passes_resumes_bit_for_bit(dtype, resume):
    model = nn.Linear(5, 3)
    other = copy.deepcopy(model)
    whole, part = (
        tadema.EMA(m, schedules.Constant(0.999), every="auto", dtype=dtype) for m in (model, other)
    )
    train(model, whole, range(40))
    train(other, part, range(17))
    other, part = resume(other, part)
    train(other, part, range(17, 40))
    assert_same(dict(part.shadows), dict(whole.shadows))


def test_each_member_of_a_group_has_its_own_passes():
    model = nn.Linear(5, 3)
    start, decays = to_numpy(model.weight), [0.9, 0.997, 0.999]
    group = tadema.EMAGroup(model, map(schedules.Constant, decays), every="auto")
    history = train(model, group, range(30))
    for member, decay in zip(group, decays, strict=True):
        assert_near(member.shadows["weight"], oracle([decay] * 30, history, start)[0][-1])


def test_a_sync_forces_a_pass():
    model = nn.Linear(5, 3)
    start = to_numpy(model.weight)
    ema = tadema.EMA(model, schedules.Constant(0.999), every="auto", sync_every=15)
    history = train(model, ema, range(15))
    assert_near(model.weight, oracle([0.999] * 15, history, start, lambda t: t == 15)[0][-1])


def test_changing_every_between_passes_loses_no_weight():
    model = nn.Linear(5, 3)
    start = to_numpy(model.weight)
    ema = tadema.EMA(model, schedules.Constant(0.999), every="auto")
    train(model, ema, range(5))
    ema.every = 1
    (live,) = train(model, ema, [5])
    assert_near(ema.shadows["weight"], 0.999**6 * start + (1 - 0.999**6) * live)
    with pytest.raises(ValueError, match='whole number or "auto"'):
        ema.every = "often"


def resume_with(**settings):
    def change(ema, model):
        state, options = copy.deepcopy(ema.state_dict()), {"decay": ema.schedule} | settings
        fresh = tadema.EMA(model, **options)
        fresh.load_state_dict(state)
        return fresh

    return change


def assign(name, value):
    return lambda ema, model: setattr(ema, name, value) or ema


def continue_from_the_average(ema, model):
    ema.load_average(ema.averaged_state_dict(), step=ema.step)
    return ema


@pytest.mark.parametrize(
    ("every", "change", "kept"),
    [
        ("auto", assign("every", 1), 0.999**12),
        ("auto", assign("every", 4), 0.999**12),
        (4, assign("every", 3), 0.999**12),
        (1, assign("every", 4), 0.999**12),
        (4, assign("decay", 0.99), 0.999**6 * 0.99**6),
        (4, assign("start_after", 4), 0.999**12),
        (4, assign("step", 2), 0.999**12),
        (12, assign("step", 18), 0.999**12),
        (3, assign("step", 7), 0.999**11),
        ("auto", assign("step", 6), 0.999**11),
        (4, lambda ema, model: ema.update(decay=0.9) or ema, 0.999**11 * 0.9),
        (4, resume_with(every=3), 0.999**12),
        (1, resume_with(every=4), 0.999**12),
        (4, resume_with(decay=schedules.Constant(0.99)), 0.999**6 * 0.99**6),
        (4, continue_from_the_average, 0.999**10),
    ],
)
def test_a_change_between_passes_counts_each_weight_once(counting, device, every, change, kept):
    """The average goes from 1 towards a model of 0, so it is the product of the applied decays."""
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.ones_(model.weight)
    ema = tadema.EMA(model, schedules.Constant(0.999), every=every)
    nn.init.zeros_(model.weight)
    for t in range(12):
        ema = change(ema, model) if t == 6 else ema
        for found_inf in 1.0, 0.0:
            ema._engine.update(torch.tensor(found_inf))
    assert ema.shadows["weight"].item() == pytest.approx(kept, 1e-12)


@pytest.mark.gpu
def test_a_graph_applies_the_weight_that_waits_in_a_checkpoint():
    model = nn.Linear(1, 1, bias=False, device="cuda", dtype=torch.float64)
    nn.init.ones_(model.weight)
    ema = tadema.EMA(model, schedules.Constant(0.999), every="auto")
    nn.init.zeros_(model.weight)
    for _ in range(6):
        ema.update()
    ema.every = 4
    saved = copy.deepcopy(ema.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ema.update()
    for _ in range(2):
        for _ in range(6):
            graph.replay()
        assert ema.shadows["weight"].item() == pytest.approx(0.999**12, 1e-12)
        ema.load_state_dict(saved)
        ema.step = 2


def test_steps_that_a_scaler_skips_do_not_count(counting, device):
    model = nn.Linear(5, 3)
    start = to_numpy(model.weight)
    ema = tadema.EMA(model, schedules.Constant(0.999), every="auto")
    optimizer = tadema.optim.SGD(model.parameters(), 0.1, fused=True, ema=ema)
    history, flags = [], torch.tensor([0.0, 1.0])
    for t in range(50):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.grad_scale, optimizer.found_inf = flags[1], flags[int(t % 7 == 3)]
        if t in (0, 21):  # the count is read once for a window of decays
            optimizer.step()
        else:
            with no_sync():
                optimizer.step()
        history += [to_numpy(model.weight)] * (t % 7 != 3)
        if t == 20:
            ema.load_state_dict({**(state := ema.state_dict()), "shadows": clones(ema.shadows)})
            assert state["schedule"]["skipped_weight"] == pytest.approx(1 - 0.999**7)
    assert ema.step == len(history)
    assert_near(ema.shadows["weight"], oracle([0.999] * ema.step, history, start)[0][-1])


@pytest.mark.gpu
def test_a_cuda_graph_is_refused():
    ema = tadema.EMA(nn.Linear(5, 3).cuda(), every="auto")
    ema.update()
    with pytest.raises(RuntimeError, match="give every a number"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            ema.update()
