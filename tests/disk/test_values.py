"""What is averaged, in what order and with what shares."""

from functools import partial

import pytest
import torch
from saved import assert_mean, average, saved, states
from support import FLOATS, assert_same, small_cnn
from torch import nn
from torch.nn.utils import parametrizations, prune

import tadema
from tadema import schedules
from tadema.__main__ import main
from tadema._disk import stored

safetensors = pytest.importorskip("safetensors.torch")
FORMATS = {
    "a-{}.pt": (torch.save, torch.load),
    "a-{}.safetensors": (safetensors.save_file, safetensors.load_file),
    # From torch 2.16 on, `weights_only` refuses this older format.
    "a-{}.pth": (
        partial(torch.save, _use_new_zipfile_serialization=False),
        partial(torch.load, weights_only=False),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_dtype_in_every_format(tmp_path, name):
    save, load = FORMATS[name]
    dtypes = [*FLOATS, torch.complex64, torch.int64, torch.bool, torch.uint8]
    dtypes += [torch.float8_e4m3fn] * name.endswith(("pt", "safetensors"))
    inputs = [
        {str(dtype): (9 * torch.rand(3, 50)).to(dtype) for dtype in dtypes}
        | {"scalar": torch.randn(()), "empty": torch.zeros(0, 2)}
        for _ in range(40)
    ]
    paths = saved(tmp_path, inputs, name, save)
    assert_mean(load(average(paths, tmp_path / name.format("mean"))), inputs)
    assert_mean(average(paths), inputs)


def test_inputs_of_different_precision(tmp_path, device):
    inputs = [{"w": torch.randn(99).to(dtype)} for dtype in FLOATS]
    assert_mean(average(saved(tmp_path, inputs)), [{"w": each["w"].cpu()} for each in inputs])


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_views_and_layouts_that_differ_between_files(tmp_path, monkeypatch, block):
    monkeypatch.setattr(stored, "BLOCK", block)

    def views():
        fused = torch.randn(5, 6)
        return {
            "even": fused[:, ::2],
            "odd": fused[:, 1::2],
            "row": fused[3],
            "transposed": torch.randn(4, 5).t(),
            "expanded": torch.randn(1, 3).expand(4, 3),
            "image": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        }

    plain = {name: tensor.clone().contiguous() for name, tensor in views().items()}
    for inputs in ([views(), plain, views()], [views(), plain]):
        paths = saved(tmp_path, inputs)
        assert_mean(torch.load(average(paths, tmp_path / "out.pt", overwrite=True)), inputs)
        assert_mean(average(paths), inputs)


def test_masks_and_frozen_weights_stay_exact(tmp_path):
    fixed = {"mask": torch.tensor([0, -torch.inf, torch.inf, torch.nan]), "frozen": torch.randn(99)}
    fixed["lowest"] = torch.full((9,), torch.finfo(torch.float16).min, dtype=torch.float16)
    assert_same(average(saved(tmp_path, [fixed] * 7), weights=range(1, 8)), fixed)


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_checkpoint_that_diverged_is_named(tmp_path, place, value):
    inputs = states()
    inputs[place]["4.bias"][1] = value
    paths = saved(tmp_path, inputs)
    with pytest.raises(ValueError, match=rf"'4.bias' has a NaN .* in {paths[place]} that"):
        average(paths)


def test_unit_vectors_masks_and_extra_state_come_from_the_last(tmp_path):
    layers = [nn.Linear(3, 3) for _ in range(3)]
    parametrizations.spectral_norm(layers[0])
    nn.utils.spectral_norm(layers[1])
    prune.identity(layers[2], "weight")
    inputs = states(model=nn.Sequential(*layers))
    extra = [{"0._extra_state": {"seen": i, "scale": torch.randn(2)}} for i in range(3)]
    result = average(saved(tmp_path, [a | b for a, b in zip(inputs, extra, strict=True)]))
    assert_same(result.pop("0._extra_state"), extra[-1]["0._extra_state"])
    exact = [name for name in result if name.endswith(("_u", "_v", "_mask"))]
    assert len(exact) == 5
    assert_mean(result, [each | {name: inputs[-1][name] for name in exact} for each in inputs])


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-{}.pt",
        "gpt2-{}-fp16.pt",
        "epoch=0-step={}-v1.ckpt",
        "epoch={}-loss=0.25.ckpt",
        "checkpoint-{}/resnet50.pt",
    ],
)
def test_last_goes_by_step_number(tmp_path, name):
    def save(state, path):
        path.parent.mkdir(exist_ok=True)
        torch.save(state, path)

    inputs = states(4)
    paths = sorted(saved(tmp_path, inputs, name, save))  # as a shell would: 500 comes last
    assert_mean(average(paths), inputs)
    assert_mean(average(paths, last=2, weights=[1, 3]), inputs[2:], [1, 3])
    assert_mean(average(tmp_path, last=3), inputs[1:])
    assert_mean(average(paths, weights=[1, 2, 0, 4]), inputs, [4, 1, 2, 0])


