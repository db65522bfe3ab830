"""Every code block in the docs runs, and every link between them leads somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, run

MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = {str(p.relative_to(ROOT)): p for p in [*MANUAL, ROOT / "benchmarks/paper/README.md"]}
BLOCKS = {
    name: re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    for name, page in sorted(PAGES.items())
}
# test_install.py really installs. The targets of `make` take minutes, and one runs this test.
REHEARSE = f"""
make() {{ command make --dry-run -C "{ROOT}" "$@"; }}
pip() {{ [ "$*" = "install ." ]; }}
"""


@pytest.mark.parametrize("name", [name for name in BLOCKS if BLOCKS[name]])
def test_the_code_blocks_run(name, tmp_path, monkeypatch):
    """In one folder and in order, as a reader would run them, but each on its own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in BLOCKS[name]:
        if language == "python":
            exec(compile(code, name, "exec"), {"__name__": "docs"})
        else:
            assert language == "sh"
            run("bash", "-ec", REHEARSE + code, env={"PATH": path, "CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_manual_stays_short():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) < 12_000
    assert len(MANUAL[0].read_text("utf-8").splitlines()) < 100
