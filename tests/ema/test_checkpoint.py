import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_near, assert_same, clones, fill, perturb, run_python, small_cnn
from torch import nn

import tadema
from tadema.schedules import Adaptive, Constant, InversePower, Tanh

RESUME = """
import sys, torch, tadema
from support import perturb, small_cnn
runs = torch.load(sys.argv[1], weights_only=True, map_location="cpu")
for dtype, saved in runs.items():
    model = small_cnn()
    ema = tadema.EMA(model, dtype=getattr(torch, dtype))
    model.load_state_dict(saved["model"])
    ema.load_state_dict(saved["ema"])
    for seed in range(150, 300):
        perturb(model, seed)
        ema.update()
    runs[dtype] = ema.state_dict()
torch.save(runs, sys.argv[1])
"""


def test_a_run_resumed_in_a_new_process_repeats_bit_for_bit(tmp_path):
    halfway, finished = {}, {}
    for dtype in ("float32", "bfloat16", "float16"):
        model = small_cnn()
        options = {"every": 4, "start_after": 5, "sync_every": 40, "dtype": getattr(torch, dtype)}
        ema = tadema.EMA(model, Tanh(0.99, 30, 2), **options)
        for seed in range(300):
            if seed == 150:
                halfway[dtype] = copy.deepcopy(
                    {"model": model.state_dict(), "ema": ema.state_dict()}
                )
            perturb(model, seed)
            ema.update()
        finished[dtype] = ema.state_dict()
    torch.save(halfway, tmp_path / "run.pt")
    run_python("-c", RESUME, tmp_path / "run.pt", cwd=ROOT / "tests")
    for dtype, resumed in torch.load(tmp_path / "run.pt").items():
        assert_same(resumed.pop("shadows"), finished[dtype].pop("shadows"))
        assert resumed == finished[dtype]


@pytest.mark.parametrize(
    "schedule", [Tanh(np.float64(0.9), np.int64(5)), Adaptive(0.9), Constant(1), InversePower()]
)
def test_it_loads_safely_onto_the_emas_own_device_and_dtype(schedule, device, tmp_path):
    source = tadema.EMA(fill(nn.Linear(2, 2), 3), schedule, every=np.int64(2))
    torch.save(source.state_dict(), tmp_path / "ema.pt")
    ema = tadema.EMA(nn.Linear(2, 2), dtype=torch.float64)
    ema.load_state_dict(torch.load(tmp_path / "ema.pt", weights_only=True, map_location="cpu"))
    shadow = ema.shadows["weight"]
    assert (ema.schedule, shadow.dtype, shadow.device.type) == (schedule, torch.float64, device)
    assert_near(shadow, 3)


def test_format_version_1_as_first_released():
    """The file is never written again: every later release has to read it."""
    saved = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=True)
    model = nn.BatchNorm1d(2)
    ema = tadema.EMA(model)
    ema.load_state_dict(saved)
    assert (ema.step, ema.schedule) == (7, Tanh(0.99, 50, 4))
    assert [ema.state_dict()[key] for key in ("start_after", "every", "sync_every")] == [1, 2, 4]
    assert {name: shadow.tolist() for name, shadow in ema.shadows.items()} == {
        "weight": [1, 2],
        "bias": [3, 4],
        "running_mean": [5, 6],
        "running_var": [7, 8],
        "num_batches_tracked": 9,
    }


DAMAGE = {
    "lacks '4.bias'": lambda saved: saved["shadows"].pop("4.bias"),
    "has 'head'": lambda saved: saved["shadows"].update(head=torch.ones(1)),
    r"'4.bias' in the checkpoint has \(1,\)": lambda saved: saved["shadows"].update(
        {"4.bias": torch.ones(1)}
    ),
    "'4.bias' in the checkpoint is not a tensor": lambda saved: saved["shadows"].update(
        {"4.bias": [1, 2]}
    ),
    "incomplete: it lacks 'step'": lambda saved: saved.pop("step"),
    "schedule is incomplete: it lacks 'tau'": lambda saved: saved["schedule"].pop("tau"),
    "step must be from 0": lambda saved: saved.update(step=-1),
    "decay must be": lambda saved: saved["schedule"].update(decay=2),
    "unknown schedule": lambda saved: saved["schedule"].update(name="os.system"),
    "version 2, newer": lambda saved: saved.update(format_version=2),
    "not a checkpoint from": lambda saved: saved.pop("format_version"),
    "callable again": lambda saved: saved.update(schedule={"name": "custom"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_named_and_nothing_is_loaded(message):
    source, ema = tadema.EMA(small_cnn(), 0.5), tadema.EMA(small_cnn())
    source.update()
    saved, before = source.state_dict(), clones(ema.shadows)
    DAMAGE[message](saved)
    with pytest.raises((TypeError, ValueError), match=message):
        ema.load_state_dict(saved)
    assert (ema.step, ema.schedule) == (0, Tanh())
    assert_same(clones(ema.shadows), before)


def test_a_callable_is_supplied_again():
    model = fill(nn.Linear(1, 1), 0)
    source, ema = (tadema.EMA(model, lambda t: 1 / t) for _ in range(2))
    source.update()
    ema.load_state_dict(source.state_dict())
    ema.update(fill(model, 1))
    assert_near(ema.shadows["weight"], 0.5)


def test_loading_feeds_the_target():
    target = nn.BatchNorm1d(2)
    ema = tadema.EMA(nn.BatchNorm1d(2), Constant(0.9), target=target)
    ema.load_state_dict(tadema.EMA(fill(nn.BatchNorm1d(2), 3)).state_dict())
    assert_near(torch.cat([target.weight, target.running_mean]), 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_goes_its_own_way(duplicate):
    model, target = fill(small_cnn(), 0), small_cnn()
    ema = tadema.EMA(model, Constant(0.9), target=target)
    ema.update()
    model_copy, target_copy, ema_copy = duplicate((model, target, ema))
    fill(model_copy, 1)
    ema_copy.update()
    assert_near(target_copy[0].weight, 0.1)
    assert_near(ema.shadows["0.weight"], 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_unfrozen_parameter_is_saved_at_once_and_never_dropped(tmp_path):
    import torch.distributed.checkpoint as dcp

    def build():
        model = nn.Linear(2, 2)
        model.bias.requires_grad_(False)
        return model, tadema.EMA(model, trainable_only=True)

    model, ema = build()
    model.requires_grad_(True)
    assert list(ema.state_dict()["shadows"]) == ["weight", "bias"]
    dcp.save({"ema": ema}, checkpoint_id=tmp_path)
    resumed, state = build()[1], ema.state_dict()
    dcp.load({"ema": resumed}, checkpoint_id=tmp_path)
    assert_same(dict(resumed.shadows), dict(ema.shadows))
    del state["shadows"]["bias"]
    with pytest.raises(ValueError, match="has 1 of its 2 tensors"):
        build()[1].load_state_dict(state)