@pytest.mark.parametrize(
    "names",
    [
        "m-500 m-1.5k m-500k m-1M",
        "step500 step1k step2K",
        "epoch0_step900 epoch1_step100 epoch1_step900",
        "epoch3_500 epoch3_1000 epoch4_10",
        "epoch=0-step=4 epoch=0-step=4-v1 epoch=1-step=8",
        "model_500_acc71 model_1000_acc70 model_1500_acc9",
        "acc71_500 acc70_1000 acc9_1500",
        "0.91_500 0.35_1000",
        "model-500 model-1000-fp16",
    ],
)
def test_the_order_of_odd_names(tmp_path, names):
    paths = [tmp_path / f"{name}.pt" for name in names.split()]
    inputs = states(len(paths))
    list(map(torch.save, inputs, paths))
    for last in range(1, len(paths)):
        assert_mean(average(paths[::-1], last=last), inputs[-last:])


def test_a_series_is_sorted_beside_a_name_without_a_step(tmp_path):
    inputs, paths = states(), [tmp_path / f"{n}.ckpt" for n in ("epoch=9", "epoch=10", "last")]
    list(map(torch.save, inputs, paths))
    assert_mean(average(sorted(paths), schedule=schedules.Constant(0.75)), inputs, [9, 3, 4])


def test_a_pattern_stands_for_its_matches_from_the_oldest(tmp_path):
    inputs = states()
    saved(tmp_path, inputs)
    assert_mean(average(tmp_path / "step-*.pt", weights=torch.arange(1, 4)), inputs, [1, 2, 3])
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at .*\*\.ckpt"):
        average(tmp_path / "*.ckpt")
    with pytest.raises(TypeError, match="by its path, not as a dict"):
        average(inputs)


def test_a_decay_meant_for_single_steps_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"99\.8% to the oldest"):
        average(saved(tmp_path, states()), schedule=schedules.Constant(0.999))


def test_names_without_steps_keep_their_order(tmp_path):
    inputs, paths = states(), [tmp_path / name for name in ("c.pt", "a.pt", "last.pt")]
    list(map(torch.save, inputs, paths))
    assert_mean(average(paths), inputs)
    with pytest.raises(ValueError, match=r"step number.*last\.pt"):
        average(paths, last=2)
    with pytest.raises(ValueError, match="no series of numbered checkpoints"):
        average(tmp_path)


@pytest.mark.parametrize(
    "schedule",
    [schedules.Uniform(), schedules.Constant(0.7), schedules.PowerFunction(0.2), lambda t: 1 / t],
)
def test_a_schedule_gives_what_an_ema_would_hold(tmp_path, schedule):
    inputs, model = states(5), small_cnn()
    model.load_state_dict(inputs[0])
    ema = tadema.EMA(model, schedule, dtype=torch.float64)
    for state in inputs:
        model.load_state_dict(state)
        ema.update()
    result = average(saved(tmp_path, inputs), schedule=schedule)
    torch.testing.assert_close(result, ema.averaged_state_dict(), rtol=3e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "2 weights for 3 checkpoints"),
        ({"weights": [1, -1, 1]}, "a weight must be in"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1, 1], "schedule": schedules.Uniform()}, "either"),
        ({"schedule": 0.9}, r"Constant\(0.9\)"),
        ({"last": 4}, "more than the 3"),
        ({"key": "state_dict_ema"}, "no checkpoint has the key"),
        ({"last": 0}, "last must be"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        average(saved(tmp_path, states()), **options)


def test_the_command(tmp_path, capsys):
    inputs, output = states(), tmp_path / "new/mean.pt"
    paths = list(map(str, sorted(saved(tmp_path, inputs))))
    command = ["average", *paths, "-o", str(output)]
    assert main([*command, "--last", "2", "--schedule", "Constant", "decay=0.75"]) == 0
    assert_mean(torch.load(output), inputs[1:], [3, 1])
    said = capsys.readouterr()
    assert f"75.00%  {paths[0]}" in said.out
    assert "averaging: 100%" in said.err

    assert main([*command, "--quiet"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--quiet", "--overwrite", "--weights", "1", "2", "3"]) == 0
    assert_mean(torch.load(output), inputs, [3, 1, 2])
    assert capsys.readouterr().err == ""
    assert main([*command, "--schedule", "HalfLife"]) == 1
    assert "HalfLife steps=NUMBER" in capsys.readouterr().err
