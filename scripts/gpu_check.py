"""Builds tadema with the packages at hand, checks it on a GPU, and times it.

It needs no network. Parity and the headline timings come within five minutes, and it stops within
ten. Under tests/simulator/run.sh it is a rehearsal, with one case of most tests and benchmarks.

Parts: `headline` checks CUDA and Triton against the reference at full size, and times them beside
_foreach_lerp_ and the card's copy rate. `tests` runs the GPU tests, with a row for each feature,
and `sanitizer` the kernels' tests under compute-sanitizer. Each benchmarks/test_*.py is a part too;
its figures are printed beside any H100 target in scripts/gpu_targets.py.

FAILED (the log is in build/gpu-check/) and CUT SHORT (run that part alone) fail the command. A
MISSED target does not, nor a row that was `left out` for lack of a package or a second card.

It needs nvcc, compute-sanitizer, pip, setuptools 77, NumPy, pytest 8, pytest-benchmark, hypothesis,
psutil, tabulate and torchvision, and uses pytest-xdist if it can. PYTHON= chooses the interpreter.
"""

import argparse
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec

import gpu_report as report
import gpu_targets
from gpu_report import Row
from gpu_steps import ROOT, SIMULATED, Workspace, heading, require_gpu
from tabulate import tabulate

# These leave time to have imported torch, and to print. A rehearsal may have far fewer cores.
HEADLINE_END, END = (time.monotonic() + seconds * (3 if SIMULATED else 1) for seconds in (270, 570))
RESERVE = 35  # seconds kept for each part still to come; what it does not need goes to the next
BENCHMARKS = {
    path.stem.removeprefix("test_"): path for path in sorted(ROOT.glob("benchmarks/test_*.py"))
}
# Those with targets come first, as the last parts are the ones to run short of time.
FIRST = [name for name in ("update", "training_step", "optim", "scale") if name in BENCHMARKS]
PARTS = list(dict.fromkeys(["headline", "tests", "sanitizer", *FIRST, *BENCHMARKS]))
LONG = ["architectures", "operations"]  # each needs much of the ten minutes to itself
SANITIZED = [
    "kernels/test_grid.py",
    "kernels/test_layouts.py::test_lengths_at_each_edge_leave_their_neighbours",
    "kernels/test_parity.py::test_kernels_give_the_bits_of_the_reference",
    "optim/test_optimizer_parity.py::test_kernels_match_the_reference_at_any_offset_and_length",
    "optim/test_optimizer_parity.py::test_scaled_gradients_and_a_skipped_first_step",
    "ema/test_group.py::test_a_fused_optimizer_updates_a_group",
]


def pytest(work: Workspace, part: str, *arguments: object) -> list[object]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # With "=", or pytest would take the file's name for a test's when it looks for its settings.
    command += ["-p", "gpu_journal", f"--journal={work.output_of(part, '.jsonl')}"]
    return [*command, *["--first-cases"] * (SIMULATED and part != "headline"), *arguments]


def back_ends(work: Workspace) -> Iterator[Row]:
    """Each against float64. A kernel that does not compile fails neither the build nor the step."""
    yield work.step("back ends", [sys.executable, "-m", "tadema"], END)
    lines = work.output_of("back ends", ".log").read_text(errors="replace")
    for name, verdict, result in re.findall(r"^(\w+) +(ok|missing|WRONG) +(.*)", lines, re.M):
        yield f"back end: {name}", "ok" if verdict == "ok" else "FAILED", result


def run_tests(work: Workspace, deadline: float) -> Iterator[Row]:
    workers = ["-n", min(12, os.cpu_count() or 1)] if find_spec("xdist") else []
    command = pytest(work, "tests", ROOT / "tests", "-m", "gpu", *workers)
    # Each worker would otherwise start a thread and a compiler process for every core.
    variables = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if SIMULATED:
        variables["SIM_GB"] = "24"  # as for `make test-simulated`
    yield work.step("tests", command, deadline, variables=variables)
    entries = report.read(work.output_of("tests", ".jsonl"))
    yield from report.features(entries)
    yield from report.launch_counts(entries)


def run_sanitizer(work: Workspace, deadline: float) -> Iterator[Row]:
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not SIMULATED and not tool:
        yield "sanitizer", "FAILED", "compute-sanitizer is not installed"
        return
    # Libraries probe the driver with calls that may fail, and our own failed calls raise anyway.
    memcheck = [] if SIMULATED else [tool, "--error-exitcode=1", "--report-api-errors=no"]
    tests = [f"{ROOT}/tests/{name}" for name in SANITIZED]
    command = [*memcheck, *pytest(work, "sanitizer", *tests, "-m", "gpu")]
    # With torch's caching off, each tensor is an allocation whose edges the tool can see.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    row = work.step("sanitizer", command, deadline, variables=variables)
    yield row if memcheck else ("its tests, without compute-sanitizer", *row[1:])


def run_benchmark(work: Workspace, part: str, deadline: float) -> Row:
    # Only the headline shrinks its models for the simulator. The others run there without values.
    variables = {"SIM_MODE": "null"} if SIMULATED and part != "headline" else {}
    command = pytest(work, part, BENCHMARKS[part], "--device=cuda")
    return work.step(part, command, deadline, variables=variables)


def check(work: Workspace, parts: list[str]) -> Iterator[Row]:
    yield (built := work.build(END))
    if built[1] != "ok":
        return
    yield from back_ends(work)
    figures = []
    for done, part in enumerate(parts):
        left, to_come = END - time.monotonic(), len(parts) - done - 1
        deadline = END - to_come * min(RESERVE, left / (to_come + 1))
        if part == "tests":
            yield from run_tests(work, deadline)
        elif part == "sanitizer":
            yield from run_sanitizer(work, deadline)
        else:
            first = part == "headline" and not done and to_come
            yield run_benchmark(work, part, HEADLINE_END if first else deadline)
        entries = report.read(work.output_of(part, ".jsonl"))
        yield from report.skips(part, entries)
        yield from report.timings(entries)
        yield from gpu_targets.verdicts(report.figures(entries))
        figures += report.figures(entries)
    if figures:
        yield from gpu_targets.unmeasured(figures)
    yield from report.absent_packages()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but {LONG}"
    )
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    require_gpu()
    work, start = Workspace("gpu-check"), time.monotonic()
    print(heading(), flush=True)

    left_out = [] if chosen else LONG
    parts = [part for part in dict.fromkeys(chosen or PARTS) if part not in left_out]
    rows: list[Row] = []
    for name, status, result in check(work, parts):
        if SIMULATED and status in ("measured", "met", "MISSED"):
            status = "not a GPU's"
        rows.append((name, status, result))
        print(f"[{time.monotonic() - start:3.0f} s]", " | ".join(rows[-1]), flush=True)
    rows += [(part, "left out", f"ARGS={part} runs this part alone") for part in left_out]

    table = tabulate(rows, ["check", "status", "result"], "github")
    (work.folder / "report.md").write_text(f"{heading()}\n\n{table}\n", encoding="utf-8")
    # Once more, for whoever sees only the end of the output.
    print(f"\n{heading()}")
    print(*(" | ".join(row) for row in rows if row[0].startswith("Headline")), sep="\n")
    print(f"\nThe whole report and each step's log are in {work.folder}")
    wrong = [name for name, status, _ in rows if status in ("FAILED", "CUT SHORT")]
    print(f"Failed or cut short: {'; '.join(wrong)}" if wrong else "Nothing failed.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
