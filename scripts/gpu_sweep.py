"""Tries the GPU kernels' launch settings, checks each for parity, and prints the best.

It needs no network, and stops within ten minutes. Under tests/simulator/run.sh it is a rehearsal.
"""

import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import gpu_report as report
from gpu_report import Entry, Row
from gpu_steps import ROOT, SIMULATED, Workspace, architecture, heading, require_gpu
from tabulate import tabulate

END = time.monotonic() + 570
THREADS = [128, 256, 512]
HEADER, CONSTANT = "csrc/cuda_thread.h", r"(?<=kBlockThreads = )\d+"
GRID = "tadema_kernels/backends/grid.py"
SMALL_JOB, SMALL_JOB_TILES = "ResNet-50, fp32", 6493


def cuda_folder(work: Workspace, threads: int) -> Path:
    return work.folder / f"cuda-{threads}"


def build_cuda(work: Workspace, threads: int) -> Row:
    """The CUDA extension alone, from a copy of the sources with another size of block."""
    folder = cuda_folder(work, threads)
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    shutil.copy(ROOT / "setup.py", folder)
    header, places = re.subn(CONSTANT, str(threads), (ROOT / HEADER).read_text())
    if places != 1:
        raise RuntimeError(f"{HEADER} does not set kBlockThreads exactly once")
    (folder / HEADER).write_text(header)
    command = [sys.executable, ROOT / "tests/simulator/build_extensions.py", folder / "extension"]
    variables = {"TADEMA_CUDA_ARCHS": architecture()}
    return work.step(f"build for {threads} threads", command, END, cwd=folder, variables=variables)


def measure(work: Workspace, results: Path) -> Iterator[Row]:
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(build_cuda, work, threads) for threads in THREADS]
        built = [work.build(END), *(build.result() for build in builds)]
    yield from built
    if any(status != "ok" for _, status, _ in built):
        return
    sweep = [sys.executable, ROOT / "benchmarks/sweep.py"]
    for threads in THREADS:
        folder = cuda_folder(work, threads)
        site = shutil.copytree(work.site, folder / "site")
        shutil.copytree(folder / "extension", site, dirs_exist_ok=True)
        command = [*sweep, "cuda", results, threads]
        yield work.step(f"CUDA with {threads} threads", command, END, site=site)
    yield work.step("Triton", [*sweep, "triton", results, *THREADS], END)


def advice(backend: str, results: list[Entry]) -> Iterator[str]:
    """A table of every setting, and the best of those that gave the right result in every job."""
    settings: dict[tuple[int, int], dict[str, Entry]] = defaultdict(dict)
    for result in results:
        settings[result["threads"], result["tiles"]][result["job"]] = result
    jobs = list(dict.fromkeys(result["job"] for result in results))
    table = [
        {"threads": threads, "tiles": tiles}
        | {
            job: round(each["percent"], 1) if each["agrees"] else "WRONG"
            for job, each in row.items()
        }
        for (threads, tiles), row in settings.items()
    ]
    yield f"\n{backend}, in % of the copy rate\n\n{tabulate(table, 'keys', 'github')}\n"

    sound = {
        setting: {job: each["percent"] for job, each in row.items()}
        for setting, row in settings.items()
        if len(row) == len(jobs) and all(each["agrees"] for each in row.values())
    }
    large = [job for job in jobs if job != SMALL_JOB]
    if not sound or not large:
        return
    threads, tiles = max(sound, key=lambda key: geometric_mean(sound[key][job] for job in large))
    _, few = max((key for key in sound if key[0] == threads), key=lambda key: sound[key][SMALL_JOB])
    if backend == "cuda":
        yield f"Best block: kBlockThreads = {threads} in {HEADER}"
    else:
        yield f"Best block: WARPS = {threads // 32} in tadema_kernels/backends/triton/__init__.py"
    yield f"Best on the large jobs: MAX_TILES = {tiles} in {GRID}"
    yield f"Best on ResNet-50: {few} a block, which is MIN_BLOCKS = {SMALL_JOB_TILES // few} there"


def main() -> int:
    require_gpu()
    print(heading(), flush=True)
    work = Workspace("gpu-sweep")
    journal, failed = work.folder / "results.jsonl", False
    for row in measure(work, journal):
        print(" | ".join(row), flush=True)
        failed |= row[1] != "ok"
    results = report.read(journal)
    print(f"\n{heading()}")
    for backend in dict.fromkeys(result["backend"] for result in results):
        own = [result for result in results if result["backend"] == backend]
        print(*advice(backend, own), sep="\n")
    if SIMULATED:
        print("\nThese times are the simulator's. Do not change any setting for them.")
    wrong = sum(not result["agrees"] for result in results)
    print(f"\n{len(results) - wrong} of {len(results)} results agree with the reference.")
    return int(failed or wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
