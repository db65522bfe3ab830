import sys

import pytest
import torch
from runs import WIDTHS, advance, posthoc, recorder_for, synthesize
from support import assert_same, fill, run_python, small_cnn
from torch import nn

import tadema
from tadema import schedules
from tadema.schedules import Constant, PowerFunction, Tanh

TARGETS = [
    Tanh(),
    Tanh(0.98, 20),
    schedules.Adaptive(),
    Constant(0.99),
    schedules.InversePower(),
    schedules.HalfLife(50),
    schedules.Uniform(),
    schedules.BiasCorrected(0.99),
    PowerFunction(0.03),
    PowerFunction(0.2),
    lambda t: 0.97,
]


def flat(state):
    return torch.cat([t.flatten().double() for t in state.values() if t.is_floating_point()])


@pytest.mark.parametrize("options", [{}, {"start_after": 33, "every": 2}])
def test_against_averages_tracked_in_a_training_run(tmp_path, options):
    model = small_cnn()
    images, labels = torch.randn(256, 3, 6, 6), torch.randint(2, (256,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    recorder = recorder_for(model, tmp_path, 10, **options)
    direct = tadema.EMAGroup(model, TARGETS, dtype=torch.float64, **options)

    def train(model, _):
        batch = torch.randint(256, (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()

    advance(model, recorder, range(400), direct, change=train)
    for average in direct:
        result, right = synthesize(tmp_path, average.schedule), average.averaged_state_dict()
        small_cnn().load_state_dict(result.state_dict)
        nearest = min((flat(m.averaged_state_dict()) - flat(right)).norm() for m in recorder.group)
        assert (flat(result.state_dict) - flat(right)).norm() < 0.02 * nearest, average.schedule
        assert_same(result.state_dict["1.num_batches_tracked"], right["1.num_batches_tracked"])


@pytest.mark.parametrize("exponent", [0, 1, 4, 10, 30])
def test_the_closed_form_for_a_ramp(tmp_path, exponent):
    model = fill(nn.Linear(1, 1), 0)
    recorder = recorder_for(model, tmp_path, 20)
    # Each step holds the ramp's value at its middle, so the sum is the integral to second order.
    advance(model, recorder, range(1000), change=lambda m, i: fill(m, (i + 0.5) / 1000))
    result = synthesize(tmp_path, PowerFunction.from_exponent(exponent))
    exact = pytest.approx((exponent + 1) / (exponent + 2), abs=0.5 / 1000)  # half a step
    assert result.state_dict["weight"].item() == exact


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(4)
        self.wave = nn.Parameter(torch.randn(3, dtype=torch.complex128))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("empty", torch.zeros(0))
        self.note = {"epoch": 3}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.parametrize("options", [{}, {"buffers": "copy"}, {"include": "first"}])
def test_awkward_tensors(tmp_path, options, device):
    model = Awkward()
    recorder = recorder_for(model, tmp_path, 2, **options)
    direct = tadema.EMA(model, Constant(0.9), **options)
    advance(model, recorder, range(20), direct)
    state, right = synthesize(tmp_path, Constant(0.9)).state_dict, direct.averaged_state_dict()
    Awkward().load_state_dict(state)
    assert state.pop("_extra_state") == right.pop("_extra_state")
    torch.testing.assert_close(state, right, rtol=0, atol=1e-3, check_device=False)
    assert state["tied.weight"] is state["first.weight"]
    exact = ["normed.parametrizations.weight.0._u", "norm.num_batches_tracked"]
    for name in exact + ["norm.running_var"] * bool(options):
        assert_same(state[name], model.state_dict()[name])


@pytest.mark.parametrize("exclude", [["tied", "_extra_state"], lambda name: name[0] in "t_"])
def test_names_that_the_recorder_leaves_out(tmp_path, exclude):
    model = Awkward()
    group = tadema.EMAGroup(model, WIDTHS)
    advance(model, posthoc.Recorder(group, tmp_path, 2, exclude=exclude), range(10))
    right = group[0].averaged_state_dict()
    for name in ("first.weight", "tied.weight", "tied.bias", "_extra_state"):
        del right[name]
    assert_same(synthesize(tmp_path, WIDTHS[0]).state_dict, right)


@pytest.mark.parametrize(("exclude", "message"), [("wieght", "matches none"), ("*", "nothing")])
def test_a_mistaken_exclude(tmp_path, exclude, message):
    with pytest.raises(ValueError, match=message):
        posthoc.Recorder(tadema.EMAGroup(nn.Linear(1, 1), WIDTHS), tmp_path, exclude=exclude)


def test_a_state_dict_hook_that_rearranges_weights(tmp_path):
    def transpose(module, state, prefix, metadata):
        state["weight"] = state["weight"].t()

    model = nn.Linear(3, 3)
    model.register_state_dict_post_hook(transpose)
    direct = tadema.EMA(model, Constant(0.9))
    advance(model, recorder_for(model, tmp_path, 2), range(20), direct)
    state = synthesize(tmp_path, direct.schedule).state_dict
    torch.testing.assert_close(state, direct.averaged_state_dict(), rtol=0, atol=1e-3)


def test_a_parameter_that_thaws_and_one_that_freezes(tmp_path):
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    recorder = recorder_for(model, tmp_path, trainable_only=True)
    direct = tadema.EMA(model, schedules.Uniform(), trainable_only=True)

    def change(model, step):
        model.bias.requires_grad_(step >= 50)
        model.weight.data += 0.01 * (step < 20)
        model.bias.data += 0.01 * (step > 50)

    advance(model, recorder, range(200), direct, change=change)
    state = synthesize(tmp_path, direct.schedule).state_dict
    torch.testing.assert_close(state, direct.averaged_state_dict(), rtol=0, atol=1e-3)


def test_bf16_shadows_are_as_good_as_their_stated_noise(tmp_path):
    model = nn.Linear(64, 64).bfloat16()
    recorder = recorder_for(model, tmp_path, dtype=torch.bfloat16)
    direct = tadema.EMA(model, PowerFunction(0.15), dtype=torch.float64)
    advance(model, recorder, range(100), direct)
    result, right = synthesize(tmp_path, width=0.15), flat(direct.shadows)
    assert result.state_dict["weight"].dtype == torch.bfloat16
    assert (flat(result.state_dict) - right).norm() / right.norm() < result.noise < 0.02


def test_a_recorded_average_comes_back_exactly_at_an_earlier_step(tmp_path):
    model = small_cnn()
    recorder = recorder_for(model, tmp_path)
    advance(model, recorder, range(10))
    right = recorder.group[1].averaged_state_dict()
    advance(model, recorder, range(10))
    result = synthesize(tmp_path, WIDTHS[1], step=10)
    assert_same(result.state_dict, right)
    assert (result.step, result.error) == (10, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": Constant(0.1)}, r"cannot represent Constant.*fit error is \d"),
        ({"width": 0.07, "max_error": 1e-9}, "cannot represent"),
        ({"width": 0.07, "step": 30}, r"no snapshot of step 30; the nearest are of \[0, 50, 100\]"),
        ({"width": 0.07, "decay": 0.9}, "either"),
        ({}, "either"),
        ({"width": 0.5}, "width must be"),
    ],
)
def test_refusals(tmp_path, options, message):
    model = nn.Linear(1, 1)
    advance(model, recorder_for(model, tmp_path, 50), range(100))
    with pytest.raises((TypeError, ValueError), match=message):
        synthesize(tmp_path, **options)


def test_averages_that_are_still_equal_are_refused(tmp_path):
    model = nn.Linear(1, 1)
    advance(model, recorder_for(model, tmp_path, 1), [0])
    with pytest.raises(ValueError, match="do not differ"):
        synthesize(tmp_path, Constant(0.9))


PEAK = """
import re, sys
from tadema import posthoc
def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
posthoc.synthesize(sys.argv[1] + "/small", width=0.2, progress=False)
before = kib("VmRSS")
posthoc.synthesize(sys.argv[1] + "/large", width=0.2, progress=False)
print(kib("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_near_two_copies_of_the_model(tmp_path):
    for name, size in (("small", 4), ("large", 512)):
        model = nn.ModuleList(nn.Linear(size, size, bias=False) for _ in range(32))
        recorder = recorder_for(model, tmp_path / name, 2)
        advance(model, recorder, range(12), change=fill)
    assert int(run_python("-c", PEAK, tmp_path)) < 2.25 * 32 * 1024
