"""Files as people save them, and files that must be refused."""

import argparse
import collections
import enum
import os
import pathlib
import sys
import zipfile

import numpy as np
import pytest
import torch
from saved import assert_mean, average, contents, copy_of, saved, states, trained
from support import assert_same, run_python, small_cnn
from torch import nn

from tadema._disk import mean

safetensors = pytest.importorskip("safetensors.torch")


class Settings(dict):
    class Mode(enum.Enum):
        TRAIN = 1

    class Inner:
        pass


def test_a_training_checkpoint_keeps_all_but_its_weights(tmp_path):
    model, critic = small_cnn(), nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    inputs, critics = states(), states(model=critic)
    settings = Settings(mode=Settings.Mode.TRAIN, inner=Settings.Inner(), tags={"a"})
    settings["self"] = settings

    def checkpoint(i):
        model(torch.randn(2, 3, 6, 6)).sum().backward()
        optimizer.step()
        return {
            "model": inputs[i],
            "critic": critics[i],
            "adam": optimizer.state_dict(),
            "args": argparse.Namespace(lr=i, data=pathlib.Path("data"), settings=settings),
            "best": np.float64(i),
            "seen": collections.deque([np.ones(2)]),
            "loss": torch.tensor(float(i)),
            "curve": torch.rand(i + 2),
            "rng": torch.get_rng_state(),
        }

    paths = [tmp_path / f"epoch{i}.pt" for i in range(3)]
    for i, path in enumerate(paths):
        torch.save(checkpoint(i), path, pickle_protocol=2 + i)
    for order in (paths, paths[:1]):
        output = average(order, tmp_path / "mean.pt", overwrite=True)
        result, last = (torch.load(path, weights_only=False) for path in (output, order[-1]))
        assert_mean(result["model"], inputs[: len(order)])
        assert_mean(result["critic"], critics[: len(order)])
        assert result["args"].lr == len(order) - 1
        assert result["args"].settings["mode"] is Settings.Mode.TRAIN
        assert_same(result["adam"]["state"], last["adam"]["state"])
        assert_same(*([each[key] for key in ("loss", "curve", "rng")] for each in (result, last)))
        with zipfile.ZipFile(output) as archive:
            assert archive.testzip() is None


def test_state_dicts_under_any_names(tmp_path):
    inputs, others = states(), states()
    nested = [{"G": inputs[i], "D": [others[i]], "fid": torch.tensor(1.0 * i)} for i in range(3)]
    paths = saved(tmp_path, nested)
    result = torch.load(average(paths, tmp_path / "both.pt"))
    assert_mean(result["G"], inputs)
    assert_mean(result["D"][0], others)
    assert result["fid"] == 2
    result = torch.load(average(paths, tmp_path / "one.pt", key="D.0"))
    assert_same(result["G"], inputs[-1])
    assert_mean(result["D"][0], others)
    with pytest.raises(ValueError, match=r"step-500.*key 'E', but under 'G'"):
        average(paths, key="E")


def test_a_sole_state_dict_is_the_models_under_any_name(tmp_path):
    inputs = states()
    logs = [{"train_losses": torch.rand(i + 2), "rng": torch.get_rng_state()} for i in range(3)]
    paths = saved(tmp_path, [{"net": inputs[i], **logs[i]} for i in range(3)])
    assert_mean(average(paths), inputs)
    result = torch.load(average(paths, tmp_path / "mean.pt"))
    assert_mean(result.pop("net"), inputs)
    assert_same(result, logs[-1])


def test_a_sole_dict_may_hold_training_state_too(tmp_path):
    inputs = states()
    nested = [{"app": {"net": each, "scaler": {"scale": torch.rand(2)}}} for each in inputs]
    result = torch.load(average(saved(tmp_path, nested), tmp_path / "mean.pt"))["app"]
    assert_mean(result["net"], inputs)
    assert_same(result["scaler"], nested[-1]["app"]["scaler"])


def test_a_file_is_not_written_under_a_folders_name(tmp_path):
    with pytest.raises(ValueError, match="names a folder"):
        average(saved(tmp_path, states()), f"{tmp_path}/mean/")


