"""Builds the C++ extension for other platforms, and runs the kernel's tests on those builds.

`make test-cross` runs this file; `make test` does not. A missing tool is a failure, not a skip.
"""

import re
import runpy
import shlex
import shutil
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT, run, run_python

HERE = Path(__file__).parent
PACKAGES = "clang lld libc++-dev libc++abi-dev g++-aarch64-linux-gnu qemu-user"
PACKAGES += " g++-mingw-w64-x86-64-posix wine wine64"
with mock.patch("setuptools.setup"):
    SETUP = runpy.run_path(str(ROOT / "setup.py"))
INCLUDES = [f"-I{ROOT / 'csrc'}", f"-I{sysconfig.get_path('include')}"]
FLAGS = [*SETUP["CXX_FLAGS"], *INCLUDES, f"-DPy_LIMITED_API={SETUP['LIMITED_API']}"]
KERNEL = ROOT / "csrc/cpu_kernel.cpp"
BINDINGS = sorted(set(ROOT.glob("csrc/*.cpp")) - {KERNEL})
ARM = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
MINGW = "x86_64-w64-mingw32-g++-posix"

# These compare with NumPy's float64, with torch's optimizers, and with the reference's bits.
TESTS = [f"tests/kernels/test_{name}.py" for name in ("parity", "rounding", "unaligned")]
TESTS += ["tests/kernels/test_device_scalars.py", "tests/optim/test_optimizer_parity.py"]
OTHER_BACKENDS = "triton or foreach or [reference or -reference- or -reference]"
ONE_PATH = f"not ({OTHER_BACKENDS} or avx2 or portable)"
EVERY_PATH = f"not ({OTHER_BACKENDS})"


@pytest.fixture(scope="module", autouse=True)
def tools():
    wanted = ["clang++", "ld.lld", ARM["gcc"][0], "qemu-aarch64", MINGW, "wine"]
    missing = [tool for tool in wanted if not shutil.which(tool)]
    assert not missing, f"{missing} not found; on Debian or Ubuntu, `apt-get install {PACKAGES}`"


def assert_the_tests_pass(option, chosen, *more_tests, **environment):
    arguments = ["-q", "-p", "other_build", option, "-m", "not gpu and not slow", "-k", chosen]
    environment |= {"CUDA_VISIBLE_DEVICES": ""}
    pytest_command = ["-m", "pytest", "-o", "pythonpath=tests tests/cross"]
    output = run_python(*pytest_command, *arguments, *TESTS, *more_tests, cwd=ROOT, env=environment)
    assert int(re.search(r"(\d+) passed", output)[1]) > 150


def kernel_process(compiler, program, *link_flags):
    """Links the kernel into a program, and compiles the rest of the extension."""
    run(*compiler, *FLAGS, "-O0", "-c", *BINDINGS, cwd=program.parent)
    run(
        *compiler,
        *FLAGS,
        KERNEL,
        HERE / "kernel_process.cpp",
        *link_flags,
        "-static",
        "-o",
        program,
    )
    return shlex.quote(str(program))


@pytest.mark.parametrize("compiler", ARM)
def test_arm_linux_under_qemu(compiler, tmp_path):
    program = kernel_process(ARM[compiler], tmp_path / "kernel", "-pthread")
    assert_the_tests_pass(f"--kernel-process=qemu-aarch64 {program}", ONE_PATH)


@pytest.mark.parametrize("compiler", ARM)
def test_the_loops_use_neon(compiler):
    assembly = run(*ARM[compiler], *FLAGS, "-w", "-S", HERE / "loops.cpp", "-o", "-")
    loops = dict(re.findall(r"^([A-Z]\w+):.*?\n(.*?)\.cfi_endproc", assembly, re.DOTALL | re.M))
    assert len(loops) == 40
    scalar = {name for name, code in loops.items() if not re.search(r"fmul\s+v\d+\.(4s|2d)", code)}
    # Clang 14 does not vectorise the rare average of fp64 weights into narrower shadows.
    narrowing = {f"Average_{shadow}_Float64" for shadow in ("Float32", "BFloat16", "Float16")}
    assert scalar <= (narrowing if compiler == "clang" else set())
    for name, code in loops.items():
        if "_Float16" in name:
            assert re.search(r"fcvtl2?\s+v\d+\.4s, v\d+\.[48]h", code), name
        if re.match(r"[^_]+_Float16", name):
            assert re.search(r"fcvtn2?\s+v\d+\.[48]h", code), name


def test_clang_with_the_standard_library_of_macos(tmp_path):
    """As there, it has no OpenMP, and must still run on torch's threads."""
    sources = [KERNEL, *BINDINGS, "-o", tmp_path / "_native.abi3.so"]
    run("clang++", "-stdlib=libc++", *FLAGS, "-shared", "-fPIC", *sources)
    threads = "tests/kernels/test_runtime.py"
    assert_the_tests_pass(f"--extension-folder={tmp_path}", EVERY_PATH, threads)


@pytest.fixture
def windows_headers(tmp_path):
    """MinGW's, and empty stand-ins for those that this machine's Python.h asks for."""
    (tmp_path / "sys").mkdir()
    (tmp_path / "sys/select.h").touch()
    listed = run(MINGW, "-E", "-v", "-xc++", "/dev/null")
    folders = re.findall(r"^ (/\S+(?:include/c\+\+\S*|mingw32/include))$", listed, re.MULTILINE)
    return [tmp_path, *folders]


@pytest.mark.parametrize("branches", ["clang", "msvc"])
def test_windows_under_wine(branches, windows_headers, tmp_path):
    compiler = [
        "clang++",
        "--target=x86_64-w64-mingw32",
        *(f"-isystem{f}" for f in windows_headers),
    ]
    if branches == "msvc":
        compiler += ["-fms-extensions", "-include", HERE / "as_msvc.h"]
    libraries = Path(run(MINGW, "-print-libgcc-file-name").strip()).parent
    link_flags = ["-fuse-ld=lld", f"-L{libraries}", "-pthread"]
    program = kernel_process(compiler, tmp_path / "kernel.exe", *link_flags)
    wine = {"WINEPREFIX": tmp_path.parent / "wine", "WINEDEBUG": "-all"}
    chosen = EVERY_PATH if branches == "clang" else ONE_PATH
    assert_the_tests_pass(f"--kernel-process=wine {program}", chosen, **wine)


def test_clang_cl(windows_headers, tmp_path):
    """With the flags of setup.py. MinGW's headers stand in for Microsoft's, so it cannot link."""
    compiler = ["clang", "--driver-mode=cl", "--target=x86_64-pc-windows-msvc", "/c", "/EHsc"]
    mingw = ["-fno-ms-compatibility", "/clang:-fgnuc-version=12", "-D__MINGW32__", "-D__MINGW64__"]
    mingw += [f"/imsvc{folder}" for folder in windows_headers]
    output = tmp_path / "kernel.obj"
    run(*compiler, *SETUP["CLANG_CL_FLAGS"], *mingw, f"/Fo{output}", "--", KERNEL)
    assert re.search(r"vcvtps2ph .*%zmm", run("x86_64-w64-mingw32-objdump", "-d", output))
