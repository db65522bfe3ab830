"""Builds the two extensions. Either may fail: tadema then runs on the back ends that remain."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError, ExecError

HEADERS = sorted(str(path) for path in Path("csrc").glob("*.h"))
LIMITED_API = "0x030A0000"
# Without fused multiply-adds every back end gives the same bits; the two "math" flags change no
# value, and let the compiler vectorise selects.
CODE_FLAGS = ["-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
CXX_FLAGS = ["-std=c++17", "-g0", "-fvisibility=hidden", *CODE_FLAGS]
MSVC_FLAGS = ["/std:c++17", "/permissive-", "/Zc:lambda", "/fp:precise"]
CLANG_CL_FLAGS = ["/std:c++17", *(f"/clang:{flag}" for flag in CODE_FLAGS)]
# Machine code for X.0 also runs on X.y.
CUDA_ARCHITECTURES = (70, 75, 80, 90, 100, 120)


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [f"{home}/bin/nvcc" for home in homes if home]
    candidates += ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def find_clang_cl(cl: str) -> str | None:
    """On PATH, or else in the Visual Studio that `cl` belongs to."""
    bundled = [str(folder / "Llvm/x64/bin/clang-cl.exe") for folder in Path(cl).parents]
    return next(filter(None, map(shutil.which, ["clang-cl", *bundled])), None)


def architecture_flags(nvcc: str) -> list[str]:
    listed = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    asked = re.findall(r"\d+", os.environ.get("TADEMA_CUDA_ARCHS", ""))
    chosen = asked or [str(arch) for arch in CUDA_ARCHITECTURES if f"sm_{arch}" in listed]
    flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen]
    # The driver compiles this PTX for cards that have no machine code here.
    return flags + [f"-gencode=arch=compute_{arch},code=compute_{arch}" for arch in chosen[:1]]


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Always from scratch: a file from an earlier build must not hide a failure of this one.
        output = Path(self.get_ext_fullpath(ext.name))
        output.unlink(missing_ok=True)
        if ext.name.endswith("_cuda"):
            self.build_with_nvcc(ext, output)
        elif self.compiler.compiler_type == "msvc":
            self.build_with_visual_studio(ext)
        else:
            ext.extra_compile_args = CXX_FLAGS
            super().build_extension(ext)

    def build_with_visual_studio(self, ext: Extension) -> None:
        """Prefers clang-cl, since MSVC cannot build the AVX2 and AVX-512 paths."""
        if not self.compiler.initialized:
            self.compiler.initialize()
        cl = self.compiler.cc
        if clang_cl := find_clang_cl(cl):
            self.compiler.cc, ext.extra_compile_args = clang_cl, CLANG_CL_FLAGS
            try:
                return super().build_extension(ext)
            except (CCompilerError, ExecError):
                self.warn("building with clang-cl failed; trying MSVC")
        self.compiler.cc, ext.extra_compile_args = cl, MSVC_FLAGS
        super().build_extension(ext)

    def build_with_nvcc(self, ext: Extension, output: Path) -> None:
        nvcc = find_nvcc()
        if nvcc is None:
            raise CompileError("nvcc was not found, so GPUs will use the Triton back end")
        output.parent.mkdir(parents=True, exist_ok=True)
        flags = ["-std=c++17", "-O3", "--fmad=false", "--threads=0", "--shared", "--cudart=static"]
        flags += ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"]
        flags += [f"-DPy_LIMITED_API={LIMITED_API}", f"-I{sysconfig.get_path('include')}"]
        try:
            command = [nvcc, *flags, *architecture_flags(nvcc), *ext.sources, "-o", str(output)]
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


def extension(name: str, pattern: str) -> Extension:
    return Extension(
        f"tadema_kernels.{name}",
        sources=sorted(str(path) for path in Path("csrc").glob(pattern)),
        depends=HEADERS,
        define_macros=[("Py_LIMITED_API", LIMITED_API)],
        py_limited_api=True,
        libraries=["dl"] if sys.platform == "linux" else [],
        language="c++",
        optional=True,
    )


setup(
    ext_modules=[extension("_native", "*.cpp"), extension("_cuda", "*.cu")],
    cmdclass={"build_ext": BuildKernels},
    options={"build_ext": {"parallel": 2}, "bdist_wheel": {"py_limited_api": "cp310"}},
)