def test_a_state_dict_that_only_the_last_has(tmp_path):
    inputs = states(2)
    paths = saved(tmp_path, [inputs[0], {"model": inputs[1], "ema": states(1)[0]}])
    with pytest.warns(UserWarning, match="step-500.pt has no 'ema'"):
        assert_mean(torch.load(average(paths, tmp_path / "mean.pt"))["model"], inputs)


def test_a_module_that_was_saved_whole(tmp_path):
    model, inputs = small_cnn(), []
    model.register_buffer("cache", torch.ones(2), persistent=False)
    for i, _ in enumerate(trained(model)):
        inputs.append(copy_of(model))
        torch.save([model, model.state_dict(), {"model": model}][i], tmp_path / f"{i}.pt")
    output = average(tmp_path, tmp_path / "mean.pt")
    assert_mean(torch.load(output, weights_only=False)["model"].state_dict(), inputs)


def test_wrappers_add_prefixes(tmp_path):
    model = small_cnn()
    wrappers = [nn.DataParallel(model), torch.compile(model), nn.ModuleDict({"net": model}), model]
    for turn in range(len(wrappers)):
        inputs, order = [], wrappers[turn:] + wrappers[:turn]
        for i, _ in enumerate(trained(model, len(order))):
            torch.save(order[i].state_dict(), tmp_path / f"{i}.pt")
            inputs.append(copy_of(model))
        order[-1].load_state_dict(average(tmp_path))
        assert_mean(model.state_dict(), inputs)


@pytest.mark.parametrize("order", ["tied once twice", "once twice tied", "twice tied once"])
def test_a_tie_that_each_file_stores_in_its_own_way(tmp_path, order):
    weights = [torch.randn(3, 3) for _ in range(3)]
    inputs = [
        {"embed": w} | {"tied": {"head": w}, "once": {}, "twice": {"head": w.clone()}}[way]
        for w, way in zip(weights, order.split(), strict=True)
    ]
    paths = saved(tmp_path, inputs)
    for result in (torch.load(average(paths, tmp_path / "mean.pt")), average(paths)):
        assert_mean(result, [dict.fromkeys(inputs[-1], w) for w in weights])
        assert len({tensor.data_ptr() for tensor in result.values()}) == 1 + order.endswith("twice")


def test_the_suffix_of_the_output_can_change_the_format(tmp_path):
    inputs = states()
    paths = saved(tmp_path, [{"state_dict": each, "epoch": 1} for each in inputs])
    output = average(paths, tmp_path / "mean.safetensors")
    assert_mean(safetensors.load_file(output), inputs)
    assert_same(torch.load(average(output, tmp_path / "mean.pt")), safetensors.load_file(output))


def test_no_code_runs_from_a_file(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    inputs = states()
    paths = saved(tmp_path, [{"model": each, "hook": Call()} for each in inputs])
    assert_mean(average(paths), inputs)
    average(paths, tmp_path / "mean.pt")
    assert not (tmp_path / "ran").exists()
    torch.load(paths[0], weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("4.bias"), "lacks '4.bias'"),
        (lambda state: state.update(more=torch.ones(2)), "also has 'more'"),
        (lambda state: state.update({"4.bias": torch.ones(3)}), r"'4.bias' of shape \(3,\), not"),
        (lambda state: state.update({"4.bias": torch.ones(2).long()}), "'4.bias' of dtype"),
        (
            lambda state: state.update({"4.bias": torch.ones(2, device="meta")}),
            "'4.bias' as a meta",
        ),
        (lambda state: state.clear(), "no floating-point weights"),
    ],
)
def test_a_mismatch_names_the_file_and_the_tensor(tmp_path, change, message):
    inputs = states()
    change(inputs[1])
    paths = saved(tmp_path, inputs)
    with pytest.raises(ValueError, match=f"^{paths[1]} .*{message}"):
        average(paths, tmp_path / "mean.pt")
    assert set(tmp_path.iterdir()) == set(paths)


