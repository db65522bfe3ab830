"""Checks and times a back end's launch settings, for scripts/gpu_sweep.py, which builds it.

    python sweep.py BACKEND OUTPUT THREADS...

The CUDA kernel's threads are fixed when it is built, so there they only label the results.
"""

import json
import sys
from itertools import product

from headline import JOBS
from race import SIMULATED, median_seconds, yardstick

from tadema_kernels.backends import grid, triton

SWEPT = ["ResNet-50, fp32", "ViT-L/16, fp32", "ViT-L/16, bf16", "AdamW on ViT-L/16"]
TILES = [1, 4] if SIMULATED else [1, 2, 4, 8, 16]


def main(backend: str, output: str, *block_sizes: str) -> None:
    copy, copied = yardstick(0, "cuda")
    copy_rate = copied / median_seconds(copy, "cuda")
    grid.MIN_BLOCKS = 1  # so that every job takes the number of tiles that is tried
    for name in SWEPT:
        job = JOBS[name]()
        for threads, tiles in product(map(int, block_sizes), TILES):
            triton.WARPS, grid.MAX_TILES = threads // 32, tiles
            result = {"backend": backend, "job": name, "threads": threads, "tiles": tiles}
            result["agrees"] = job.agrees_with_reference(backend)
            seconds = median_seconds(job.call(backend), "cuda")
            result["percent"] = 100 * job.traffic / seconds / copy_rate
            with open(output, "a", encoding="utf-8") as file:
                print(json.dumps(result), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
