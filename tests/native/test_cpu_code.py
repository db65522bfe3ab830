"""The CPU kernel's machine code."""

import platform
import re
import shutil

import pytest
from support import run

from tadema_kernels import _native


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="x86-64")
@pytest.mark.parametrize(("name", "register"), [("run_avx2", "%ymm"), ("run_avx512", "%zmm")])
def test_a_vector_path_calls_none_of_the_portable_code(name, register):
    """Such a call gives the right values, several times more slowly."""
    listing = run("objdump", "--disassemble", "--no-show-raw-insn", _native.__file__)
    functions = re.findall(rf"<\w*{name}\w*>:\n(.*?)\n\n", listing, re.DOTALL)
    assert len(functions) == 4  # without an optimizer, and with each of the three
    for code in functions:
        assert register in code
        assert not re.findall(r"call .*<(\w*tadema[^>]*)>", code)
