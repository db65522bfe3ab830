"""Runs the kernel tests again under AddressSanitizer and UBSan, which also checks alignment.

That covers the table builder, the CPU kernel, and the CUDA kernel's threads run on the host. With
TADEMA_TEST_EFFORT set, the table builder's fuzzing among them becomes a longer campaign.
"""

import re
import sysconfig

import pytest
from support import ROOT, run, run_python

FLAGS = ["-std=c++17", "-O1", "-g1", "-shared", "-fPIC", "-ffp-contract=off", f"-I{ROOT}/csrc"]
FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.mark.slow
def test_the_kernel_tests_pass_under_the_sanitizers(tmp_path):
    run("g++", *FLAGS, ROOT / "tests/native/cuda_on_host.cpp", "-o", tmp_path / "cuda_on_host.so")
    python = f"-I{sysconfig.get_path('include')}"
    sources = ROOT.glob("csrc/*.cpp")
    run("g++", *FLAGS, python, *sources, "-o", tmp_path / "_native.abi3.so")
    runtimes = [run("g++", f"-print-file-name={n}").strip() for n in ("libasan.so", "libstdc++.so")]
    environment = {
        "TADEMA_TEST_SANITIZED": tmp_path,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch keep memory until exit
        "CUDA_VISIBLE_DEVICES": "",
    }
    chosen = (
        "(cuda-on-host or cpu or test_unaligned) and not avx2 and not portable and not temporary"
    )
    chosen += " and not compile"
    arguments = [
        "tests/kernels",
        "tests/optim/test_optimizer_parity.py",
        "tests/ema/test_group.py",
        "-v",
        "--capture=sys",
        "-m",
        "not slow and not gpu",
        "-k",
        chosen,
    ]
    output = run_python("-m", "pytest", *arguments, cwd=ROOT, env=environment)
    assert len(re.findall(r"cuda-on-host.* PASSED", output)) > 100
    assert len(re.findall(r"test_hostile_lists.* PASSED", output)) == 6
