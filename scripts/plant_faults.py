"""Plants one fault at a time in a scratch copy of the kernels, and prints the test that catches it.

    python scripts/plant_faults.py [WORD]     # only the faults with WORD in their name

It fails if a fault survives. It needs g++ and a built checkout, but no GPU.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# No optimisation, since each fault is compiled once and then runs for a second or so.
COMPILE = ["g++", "-std=c++17", "-O0", "-fPIC", "-shared", "-ffp-contract=off", "-Icsrc"]
ALIGNMENT = ["-fsanitize=alignment", "-fno-sanitize-recover=all"]
# What runs each part of the code: the name of its case of the `kernel` fixture.
CPU, CUDA, TRITON = "cpu", "cuda-on-host", "triton"
KERNEL, ELEMENT = (f"tadema_kernels/triton_backend/{name}.py" for name in ("kernel", "element"))


class Fault(NamedTuple):
    name: str
    kernel: str
    path: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "dropped tail", CPU, "csrc/cpu_kernel.cpp", "return row.length;", "return row.length & ~7;"
    ),
    Fault(
        "32-bit length",
        CPU,
        "csrc/table.cpp",
        "entry.param().numel *",
        "int(entry.param().numel) *",
    ),
    Fault("constant random bits", CPU, "csrc/rate.h", "(seed)) ^ count", "(0))"),
    Fault("no non-finite rule", CPU, "csrc/average.h", "is_finite(moved) ? moved : p", "moved"),
    Fault("overlaps unnoticed", CPU, "csrc/table.cpp", "written && run.size() > 1", "false"),
    Fault("overlap of one element", CPU, "csrc/table.cpp", "(last + 1) *", "last *"),
    Fault("stale strides", CPU, "csrc/snapshot.cpp", "now.strides[d] != strides(view)[d]", "false"),
    Fault("dropped tail", CUDA, "csrc/cuda_thread.h", "at < count;", "at < count - 1;"),
    Fault("false alignment", CUDA, "csrc/cuda_thread.h", "% sizeof(Quad) == 0", "% 4 == 0"),
    Fault("32-bit index", CUDA, "csrc/cuda_thread.h", "arrays + first", "arrays + int(first)"),
    Fault("same bits in each block", CUDA, "csrc/cuda_thread.h", "uint32_t(first)", "0u"),
    Fault("dropped tail", TRITON, KERNEL, "rest < length, weight", "rest < length - 1, weight"),
    Fault("false alignment", TRITON, KERNEL, "addresses & 15 == 0", "addresses & 3 == 0"),
    Fault(
        "32-bit index",
        TRITON,
        KERNEL,
        "FIRST_BLOCK)) * BLOCK",
        "FIRST_BLOCK)).to(tl.int32) * BLOCK",
    ),
    Fault("constant random bits", TRITON, ELEMENT, "key + elements", "elements"),
    Fault("no non-finite rule", TRITON, KERNEL, '< float("inf"), moved, p', "< 0, moved, moved"),
]


def build(copy: Path, fault: Fault) -> dict[str, str]:
    """Compiles what the fault touches, and returns the tests' environment."""
    environment = {"PYTHONPATH": f"{copy / 'python'}{os.pathsep}{copy}", "CUDA_VISIBLE_DEVICES": ""}
    if fault.kernel == CPU:
        sources = [*map(str, copy.glob("csrc/*.cpp")), f"-I{sysconfig.get_path('include')}"]
        command = [*COMPILE, "-fopenmp", *sources, "-o", "tadema_kernels/_native.abi3.so"]
        subprocess.run(command, cwd=copy, check=True)
    elif fault.kernel == CUDA:
        command = [*COMPILE, *ALIGNMENT, "tests/native/cuda_on_host.cpp", "-o", "cuda_on_host.so"]
        subprocess.run(command, cwd=copy, check=True)
        environment["TADEMA_TEST_SANITIZED"] = str(copy)
    return {**os.environ, **environment}


def catcher(fault: Fault) -> str | None:
    """The first test that fails or crashes with the fault in place."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("csrc", "python", "tadema_kernels", "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = copy / fault.path
        source.write_text(source.read_text().replace(fault.right, fault.wrong))
        chosen = f"{fault.kernel} and not avx2 and not portable and not compile"
        command = [sys.executable, "-m", "pytest", "tests/kernels", "-xv", "--tb=no"]
        command += ["-m", "not slow", "-k", chosen]
        done = subprocess.run(
            command, cwd=copy, env=build(copy, fault), capture_output=True, text=True
        )
    started = re.findall(r"^tests/kernels/(\S+::\w+)", done.stdout, re.MULTILINE)
    if not started:
        raise RuntimeError(f"no test ran:\n{done.stdout}{done.stderr}")
    return started[-1] if done.returncode else None


def main(word: str = "") -> int:
    survivors = 0
    for fault in FAULTS:
        if word in (title := f"{fault.kernel}: {fault.name}"):
            test = catcher(fault)
            survivors += test is None
            print(f"{title:40}{test or 'SURVIVED'}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