def test_quantized_weights_pass_only_if_they_are_frozen(tmp_path):
    frozen = {"qweight": torch.randint(99, (4, 4), dtype=torch.int32), "scales": torch.rand(4)}
    inputs = [frozen | {"adapter": torch.rand(3)} for _ in range(2)]
    assert_mean(average(saved(tmp_path, inputs)), inputs)
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(-1, 1)  # some are NaN as floats
    packed = {"weight": codes.view(torch.bfloat16), "weight.absmax": torch.rand(4)}
    assert_same(average(saved(tmp_path, [packed] * 2))["weight"].view(torch.int16), codes)
    inputs[0]["qweight"] = frozen["qweight"] + 1
    with pytest.raises(ValueError, match="'qweight' is quantized"):
        average(saved(tmp_path, inputs))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.save_file,
        lambda *a: torch.save(*a, _use_new_zipfile_serialization=False),
    ],
)
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, save):
    paths = saved(tmp_path, states(2, nn.Linear(2, 2)), save=save)
    whole = paths[0].read_bytes()
    for length in range(0, len(whole), 7):
        paths[0].write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"^{paths[0]} "):
            average(paths)


def folder_of(state, path):
    path.mkdir()
    (path / "config.json").write_text("{}")
    safetensors.save_file(state, path / "model.safetensors")


def test_no_input_is_overwritten(tmp_path):
    (tmp_path / "run").mkdir()
    folders = saved(tmp_path / "run", states(), "checkpoint-{}", folder_of)
    weights = folders[0] / "model.safetensors"
    (tmp_path / "soft").symlink_to(folders[1])
    (tmp_path / "hard.safetensors").hardlink_to(weights)
    outputs = [*folders, weights, folders[2] / "mean", folders[0] / ".." / folders[1].name]
    outputs += [tmp_path / name for name in ("run", "soft", "soft/mean", "hard.safetensors")]
    before = contents(tmp_path)
    for output in outputs:
        with pytest.raises(ValueError, match="would change the input"):
            average(folders, output, last=2, overwrite=True)
    assert contents(tmp_path) == before


def test_a_folder_is_replaced_only_if_nothing_else_is_in_it(tmp_path):
    inputs, output = states(), tmp_path / "mean"
    saved(tmp_path, inputs, "checkpoint-{}", folder_of)
    output.mkdir()
    average(tmp_path, output)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        average(tmp_path, output)
    average(tmp_path, output, last=2, overwrite=True)
    assert_mean(safetensors.load_file(output / "model.safetensors"), inputs[1:])
    (output / "notes.txt").touch()
    with pytest.raises(FileExistsError, match=r"would delete .*notes\.txt"):
        average(tmp_path, output, overwrite=True)


@pytest.mark.parametrize(("name", "save"), [("{}.pt", torch.save), ("step{}", folder_of)])
def test_an_interrupted_write_leaves_the_old_output(tmp_path, monkeypatch, name, save):
    paths, output = saved(tmp_path, states(), name, save), tmp_path / name.format("mean")
    average(paths[:2], output)
    before, update, calls = contents(tmp_path), mean.ema_update_, iter(range(9))

    def interrupted(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        update(*arguments, **options)

    monkeypatch.setattr(mean, "ema_update_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        average(paths, output, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("deleted", [False, True])
def test_a_run_that_replaces_a_checkpoint_meanwhile(tmp_path, monkeypatch, deleted):
    paths, update = saved(tmp_path, states()), mean.ema_update_

    def meddling(*arguments, **options):
        if deleted:
            paths[0].unlink(missing_ok=True)
        else:
            torch.save(small_cnn().state_dict(), tmp_path / "new")
            (tmp_path / "new").replace(paths[0])
        monkeypatch.setattr(mean, "ema_update_", update)

    monkeypatch.setattr(mean, "ema_update_", meddling)
    with pytest.raises(ValueError, match=f"^{paths[0]} (changed|can no longer be read)"):
        average(paths, tmp_path / "mean.pt")
    assert not (tmp_path / "mean.pt").exists()


PEAK = """
import re, sys
for name in ("safetensors", "tqdm"):
    sys.modules[name] = None
import tadema
def kib(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
tadema.average_checkpoints([sys.argv[1]] * 2)
before = kib("VmRSS")
tadema.average_checkpoints([sys.argv[2]] * 6, sys.argv[3])
print(kib("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_it_needs_only_torch_and_less_memory_than_one_tensor(tmp_path):
    paths = saved(tmp_path, [{"w": torch.ones(size, 1024)} for size in (64, 16 * 1024)])
    assert int(run_python("-c", PEAK, *paths, tmp_path / "mean.pt")) < 32 * 1024
