"""Plants one fault at a time in a scratch copy of the kernels, and prints the test that catches it.

    python scripts/plant_faults.py [WORD]     # only the faults with WORD in their name
    python scripts/plant_faults.py control    # only the controls

Each kind of run first has a control, with no fault planted. The script fails if a control fails or
a fault survives. It needs a built checkout and what tests/simulator needs, but no GPU.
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
# The kinds of run. The first three are cases of the `kernel` fixture where there is no GPU.
CPU, CUDA, TRITON = "cpu", "cuda-on-host", "triton"
CUDA_LAUNCH, TRITON_LAUNCH = "cuda-simulated", "triton-simulated"
SIMULATED = {CUDA_LAUNCH: "not triton", TRITON_LAUNCH: "triton"}  # and the tests of each
LAUNCH_TESTS = ["tests/kernels/test_gpu.py", "tests/gpu/test_moves_and_streams.py"]
SIMULATOR, SIMULATOR_BUILD = "tests/simulator/run.sh", "build/simulator"

LAUNCHERS = "tadema_kernels/backends/launchers.py"
KERNEL, ELEMENT = (f"tadema_kernels/backends/triton/{name}.py" for name in ("kernel", "element"))


class Fault(NamedTuple):
    name: str
    kind: str
    path: str
    right: str
    wrong: str

    @property
    def title(self) -> str:
        return f"{self.kind}: {self.name}"


def in_both_launches(name: str, path: str, right: str, wrong: str) -> list[Fault]:
    return [Fault(name, kind, path, right, wrong) for kind in SIMULATED]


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
    Fault(
        "no non-finite rule", CPU, "csrc/average.h", "is_finite_nonzero(gap) ? moved : p", "moved"
    ),
    Fault("constant dither", CPU, "csrc/rate.h", "phase + count", "0"),
    Fault("overlaps unnoticed", CPU, "csrc/table.cpp", "written && run.size() > 1", "false"),
    Fault("overlap of one element", CPU, "csrc/views.cpp", "(last + 1) *", "last *"),
    Fault("stale strides", CPU, "csrc/views.cpp", "now.strides[d] != strides(view)[d]", "false"),
    Fault("shrunk storage", CPU, "csrc/views.cpp", "end(view) <= uintptr_t(begin + size)", "true"),
    Fault("dropped tail", CUDA, "csrc/cuda_thread.h", "base < count;", "base < count - 1;"),
    Fault("false alignment", CUDA, "csrc/cuda_thread.h", "% sizeof(Quad) == 0", "% 4 == 0"),
    Fault("32-bit index", CUDA, "csrc/cuda_thread.h", "arrays + first", "arrays + int(first)"),
    Fault("same bits in each block", CUDA, "csrc/cuda_thread.h", "uint32_t(first)", "0u"),
    Fault("dropped tail", TRITON, KERNEL, "count - start - strides", "count - 1 - start - strides"),
    Fault("false alignment", TRITON, KERNEL, "addresses & 15 == 0", "addresses & 3 == 0"),
    Fault(
        "32-bit index",
        TRITON,
        KERNEL,
        ".to(tl.int64) * TILE",
        " * TILE",
    ),
    Fault("constant random bits", TRITON, ELEMENT, "key + elements", "elements"),
    Fault("no non-finite rule", TRITON, KERNEL, "gap), moved, p", "gap), moved, moved"),
    *in_both_launches("wrong stream", LAUNCHERS, "launch(index, stream,", "launch(index, 0,"),
    Fault("wrong device", CUDA_LAUNCH, LAUNCHERS, "launch(index,", "launch(0,"),
    *in_both_launches(
        "device not made current", LAUNCHERS, "index != torch.cuda.current_device()", "False"
    ),
    *in_both_launches(
        "table freed in flight",  # it comes from another stream's pool, which does not wait
        LAUNCHERS,
        "table = self._tables[stream] = upload(words, self.device)",
        """with torch.cuda.stream(torch.cuda.default_stream()):
                table = torch.empty(len(words), dtype=torch.uint8, device=self.device)
            self._tables[stream] = table.copy_(upload(words, _CPU).pin_memory(), True)""",
    ),
    *in_both_launches(
        "a graph's table freed",  # the graph borrows the table of its warm-up
        LAUNCHERS,
        "elif capturing:",
        """elif capturing and self._tables:
            table = next(iter(self._tables.values()))
        elif capturing:""",
    ),
    *in_both_launches(
        "upload not waited for",
        LAUNCHERS,
        "table = self._tables[stream] = upload(",
        "with torch.cuda.stream(torch.cuda.Stream()): table = self._tables[stream] = upload(",
    ),
    *in_both_launches(
        "another stream's upload",
        LAUNCHERS,
        "elif stream in self._tables:\n            table = self._tables[stream]",
        "elif self._tables:\n            table = next(iter(self._tables.values()))",
    ),
    # A grid of one block is left alone, since the launch itself would refuse an empty one.
    Fault(
        "grid one block short",
        CUDA_LAUNCH,
        "csrc/cuda_module.cu",
        "unsigned(grid.blocks())",
        "unsigned(grid.blocks() - (grid.blocks() > 1))",
    ),
    Fault(
        "grid one block short",
        TRITON_LAUNCH,
        "tadema_kernels/backends/triton/__init__.py",
        "-(-tiles // tiles_per_block)",
        "max(-(-tiles // tiles_per_block) - 1, 1)",
    ),
]


def copy_checkout(copy: Path) -> None:
    for name in ("csrc", "python", "tadema_kernels", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy2(ROOT / name, copy)


def plant(copy: Path, fault: Fault) -> None:
    source = (copy / fault.path).read_text()
    if source.count(fault.right) != 1:
        raise RuntimeError(f"{fault.right!r} is not in {fault.path} exactly once")
    (copy / fault.path).write_text(source.replace(fault.right, fault.wrong))


def failing_test(copy: Path, command: list[str], **variables: str) -> str | None:
    """The first test that fails or crashes."""
    environment = {**os.environ, "PYTHONPATH": f"{copy / 'python'}{os.pathsep}{copy}", **variables}
    done = subprocess.run(
        [*command, "-xv", "--no-summary"], cwd=copy, env=environment, capture_output=True, text=True
    )
    started = re.findall(r"^tests/\w+/(\S+::\w+)", done.stdout, re.MULTILINE)
    if not started:
        raise RuntimeError(f"no test ran:\n{done.stdout}{done.stderr}")
    return started[-1] if done.returncode else None


def run_on_host(copy: Path, kind: str) -> str | None:
    variables = {"CUDA_VISIBLE_DEVICES": ""}
    if kind == CPU:
        sources = [*map(str, copy.glob("csrc/*.cpp")), f"-I{sysconfig.get_path('include')}"]
        command = [*COMPILE, *sources, "-o", "tadema_kernels/_native.abi3.so"]
        subprocess.run(command, cwd=copy, check=True)
    elif kind == CUDA:
        command = [*COMPILE, *ALIGNMENT, "tests/native/cuda_on_host.cpp", "-o", "cuda_on_host.so"]
        subprocess.run(command, cwd=copy, check=True)
        variables["TADEMA_TEST_SANITIZED"] = str(copy)
    chosen = f"{kind} and not avx2 and not portable and not compile"
    command = [sys.executable, "-m", "pytest", "tests/kernels", "-m", "not slow", "-k", chosen]
    return failing_test(copy, command, **variables)


def run_simulated(copy: Path, kind: str) -> str | None:
    # The copy takes the checkout's build, so it compiles only what the fault has touched.
    built, own = ROOT / SIMULATOR_BUILD, copy / SIMULATOR_BUILD
    variables = {"PYTHON": sys.executable, "SIM_DEVICES": "2", "SIM_BUILD": str(built)}
    subprocess.run([ROOT / SIMULATOR, "true"], env={**os.environ, **variables}, check=True)
    shutil.copytree(built, own, ignore=shutil.ignore_patterns("cache"))
    (own / "cache").symlink_to(built / "cache")
    variables["SIM_BUILD"] = str(own)
    chosen = f"{SIMULATED[kind]} and not launch_count"
    for mode in ("eager", "lazy"):
        command = [str(copy / SIMULATOR), "pytest", *LAUNCH_TESTS, "-k", chosen]
        if test := failing_test(copy, command, SIM_MODE=mode, **variables):
            return f"{test} ({mode})"
    return None


def run(kind: str, fault: Fault | None = None) -> str | None:
    """The test that fails in a scratch copy with `fault` planted, if any does."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        copy_checkout(copy)
        if fault is not None:
            plant(copy, fault)
        return (run_simulated if kind in SIMULATED else run_on_host)(copy, kind)


def main(word: str = "") -> int:
    chosen = [fault for fault in FAULTS if word in fault.title]
    kinds = dict.fromkeys(fault.kind for fault in (FAULTS if word == "control" else chosen))
    if not kinds:
        sys.exit(f"no fault has {word!r} in its name")
    survivors = 0
    for kind in kinds:
        if test := run(kind):
            sys.exit(f"{kind}: {test} fails with no fault planted")
        print(f"{kind + ': control':44}passes", flush=True)
        for fault in (fault for fault in chosen if fault.kind == kind):
            test = run(kind, fault)
            survivors += test is None
            print(f"{fault.title:44}{test or 'SURVIVED'}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
