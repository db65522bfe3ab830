"""Builds tadema with the packages at hand, checks it on a GPU, times it, and prints one table.

It needs no network, and stops within ten minutes. With `--device cpu` it rehearses the same steps
on a machine without a GPU, with one case of each test and benchmark.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import gpu_report as report
import gpu_targets
import torch
from gpu_report import Row
from tabulate import tabulate

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "build" / "gpu-check"
END = time.monotonic() + 570  # leaves time to have started, and to print
RESERVE = 35  # seconds kept for each part still to come; what it does not need goes to the next
BENCHMARKS = {
    path.stem.removeprefix("test_"): path for path in sorted(ROOT.glob("benchmarks/test_*.py"))
}
# Those with targets come first, as the last parts are the ones to run short of time.
FIRST = [name for name in ("update", "optim", "scale") if name in BENCHMARKS]
PARTS = list(dict.fromkeys(["tests", "sanitizer", *FIRST, *BENCHMARKS]))
LONG = ["architectures", "operations"]  # each needs much of the ten minutes to itself
SANITIZED = [
    "kernels/test_layouts.py::test_lengths_at_each_edge_leave_their_neighbours",
    "kernels/test_parity.py::test_kernels_give_the_bits_of_the_reference",
    "optim/test_optimizer_parity.py::test_kernels_match_the_reference_at_any_offset_and_length",
    "optim/test_optimizer_parity.py::test_scaled_gradients_and_a_skipped_first_step",
    "ema/test_group.py::test_a_fused_optimizer_updates_a_group",
]
# Without a card, the tests of the GPU's code are Triton's in its interpreter, and these stand-ins.
REHEARSED = "(triton and not gpu_code) or test_on_gpu or test_staging"


def output_of(name: str, suffix: str) -> Path:
    return OUT / f"{name.replace(' ', '-')}{suffix}"


def step(name: str, command: list[object], deadline: float, **environment: str) -> Row:
    """Runs one step against the fresh build, away from the sources, and keeps its log."""
    print(f"{name} ...", flush=True)
    folders = [OUT / "site", ROOT / "scripts", os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, folders)))
    log, start = output_of(name, ".log"), time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            cwd=OUT,
            env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **environment},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = "ok" if process.wait(max(0, deadline - start)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            status = "CUT SHORT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    result = lines[-1].strip("= ")[:90]
    if status == "FAILED":
        print("\n".join(lines[-40:]), flush=True)
    elif status == "CUT SHORT" and name in PARTS:
        result = f"out of time; ARGS={name} runs this part alone"
    return name, status, f"{time.monotonic() - start:.0f} s; {result}"


def pytest(part: str, device: str, *arguments: object) -> list[object]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # With "=", or pytest would take the file's name for a test's when it looks for its settings.
    command += ["-p", "gpu_journal", f"--journal={output_of(part, '.jsonl')}"]
    return [*command, *["--first-cases"] * (device == "cpu"), *arguments]


def chosen_tests(device: str) -> list[str]:
    return ["-m", "gpu"] if device == "cuda" else ["-m", "not slow", "-k", REHEARSED]


def build(device: str) -> Iterator[Row]:
    pip = [sys.executable, "-m", "pip", "install", "-v", "--no-index", "--no-deps"]
    arch = "{}{}".format(*torch.cuda.get_device_capability()) if device == "cuda" else "90"
    install = [*pip, "--no-build-isolation", "--target", OUT / "site", ROOT]
    yield (built := step("build", install, END, TADEMA_CUDA_ARCHS=arch))
    if built[1] != "ok":
        return
    yield step("back ends", [sys.executable, "-m", "tadema"], END)
    # A kernel that does not compile fails neither of the two steps.
    lines = output_of("back ends", ".log").read_text(errors="replace")
    for name, verdict, result in re.findall(r"^(\w+) +(ok|missing|WRONG) +(.*)", lines, re.M):
        excused = device == "cpu" and "sees no NVIDIA GPU" in result
        status = "ok" if verdict == "ok" else "left out" if excused else "FAILED"
        yield f"back end: {name}", status, result


def run_tests(device: str, deadline: float) -> Iterator[Row]:
    workers = ["-n", min(12, os.cpu_count() or 1)] if find_spec("xdist") else []
    command = pytest("tests", device, ROOT / "tests", *chosen_tests(device), *workers)
    # Each worker would otherwise start a thread and a compiler process for every core.
    threads = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    yield step("tests", command, deadline, TADEMA_TEST_DEVICE=device, **threads)
    entries = report.read(output_of("tests", ".jsonl"))
    yield from report.features(entries)
    yield from report.launch_counts(entries)


def run_sanitizer(device: str, deadline: float) -> Iterator[Row]:
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if device == "cuda" and not tool:
        yield "sanitizer", "FAILED", "compute-sanitizer is not installed"
        return
    # Libraries probe the driver with calls that may fail, and our own failed calls raise anyway.
    memcheck = [tool, "--error-exitcode=1", "--report-api-errors=no"] if device == "cuda" else []
    tests = [f"{ROOT}/tests/{name}" for name in SANITIZED]
    command = [*memcheck, *pytest("sanitizer", device, *tests, *chosen_tests(device))]
    # With torch's caching off, each tensor is an allocation whose edges the tool can see.
    row = step("sanitizer", command, deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    yield row if memcheck else ("its tests, without compute-sanitizer", *row[1:])


def check(device: str, parts: list[str]) -> Iterator[Row]:
    yield from report.absent_packages()
    yield from (built := list(build(device)))
    if built[0][1] != "ok":
        return
    figures = []
    for done, part in enumerate(parts):
        left, to_come = END - time.monotonic(), len(parts) - done - 1
        deadline = END - to_come * min(RESERVE, left / (to_come + 1))
        if part == "tests":
            yield from run_tests(device, deadline)
        elif part == "sanitizer":
            yield from run_sanitizer(device, deadline)
        else:
            yield step(part, pytest(part, device, BENCHMARKS[part], f"--device={device}"), deadline)
        entries = report.read(output_of(part, ".jsonl"))
        yield from report.skips(part, entries)
        yield from report.timings(entries)
        figures += report.figures(entries)
    if figures:
        yield from gpu_targets.verdicts(figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but {LONG}"
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    device = options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error('torch sees no GPU; rehearse with `make gpu-check ARGS="--device cpu"`')
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)

    left_out = [] if options.parts else LONG
    parts = [part for part in dict.fromkeys(options.parts or PARTS) if part not in left_out]
    rows = list(check(device, parts))
    rows += [(part, "left out", f"ARGS={part} runs this part alone") for part in left_out]
    card = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"
    # Unpadded, since one long result would otherwise widen every line.
    table = re.sub(" {2,}", " ", tabulate(rows, ["check", "status", "result"], "github"))
    table = re.sub("-{4,}", "---", table)
    text = f"{card}, torch {torch.__version__}, {time.strftime('%Y-%m-%d')}\n\n{table}\n"
    (OUT / "report.md").write_text(text, encoding="utf-8")
    print(f"\n{text}\nThe report and each step's log are in {OUT}")
    wrong = [name for name, status, _ in rows if status in ("FAILED", "CUT SHORT")]
    print(f"Failed or cut short: {'; '.join(wrong)}" if wrong else "Nothing failed.")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
