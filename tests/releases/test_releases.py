"""Opens what earlier releases saved, and continues their runs."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from release_runs import (
    AFTER,
    BEFORE,
    CHECKPOINTED,
    DISTRIBUTED,
    PICKLED,
    RUNS,
    TANH,
    resume,
    sgd_on_16_bits,
    step_16_bits,
    wave,
)
from release_trainers import TRAINERS, callback_class
from support import assert_near, assert_same, oracle_update, to_numpy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import tadema
from tadema.schedules import Constant

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
RELEASES = ["0.1.0", "0.2.0"]


def saved_by_each_release(names):
    cases = [(r, n) for n in names for r in RELEASES[RELEASES.index(RUNS[n].since) :]]
    return pytest.mark.parametrize(("release", "name"), cases, indirect=["release"])


def load_pickle(path):
    return torch.load(path, weights_only=False, pickle_module=tadema.migrations)


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """The release's folder. A copy of its snapshots is in the current directory."""
    folder = Path(__file__).with_name(request.param)
    shutil.copytree(folder / "snapshots", tmp_path / "snapshots")
    monkeypatch.chdir(tmp_path)
    return folder


def results(release, name):
    return torch.load(release / "results.pt", weights_only=True)[name]


def assert_holds(actual, expected, tolerance):
    """`expected` is the same nest of dicts and lists, with lists of numbers for the tensors."""
    if isinstance(actual, torch.Tensor):
        return assert_near(actual, expected, tolerance)
    keys = range(len(actual)) if isinstance(actual, list) else actual.keys()
    assert len(actual) == len(expected)
    for key in keys:
        assert_holds(actual[key], expected[key], tolerance)


def assert_continued(run, parts, history, expected, tolerance=2e-6):
    """Compares with the release's own uninterrupted run, and with the oracle."""
    seen = run.observe(parts)
    assert_holds(seen, expected["continued"], tolerance)
    starts = expected["saved"]["averages"]
    for average, start, decay in zip(seen["averages"], starts, run.decays, strict=True):
        weights = [name for name in average if "running" not in name and "tracked" not in name]
        assert weights
        for name in weights:
            oracle = to_numpy(torch.tensor(start[name], dtype=torch.float64))
            for t, live in zip(AFTER, history, strict=True):
                oracle = oracle_update(oracle, to_numpy(live[name]), decay(t))
            assert_near(average[name], oracle, tolerance)


def assert_continues(release, name, parts):
    run, expected = RUNS[name], results(release, name)
    assert_holds(run.observe(parts), expected["saved"], 0)
    history = [run.step(parts, t) for t in AFTER]
    # A bf16 shadow is rounded at random, by up to 2^-7 of its value at each update.
    assert_continued(run, parts, history, expected, 0.02 if name == "bfloat16" else 2e-6)
    if name == "recorder":
        from tadema.posthoc import synthesize

        for member in parts["ema"]:
            synthesis = synthesize("snapshots", member.schedule, progress=False)
            assert synthesis.step == AFTER[-1]
            assert_near(
                synthesis.state_dict["0.weight"], to_numpy(member.shadows["0.weight"]), 1e-5
            )
        assert synthesize("snapshots", TANH, step=2, progress=False).step == 2


@saved_by_each_release(CHECKPOINTED)
def test_a_checkpoint(release, name):
    pytest.importorskip(RUNS[name].needs)
    parts = RUNS[name].start(seed=1)
    resume(parts, torch.load(release / "checkpoints" / f"{name}.pt", weights_only=True))
    assert_continues(release, name, parts)


@saved_by_each_release(PICKLED)
def test_a_whole_pickle(release, name):
    pytest.importorskip(RUNS[name].needs)
    parts = load_pickle(release / "pickles" / f"{name}.pt")
    if "optimizer" in parts and name != "attached":
        assert parts["optimizer"].ema is parts["ema"]
    assert_continues(release, name, parts)


def test_a_pickled_ema_keeps_its_options(release):
    parts = load_pickle(release / "pickles" / "trainable_only.pt")
    model, ema = parts["model"], parts["ema"]
    assert "2.weight" not in ema.shadows
    model.requires_grad_(True)
    ema.update()
    assert_same(ema.shadows["2.weight"], model[2].weight)
    live = model[0].weight.detach().clone()
    with ema.applied():
        assert_same(model[0].weight, ema.shadows["0.weight"])
    assert_same(model[0].weight, live)


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_a_distributed_checkpoint(release, name):
    parts = RUNS[name].start(seed=1)
    dcp.load(parts, checkpoint_id=release / "distributed" / name)
    assert_continues(release, name, parts)


@pytest.mark.parametrize("flattened", [False, True])
def test_a_distributed_checkpoint_of_an_sgd_on_16_bits(release, flattened):
    """It has no steps. Only torch's flattened form, which copies our dicts, must be told so."""
    model, optimizer = sgd_on_16_bits(seed=1)
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load(
        {"model": weights, "optimizer": state},
        checkpoint_id=release / "distributed" / "sgd_on_16_bits",
        planner=dcp.DefaultLoadPlanner(allow_partial_load=True) if flattened else None,
    )
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )
    for t in AFTER[:2]:
        step_16_bits(model, optimizer, t)
    start = sgd_on_16_bits(seed=0)[0]
    for (name, param), first in zip(model.named_parameters(), start.parameters(), strict=True):
        expected, buffer = first.detach().double(), 0
        for t in (*BEFORE, *AFTER[:2]):
            buffer = (0.5 if "weight" in name else 0) * buffer + wave(param, t)
            expected -= 0.125 * buffer
        torch.testing.assert_close(param.detach().double(), expected, rtol=0, atol=0.02)
        if "weight" in name:
            loaded = optimizer.state[param]["momentum_buffer"].float()
            torch.testing.assert_close(loaded, buffer, rtol=0, atol=0.02)


def test_a_snapshot_folder(release):
    posthoc = pytest.importorskip("tadema.posthoc")
    between = posthoc.synthesize(release / "snapshots", Constant(0.7), max_error=1, progress=False)
    assert_holds(between.state_dict, results(release, "synthesis"), 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainers_checkpoint(release, trainer):
    pytest.importorskip(trainer)
    run = RUNS["tanh"]
    model, callback = run.model(1), callback_class(trainer)(TANH)
    history = TRAINERS[trainer](model, callback, AFTER[-1], resume=release / trainer)
    assert_continued(run, {"model": model, "ema": callback.ema}, history, results(release, trainer))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_pickled_callback(release, trainer):
    pytest.importorskip(trainer)
    saved = load_pickle(release / "pickles" / f"{trainer}.pt")
    model, callback, unused = saved["model"], saved["callback"], saved["unused"]
    history = TRAINERS[trainer](model, callback, len(AFTER))
    parts = {"model": model, "ema": callback.ema}
    assert_continued(RUNS["tanh"], parts, history, results(release, f"pickled {trainer}"))
    TRAINERS[trainer](model, unused, 2)
    assert (unused.ema.step, unused.ema.schedule) == (2, TANH)
