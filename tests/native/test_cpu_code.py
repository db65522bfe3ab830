"""The CPU kernel's machine code."""

import platform
import re
import shutil

import pytest
from support import run

from tadema_kernels import _native


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="x86-64")
@pytest.mark.parametrize(("name", "register"), [("Avx2Path", "%ymm"), ("Avx512Path", "%zmm")])
def test_a_vector_path_calls_none_of_the_portable_code(name, register):
    """Such a call gives the right values, several times more slowly."""
    listing = run("objdump", "--disassemble", "--no-show-raw-insn", _native.__file__)
    functions = re.findall(rf"<(\w*{name}[\w.]*)>:\n(.*?)\n\n", listing, re.DOTALL)
    # The averages, the three optimizers, and the walk without one, which has no loop of its own.
    assert len(functions) == 5
    for symbol, code in functions:
        if "NoRule" not in symbol:
            assert re.search(rf"vmulps .*{register}", code)
            assert re.search(rf"vcvtph2ps .*{register}", code)
            assert re.search(rf"vcvtps2ph .*{register}", code)
        assert all(name in callee for callee in re.findall(r"call .*<(\w*tadema[^>]*)>", code))
