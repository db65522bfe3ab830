import re

import pytest
from support import ROOT, run_python

import tadema.__main__ as command
import tadema_kernels as tk


def test_importing_and_updating_on_the_cpu_leave_cuda_and_triton_alone():
    code = (
        "import sys, torch, tadema; tadema.EMA(torch.nn.Linear(2, 2)).update();"
        "print(torch.cuda.is_initialized(), *(m in sys.modules for m in ('triton', 'sympy')))"
    )
    assert run_python("-c", code).split() == ["False"] * 3


def test_the_command_reports_every_back_end():
    rows = dict(re.findall(r"^(\w+) +(ok|missing) ", run_python("-m", "tadema"), re.MULTILINE))
    assert list(rows) == ["cpu", "cuda", "triton", "foreach", "reference"]
    assert [name for name in rows if rows[name] == "ok"] == tk.available_backends()


def test_the_command_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(command, "ema_update_", lambda *args, **kwargs: None)
    assert not command.report()
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_learns():
    output = run_python(ROOT / "examples/digits.py", "--epochs", 4)
    assert float(re.search(r"averaged accuracy +([\d.]+)%", output)[1]) > 90
    assert re.search(r"back end +(cpu|cuda|triton)", output)
