"""The demo trains on its real images through each GPU back end."""

import re
import runpy

import pytest
import torch
from support import ROOT, assert_same

from tadema_kernels.backends import launchers

MODULES = {"cuda": "tadema_kernels._cuda", "triton": "tadema_kernels.backends.triton"}
EPOCHS, BATCHES = 2, 43


@pytest.mark.gpu
def test_the_demo_learns_the_same_average_through_cuda_and_triton(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    launched, launch = [], launchers.GpuLauncher.__call__

    def record(launcher, *arguments):
        launched.append(launcher.module.__name__)
        launch(launcher, *arguments)

    monkeypatch.setattr(launchers.GpuLauncher, "__call__", record)
    for backend, module in MODULES.items():
        options = [f"--epochs={EPOCHS}", f"--backend={backend}", f"--save={tmp_path / backend}"]
        monkeypatch.setattr("sys.argv", ["digits.py", *options])
        launched.clear()
        runpy.run_path(str(ROOT / "examples/digits.py"), run_name="__main__")
        output = capsys.readouterr().out
        assert re.search(rf"back end +{backend}\n", output)
        assert launched.count(module) >= EPOCHS * BATCHES
        assert float(re.search(r"averaged accuracy +([\d.]+)%", output)[1]) > 90
    assert_same(*(torch.load(tmp_path / backend) for backend in MODULES))
