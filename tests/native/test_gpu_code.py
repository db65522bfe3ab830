"""The compiled GPU kernels use 128-bit accesses and spill no registers. No GPU is needed."""

import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import run, run_python

pytestmark = [
    pytest.mark.parametrize("arch", [80, 90, 100, 120]),
    pytest.mark.skipif(not find_spec("triton"), reason="cuobjdump comes with Triton"),
]


def cuobjdump(*arguments):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    return run(tools / "cuobjdump", *arguments, env={"PATH": f"{tools}:{os.environ['PATH']}"})


def assert_wide_and_unspilled(*target, loads, stores):
    usage, code = cuobjdump("-res-usage", *target), cuobjdump("-sass", *target)
    assert set(re.findall(r"(?:STACK|LOCAL):(\d+)", usage)) == {"0"}, usage
    assert not re.search(r"\b(LDL|STL)\b", code)
    assert len(re.findall(r"LDG\.E\.128", code)) >= loads
    assert len(re.findall(r"STG\.E\.128", code)) >= stores
    return [int(count) for count in re.findall(r"REG:(\d+)", usage)]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernel(arch):
    if f"sm_{arch}" not in run("nvcc", "--list-gpu-code").split():
        pytest.skip(f"this nvcc cannot build for sm_{arch}")
    binary = find_spec("tadema_kernels._cuda").origin
    # Each of the four kernels has an averaging and a copying loop for each of 16 kinds.
    registers = assert_wide_and_unspilled(
        "-arch", f"sm_{arch}", binary, loads=4 * 16 * 3, stores=4 * 16 * 2
    )
    assert len(registers) == 4
    assert min(registers) <= 64  # the plain average fits four blocks to a multiprocessor


def test_the_triton_kernel(arch, tmp_path):
    script = Path(__file__).with_name("compile_triton.py")
    run_python(script, arch, tmp_path, env={"TRITON_INTERPRET": None})
    for variant, kinds in {
        "fp32": 1,
        "bf16": 1,
        "all": 16,
        "sgd": 1,
        "rmsprop": 2,
        "adam": 3,
    }.items():
        ptx = (tmp_path / f"{variant}.ptx").read_text()
        assert re.search(r"ld\.global\.v4\.b32", ptx)
        assert re.search(r"st\.global\.v4\.b32", ptx)
        assert ".shared" not in ptx.replace(".extern .shared", "")
        assert not re.search(r"fma\.rn\.f32|\.approx\.f32|div\.full", ptx)
        # A magnitude is only compared with, or added to, numbers that a denormal cannot affect.
        assert set(re.findall(r"(\w+)[.\w]*\.ftz\.f32", ptx)) <= {"abs"}
        assert_wide_and_unspilled(tmp_path / f"{variant}.cubin", loads=2 * kinds, stores=kinds)
