"""The GPU kernels' machine code has what it takes to fill the memory bus. No GPU is needed."""

import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
import sass
from support import ROOT, run, run_python

pytestmark = [
    pytest.mark.parametrize("arch", [80, 89, 90, 100, 120]),
    pytest.mark.skipif(not find_spec("triton"), reason="cuobjdump comes with Triton"),
]


class Wanted(NamedTuple):
    blocks: int  # of 256 threads, on one multiprocessor
    loops: int  # with 128-bit accesses
    fp64_loops: int  # those of them that are for fp64 tensors
    # Whether ptxas, near its cap on registers, may space out the single loads of the average that
    # follows a step, and those of a step with three states.
    crowded: bool = False


# The averages have two loops for each of the 16 pairs of dtypes, and one that copies bytes. Seven
# pairs have an fp64 side, but copying fp64 to fp64 takes no arithmetic. An optimizer adds, for each
# dtype, a loop for each number of states, and in CUDA one that unscales the gradient. There,
# five fp64 arrays take 64 bits an access.
CUDA = {
    "NoRule": Wanted(5, 33, 13),
    "Sgd": Wanted(3, 33 + 4 * 3, 13 + 3),
    "RmsProp": Wanted(3, 33 + 4 * 4 - 1, 13 + 3),
    "Adam": Wanted(3, 33 + 4 * 3 - 1, 13 + 2),
}
# The variants of compile_triton.py. Five 16-bit arrays take 64 bits an access. Only a table
# with many pairs of dtypes, or fp64 steps, may keep fewer blocks resident.
TRITON = {
    "fp32": Wanted(5, 3, 0),
    "bf16": Wanted(5, 2, 0),
    "mixed": Wanted(5, 4, 0),
    "all": Wanted(4, 33, 13),
    "sgd": Wanted(3, 2, 0),
    "rmsprop": Wanted(3, 4, 0, crowded=True),
    "fp64": Wanted(2, 4, 3),
    "adam": Wanted(3, 8, 0, crowded=True),
}


def loads_wanted(loop, crowded):
    """More than one element's: a copy reads one array, an average two, and Adam up to five."""
    if loop.named("MUFU.RSQ"):
        return 4 if crowded and len(loop.named("LDG")) % 5 == 0 else 6
    return 4 if loop.named("FMUL") and not crowded else 2


def faults(kernel, wanted):
    """All that is wrong with a kernel, so that one fault does not hide the next."""
    loops = kernel.loops()
    packed = [loop for loop in loops if loop.widest == 128]
    unaligned = [loop for loop in loops if loop.widest < 128]
    if kernel.spills:
        yield "it spills registers"
    if (blocks := kernel.resident_blocks(256)) < wanted.blocks:
        yield f"only {blocks} blocks fit a multiprocessor"
    if min(len(packed), len(unaligned)) < wanted.loops:
        yield f"only {len(packed)} loops have 128-bit accesses, and {len(unaligned)} narrower ones"
    # A 128-bit access does not show its dtype, so those loops are counted.
    narrow = [loop for loop in unaligned if loop.widest < 64]
    extra = sum(loop.has_fp64 for loop in packed) > wanted.fp64_loops
    if extra or any(loop.has_fp64 for loop in narrow):
        yield "a loop over fp32 or 16-bit elements has fp64 instructions"
    if any(loop.loads_in_flight < loads_wanted(loop, wanted.crowded) for loop in narrow):
        yield "an unaligned row has too few loads in flight"
    # Only roots and divisions may use one. Anywhere else it would change the bits.
    if any(loop.named("[FD]FMA") and not loop.named("MUFU") for loop in loops):
        yield "a multiplication is fused with an addition"


def cuda_kernels(arch, folder):
    """Those that were installed, or else a fresh build: by default sm_89 runs sm_80's code."""
    binary = find_spec("tadema_kernels._cuda").origin
    if f"sm_{arch}." in sass.cuobjdump("-lelf", binary):
        return sass.kernels("-arch", f"sm_{arch}", binary)
    flags = ["-std=c++17", "-O3", "--fmad=false", f"-I{sysconfig.get_path('include')}", "-cubin"]
    run("nvcc", *flags, f"-arch=sm_{arch}", ROOT / "csrc/cuda_module.cu", "-o", folder / "cubin")
    return sass.kernels(folder / "cubin")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernel(arch, tmp_path):
    if f"sm_{arch}" not in run("nvcc", "--list-gpu-code").split():
        pytest.skip(f"this nvcc cannot build for sm_{arch}")
    found = {}
    for kernel in cuda_kernels(arch, tmp_path):
        if "tadema_tick" in kernel.name:  # one thread, which advances the counts
            continue
        (rule,) = (rule for rule in CUDA if rule in kernel.name)
        found[rule] = list(faults(kernel, CUDA[rule]))
    assert found == {rule: [] for rule in CUDA}


def test_the_triton_kernel(arch, tmp_path):
    script = Path(__file__).with_name("compile_triton.py")
    run_python(script, arch, tmp_path, env={"TRITON_INTERPRET": None})
    found = {}
    for variant, wanted in TRITON.items():
        ptx = (tmp_path / f"{variant}.ptx").read_text()
        assert ".shared" not in ptx.replace(".extern .shared", "")
        assert not re.search(r"fma\.rn\.f32|\.approx\.f32|div\.full", ptx)
        # A magnitude is only compared with, or added to, numbers that a denormal cannot affect.
        assert set(re.findall(r"(\w+)[.\w]*\.ftz\.f32", ptx)) <= {"abs"}
        (kernel,) = sass.kernels(tmp_path / f"{variant}.cubin")
        found[variant] = list(faults(kernel, wanted))
    assert found == {variant: [] for variant in TRITON}
