"""Each example runs, and prints a loss that shows learning."""

import re
import runpy

import pytest
from support import ROOT


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("example", "library"),
    [
        ("with_lightning", "lightning"),
        ("with_transformers", "transformers"),
        ("with_accelerate", "accelerate"),
        ("teacher", "torch"),
    ],
)
def test_an_example_learns(example, library, tmp_path, monkeypatch, capsys):
    pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / f"examples/{example}.py"), run_name="__main__")
    before, after = re.search(r"loss ([\d.]+) -> ([\d.]+)", capsys.readouterr().out).groups()
    assert float(after) < float(before) / 2


@pytest.mark.filterwarnings("ignore")
def test_the_lora_example_resumes_and_saves_the_averaged_adapter(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    sizes = ["--steps=6", "--batch=1", "--validation=1"]
    monkeypatch.setattr("sys.argv", ["lora.py", f"--output={tmp_path}", *sizes])
    runpy.run_path(str(ROOT / "examples/lora.py"), run_name="__main__")
    output = capsys.readouterr().out
    losses = dict(re.findall(r"  (live|averaged|reloaded) ([\d.]+)", output))
    assert "after 6 steps" in output
    assert losses["reloaded"] == losses["averaged"] != losses["live"]
