import copy
from pathlib import Path

import pytest
import torch
from runs import WIDTHS, advance, posthoc, recorder_for, synthesize
from support import assert_same, run_python
from torch import nn

import tadema
from tadema.posthoc import snapshot


def checkpoint(model, recorder):
    return copy.deepcopy((model.state_dict(), recorder.state_dict()))


def resume(folder, saved, interval=5):
    model = nn.Linear(3, 3)
    recorder = recorder_for(model, folder, interval)
    model.load_state_dict(saved[0])
    recorder.load_state_dict(saved[1])
    return model, recorder


def average(source):
    return synthesize(source, width=0.13).state_dict


def test_going_back_and_forth_between_checkpoints(tmp_path):
    model = nn.Linear(3, 3)
    straight = copy.deepcopy(model)
    advance(straight, recorder_for(straight, tmp_path / "straight"), range(60))
    folder = tmp_path / "resumed"
    recorder = recorder_for(model, folder)
    advance(model, recorder, range(22))
    early = checkpoint(model, recorder)
    advance(model, recorder, range(22, 43))
    late = checkpoint(model, recorder)
    advance(model, recorder, range(100, 140))  # lost in a crash
    abandoned = recorder.save()
    before = average(folder)

    detour = resume(folder, early, interval=3)
    assert_same(average(folder), before)
    advance(*detour, range(200, 214))
    assert synthesize(folder, width=0.13).step == 36

    advance(*resume(folder, late), range(43, 60))
    assert_same(average(folder), average(tmp_path / "straight"))
    assert_same(average(abandoned), before)
    assert len(list(folder.glob("*step-000000000*"))) == 1


def test_a_new_run_in_a_used_folder_neither_mixes_nor_destroys(tmp_path):
    old, new = nn.Linear(3, 3), nn.Linear(3, 3)
    recorder = recorder_for(old, tmp_path / "used")
    advance(old, recorder, range(40))
    before = average(tmp_path / "used")
    for folder in ("used", "clean"):
        model = copy.deepcopy(new)
        advance(model, recorder_for(model, tmp_path / folder), range(30))
    assert_same(average(tmp_path / "used"), average(tmp_path / "clean"))
    assert_same(average(recorder.save()), before)


def test_automatic_passes_are_refused(tmp_path):
    model = nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r'every="auto".*use a whole number'):
        recorder_for(model, tmp_path / "run", every="auto")
    assert not (tmp_path / "run").exists()
    recorder = recorder_for(model, tmp_path)
    recorder.group.every = "auto"
    with pytest.raises(RuntimeError, match="was changed while"):
        advance(model, recorder, [0])


@pytest.mark.parametrize("steps", [2, 4])  # between snapshots, and at one
def test_a_decay_for_one_update_is_refused(tmp_path, steps):
    model = nn.Linear(3, 3)
    recorder = recorder_for(model, tmp_path)
    advance(model, recorder, range(steps))
    recorder.group.update(decay=0.5)
    for call in (recorder.record, recorder.save, recorder.state_dict):
        with pytest.raises(RuntimeError, match=f"update {steps + 1} did not take its decay"):
            call()


@pytest.mark.parametrize("kept_on", ["cpu", None])
def test_background_updates_give_the_same_snapshots(tmp_path, device, kept_on):
    start = nn.Linear(64, 64)
    for background in (False, True):
        model = copy.deepcopy(start)
        options = {"device": kept_on, "background": background, "exclude": "bias"}
        advance(model, recorder_for(model, tmp_path / str(background), **options), range(20))
    assert_same(average(tmp_path / "True"), average(tmp_path / "False"))


def test_an_interrupted_write_loses_nothing(tmp_path, monkeypatch):
    model = nn.Linear(3, 3)
    recorder = recorder_for(model, tmp_path)
    advance(model, recorder, range(34))
    before, saved = average(tmp_path), checkpoint(model, recorder)

    def half(tensors, path, metadata):
        path.write_bytes(b"half")
        assert_same(average(tmp_path), before)  # the folder as a kill would leave it
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "save_safetensors", half)
        with pytest.raises(OSError, match="disk is full"):
            advance(model, recorder, [34])
    (tmp_path / "run-001-ab-step-000000035.safetensors.partial").touch()
    advance(*resume(tmp_path, saved), [34])
    assert synthesize(tmp_path, width=0.13).step == 35
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors"}


def test_a_run_that_the_recorder_cannot_vouch_for_is_refused(tmp_path):
    model = nn.Linear(3, 3)
    recorder = recorder_for(model, tmp_path)
    advance(model, recorder, range(7))
    with pytest.raises(RuntimeError, match="not which of them led to step 7"):
        posthoc.Recorder(recorder.group, tmp_path).record()
    with pytest.raises(ValueError, match="does not list its 'snapshots'"):
        recorder.load_state_dict(recorder.group.state_dict())
    other = recorder_for(model, tmp_path)
    other.group.load_state_dict(recorder.group.state_dict())
    with pytest.raises(RuntimeError, match="from step 0 to 7 unseen"):
        other.record()
    recorder.group[0].schedule = 0.9
    with pytest.raises(RuntimeError, match="was changed"):
        recorder.record()


@pytest.mark.parametrize(
    ("decays", "interval", "message"),
    [([0.9, 0.9], 1, "two different"), ([0.9, abs], 1, "callable"), (WIDTHS, 0, "interval")],
)
def test_bad_arguments_leave_no_folder(tmp_path, decays, interval, message):
    with pytest.raises(ValueError, match=message):
        posthoc.Recorder(tadema.EMAGroup([torch.ones(1)], decays), tmp_path / "new", interval)
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks(tmp_path):
    assert "both agree" in run_python(Path(__file__).with_name("record_on_two_ranks.py"), tmp_path)
