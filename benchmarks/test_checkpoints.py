"""Five GPT-2 checkpoints averaged beside timm's way. The inputs are in the page cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

JOB = Path(__file__).with_name("checkpoint_job.py")
FORMATS = {".safetensors": (save_file, load_file), ".pt": (torch.save, torch.load)}
COUNT = 5


@pytest.fixture(scope="module")
def gpt2():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.GPT2Model(transformers.GPT2Config())
    return {name: torch.rand(tensor.shape) for name, tensor in model.state_dict().items()}


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest would keep its own, at 3.5 GB
        yield Path(name)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("suffix", FORMATS)
def test_five_gpt2_checkpoints(benchmark, record, device, gpt2, folder, suffix):
    if device != "cpu":
        pytest.skip("files are averaged on the CPU")
    save, load = FORMATS[suffix]
    paths = [folder / f"step-{i}{suffix}" for i in range(COUNT)]
    for path in paths:
        save({name: tensor.add_(0.01) for name, tensor in gpt2.items()}, path)
    os.sync()

    def run(way):
        command = [sys.executable, JOB, way, folder / f"{way}{suffix}", *paths]
        return list(map(float, subprocess.check_output(command).split()))

    returned, flushed, their_bytes = run("timm")
    _, seconds, our_bytes = benchmark.pedantic(run, ["tadema"], rounds=1)
    ours, theirs = (load(folder / f"{way}{suffix}") for way in ("tadema", "timm"))
    assert all(torch.allclose(ours[name], theirs[name], rtol=2e-7, atol=0) for name in gpt2)
    row = {
        "format": suffix,
        "tadema, s": round(seconds, 2),
        "timm's way, s": round(returned, 2),
        "lead": round(returned / seconds, 2),
        "lead if it also waits for the disk": round(flushed / seconds, 2),
        "tadema, added MB": round(our_bytes / 1e6),
        "timm's way, added MB": round(their_bytes / 1e6),
    }
    record("Five GPT-2 checkpoints (targets: a lead of 2, a third of the memory)", row)
