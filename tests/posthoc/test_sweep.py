import math
import weakref

import pytest
import torch
from runs import advance, posthoc, recorder_for, synthesize
from support import assert_same, fill
from torch import nn

from tadema.schedules import Constant, PowerFunction, Tanh, Uniform


@pytest.fixture(scope="module")
def ramp(tmp_path_factory):
    """The weight rises evenly from 0 to 1, so a wider average is a lower one."""
    folder, model = tmp_path_factory.mktemp("ramp"), fill(nn.Linear(1, 1), 0)
    recorder = recorder_for(model, folder, 20)
    advance(model, recorder, range(200), change=lambda m, i: fill(m, (i + 0.5) / 200))
    return folder


def weight(state):
    return state["weight"]


def sweep(*arguments, **options):
    return posthoc.sweep(*arguments, progress=False, **options)


def test_it_finds_the_width_that_the_closed_form_gives(ramp, capsys):
    exponent = PowerFunction(0.15).exponent
    result = posthoc.sweep(ramp, lambda state: abs(weight(state) - (exponent + 1) / (exponent + 2)))
    assert result.best.schedule == PowerFunction(0.15)
    assert result.score == min(row.score for row in result.table if row.score is not None) < 0.003
    assert_same(result.best.state_dict, synthesize(ramp, width=0.15).state_dict)
    assert "sweeping: 100%" in capsys.readouterr().err

    lines = str(result).splitlines()[1:]
    assert len(lines) == len(result.table) == 10
    assert [line.split()[0] for line in lines if "best" in line] == ["PowerFunction(width=0.15)"]
    assert result.table[0].score is None
    assert result.table[0].error > 0.05
    assert "skipped" in lines[0]


def test_given_schedules_at_an_earlier_step_where_higher_is_better(ramp):
    decays = [Constant(0.98), 0.999, Constant(0.99)]
    result = sweep(ramp, weight, decays, higher_is_better=True, step=100, max_error=0.5)
    assert (result.best.schedule, result.best.step) == (Tanh(0.999), 100)
    expected = [synthesize(ramp, decay, step=100, max_error=0.5).state_dict for decay in decays]
    assert [row.score for row in result.table] == [weight(state).item() for state in expected]


def test_one_synthesis_is_alive_at_a_time(ramp, monkeypatch):
    from tadema.posthoc import synthesis

    made, combine = [], synthesis.combine

    def counted(*arguments):
        assert not any(tensor() is not None for tensor in made)
        state = combine(*arguments)
        made.append(weakref.ref(state["weight"]))
        return state

    monkeypatch.setattr(synthesis, "combine", counted)
    result = sweep(ramp, lambda state: weight(state).neg_().item(), widths=[0.05, 0.07, 0.1])
    assert len(made) == 4
    assert weight(result.best.state_dict) == -result.score  # what `evaluate` did to it is gone


def test_nan_is_never_best(ramp):
    for higher in (False, True):
        scores = iter([math.nan, 1, 2])
        widths = torch.tensor([0.05, 0.07, 0.1]).numpy()
        result = sweep(ramp, lambda _, s=scores: next(s), widths=widths, higher_is_better=higher)
        assert result.score == 1 + higher


@pytest.mark.parametrize(
    ("decays", "words"), [(None, ["width", "best: 0.25"]), ([Uniform(), 0.99], ["Uniform()"])]
)
def test_the_plot(ramp, tmp_path, decays, words):
    pytest.importorskip("matplotlib")
    sweep(ramp, weight, decays, max_error=0.5).plot(tmp_path / "sweep.svg")
    drawn = (tmp_path / "sweep.svg").read_text()
    assert all(f"<!-- {word} -->" in drawn for word in [*words, "Averages at step 200"])


@pytest.mark.parametrize(
    ("evaluate", "options", "message"),
    [
        (weight, {"widths": [0.001, 0.005]}, r"cannot represent PowerFunction\(width=0.005"),
        (weight, {"widths": []}, "nothing to sweep"),
        (weight, {"widths": 0.1}, "takes a list"),
        (weight, {"widths": [0.1], "decays": [0.9]}, "either"),
        (None, {}, "must be a function"),
        (lambda state: None, {}, "one number, not None"),
        (lambda state: torch.ones(2), {}, "one number"),
        (lambda state: math.nan, {}, "NaN for every"),
    ],
)
def test_refusals(ramp, evaluate, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(ramp, evaluate, **options)
