import copy

import pytest
import torch
from support import assert_near, assert_same, clones, fill, perturb, small_cnn
from torch import nn

import tadema
from tadema.schedules import Constant, Tanh
from tadema_kernels.backends import launchers

DECAYS = [0.99, Constant(0.25), Tanh(0.9, 2), Constant(1), Constant(0), lambda t: t / (t + 1)]


def shadows(averages):
    return [dict(average.shadows) for average in averages]


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16, "buffers": "copy"}, {"every": 2, "start_after": 2}]
)
def test_each_member_has_the_bits_of_a_single_ema(engine, options):
    model = small_cnn().append(nn.Linear(70, 70)).to(engine.device)
    group = tadema.EMAGroup(model, DECAYS, backend=engine.backend, **options)
    oracle = "foreach" if engine.backend == "foreach" else "reference"  # it has bits of its own
    singles = [tadema.EMA(model, decay, backend=oracle, **options) for decay in DECAYS]
    for seed in range(4 if engine.interpreted else 12):
        if seed == 3:
            model.to(memory_format=torch.channels_last)[4].double()
        perturb(model, seed)
        for average in (group, *singles):
            average.update()
    assert (len(group), group.step) == (6, seed + 1)
    singles[3].to(None)  # with a decay of 1 it never looked at the model again
    assert_same(shadows(group), shadows(singles))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_fused_optimizer_updates_a_group(engine, counting, scaled):
    model = nn.Linear(9, 9, device=engine.device)
    group = tadema.EMAGroup(model, DECAYS, backend=engine.backend)
    singles = [tadema.EMA(model, decay) for decay in DECAYS]
    optimizer = tadema.optim.Adam(model.parameters(), ema=group)
    model.weight.grad = torch.randn_like(model.weight)
    for overflow in (0, scaled, 0):
        optimizer.found_inf = engine.full(1, float(overflow))[0] if scaled else None
        optimizer.step()
        for single in [] if overflow else singles:
            single.update()
    assert [member.step for member in group] == [3 - scaled] * 6
    torch.testing.assert_close(shadows(group), shadows(singles))


def test_an_update_is_one_launch(monkeypatch):
    group = tadema.EMAGroup(small_cnn().parameters(), DECAYS)
    calls, launch = [], launchers.CpuLauncher.__call__
    monkeypatch.setattr(launchers.CpuLauncher, "__call__", lambda *a: calls.append(launch(*a)))
    group.update()
    assert len(calls) == 1


def test_members_evaluate_and_only_the_group_updates(device):
    model = fill(nn.Linear(2, 2), 0)
    group = tadema.EMAGroup(model, [Constant(0.9), Constant(0.5)])
    group[1].to("cpu")
    optimizer = torch.optim.SGD(fill(model, 1).parameters())
    group.attach(optimizer)
    optimizer.step()
    for member, expected in zip(group, (0.1, 0.5), strict=True):
        with member.applied():
            assert_near(model.weight, expected)
            with pytest.raises(RuntimeError, match="inside applied"):
                optimizer.step()
    assert [member.step for member in group] == [1, 1]
    duplicate = copy.deepcopy(group)
    for member in (group[0], duplicate[0]):
        with pytest.raises(RuntimeError, match="its EMAGroup"):
            member.update()


def test_a_checkpoint_loads_whole_or_not_at_all(tmp_path):
    model = small_cnn()
    group, resumed = (tadema.EMAGroup(model, d) for d in ([0.9, Constant(0.5)], [None, None]))
    perturb(model, 0)
    group.update()
    torch.save(group.state_dict(), tmp_path / "group.pt")
    saved = torch.load(tmp_path / "group.pt", weights_only=True)
    damaged, before = copy.deepcopy(saved), clones(resumed[0].shadows)
    del damaged["members"]["1"]["shadows"]["4.bias"]
    for target, state, message in (
        (resumed, damaged, r"lacks '4\.bias'"),
        (resumed, group[0].state_dict(), "no 'members'"),
        (resumed[0], saved, "an EMAGroup's checkpoint"),
        (tadema.EMAGroup(model, [0.9]), saved, "has 1 averages"),
    ):
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(state)
    assert_same(clones(resumed[0].shadows), before)
    resumed.load_state_dict(saved)
    for average in (group, resumed):
        average.update()
    assert_same(shadows(resumed), shadows(group))


@pytest.mark.parametrize(
    ("decays", "options", "message"),
    [
        ([], {}, "1 to 16"),
        ([0.9] * 17, {}, "1 to 16"),
        (0.9, {}, "must be a list"),
        ([0.9, 2], {}, "decay must be"),
        ([0.9], {"sync_every": 5}, "unexpected keyword argument .sync_every"),
    ],
)
def test_bad_arguments(decays, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tadema.EMAGroup(nn.Linear(1, 1), decays, **options)
