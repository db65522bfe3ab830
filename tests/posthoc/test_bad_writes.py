"""Damaged snapshots, outputs that are inputs, and writes that fail or are killed."""

import errno
import os
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from runs import advance, recorder_for, synthesize
from support import assert_same
from torch import nn

from tadema.__main__ import main

resource = pytest.importorskip("resource")


@pytest.fixture
def run(tmp_path):
    model = nn.Linear(3, 3)
    recorder = recorder_for(model, tmp_path / "run")
    advance(model, recorder, range(20))
    return model, recorder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(source, output):
    return main(["synthesize", str(source), str(output), "--width", "0.1", "--quiet"])


def test_damage_to_any_byte_is_refused_by_name(run):
    from tadema.posthoc import snapshot

    path = run[1].save()
    good = path.read_bytes()
    for i in range(len(good)):
        path.write_bytes(good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :])
        with pytest.raises(ValueError, match=path.name):
            snapshot.read(path)


@pytest.mark.parametrize("which", [0, 2, -1])
def test_a_zeroed_tail_is_refused_in_any_snapshot(run, which):
    path = sorted(run[1].folder.iterdir())[which]
    path.write_bytes(path.read_bytes()[:-32] + bytes(32))
    with pytest.raises(ValueError, match=f"{path.name}.*damaged"):
        synthesize(run[1].folder, width=0.1)


def test_no_snapshot_is_overwritten(run, tmp_path, capsys):
    folder = run[1].folder
    first, *_, last = sorted(folder.iterdir())
    shutil.copy(first, tmp_path / "copy.safetensors")
    (tmp_path / "cut.pt").write_bytes(first.read_bytes()[:-9])
    (tmp_path / "soft.pt").symlink_to(last)
    (tmp_path / "hard.pt").hardlink_to(last)
    (tmp_path / "linked").symlink_to(folder)
    os.mkfifo(tmp_path / "pipe")
    outputs = [first, last, folder, folder / ".." / "run" / first.name]
    outputs += [tmp_path / "linked" / last.name, folder / "run-009-ab-step-000000001.safetensors"]
    outputs += [tmp_path / n for n in ("copy.safetensors", "cut.pt", "soft.pt", "hard.pt", "pipe")]
    before, result = contents(tmp_path), synthesize(last, width=0.1)
    for output in outputs:
        assert command(last, output) == 1
        assert f"the output {output} is" in capsys.readouterr().err
        with pytest.raises(ValueError, match="the output"):
            result.save(output)
    assert contents(tmp_path) == before
    assert [command(last, folder / "average.safetensors") for _ in range(2)] == [0, 0]


@contextmanager
def files_of_at_most(size):
    """Writes then fail part of the way through, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_write_that_fails_is_a_message_and_changes_nothing(tmp_path, capsys, name):
    model = nn.Linear(100, 100)
    recorder = recorder_for(model, tmp_path)
    advance(model, recorder, range(6))
    (tmp_path / name).write_bytes(b"an earlier result")
    before = contents(tmp_path)
    with files_of_at_most(20_000):
        code = command(tmp_path, tmp_path / name)
        with pytest.raises(OSError, match=r"could not write .*step-000000006"):
            recorder.save()
    message = capsys.readouterr().err
    assert code == 1
    assert f"could not write {tmp_path / name}" in message
    assert os.strerror(errno.EFBIG) in message
    assert contents(tmp_path) == before
    assert synthesize(recorder.save(), width=0.1).step == 6


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("writer", ["recorder", "command"])
def test_what_a_killed_write_left_is_cleared_by_the_next(run, writer):
    model, recorder = run
    advance(model, recorder, [20])
    result, folder = synthesize(recorder.folder, width=0.1), recorder.folder
    write = recorder.save if writer == "recorder" else lambda: result.save(folder / "a.safetensors")
    before = contents(folder)
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # it now kills
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with files_of_at_most(50):
                write()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert len(contents(folder)) > len(before)
    write()
    assert len(contents(folder)) == len(before) + 1


def test_a_write_in_progress_is_not_cleared(run):
    from tadema._disk.files import atomically

    model, recorder = run
    with atomically(recorder.folder / "slow.pt") as partial:
        torch.save(1, partial)
        advance(model, recorder, range(5))
    assert torch.load(recorder.folder / "slow.pt") == 1


def test_save_always_gives_a_file(run, tmp_path):
    model, recorder = run
    moved = recorder_for(model, tmp_path / "new")
    moved.load_state_dict(recorder.state_dict())
    expected = recorder.group[1].averaged_state_dict()
    assert_same(synthesize(moved.save(), width=0.1).state_dict, expected)
    shutil.rmtree(moved.folder)
    assert_same(synthesize(moved.save(), width=0.1).state_dict, expected)


def test_a_reset_before_training_retires_the_first_snapshot(tmp_path):
    model = nn.Linear(3, 3)
    recorder = recorder_for(model, tmp_path)
    first = recorder.save()
    nn.init.ones_(model.weight)  # as when pretrained weights are loaded late
    recorder.group.reset()
    advance(model, recorder, range(5))
    assert not first.exists()
    assert synthesize(tmp_path, width=0.1).step == 5
