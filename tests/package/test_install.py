"""Installs the package as users do, with build isolation, and tries it from outside."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
import tarfile
import zipfile

import pytest
from support import ROOT, run, run_python

pytestmark = pytest.mark.slow

USE = """
import warnings, torch, tadema, tadema_kernels as tk
warnings.simplefilter("always")
for _ in range(2):
    weight = torch.zeros(3)
    ema = tadema.EMA([weight], tadema.schedules.Constant(0.75))
    weight += 1
    ema.update()
print(ema.backend, ema.shadows["0"][0].item(), tadema.__file__, tk.__file__)
"""
# Leaves out the site hooks, through which a development install would lend its binaries.
WITHOUT_SITE = {"PYTHONPATH": ":".join(p for p in sys.path if p.endswith("site-packages"))}


@pytest.fixture
def source(tmp_path):
    """The files that a clone would have."""
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


@pytest.fixture(autouse=True)
def compile_once(tmp_path, tmp_path_factory, monkeypatch):
    """Puts compile_once.sh in front of both compilers, with one cache for xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    cache = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    cache.mkdir(exist_ok=True)
    home = tmp_path / "compilers"
    (home / "bin").mkdir(parents=True)
    script = shlex.join([str(ROOT / "tests/package/compile_once.sh"), str(cache)])
    compilers = {"c++": os.environ.get("CXX", sysconfig.get_config_var("CXX"))}
    if nvcc := shutil.which("nvcc"):
        compilers["nvcc"] = shlex.quote(nvcc)
    for name, compiler in compilers.items():
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec {script} {compiler} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    monkeypatch.setenv("CXX", str(home / "bin/c++"))
    monkeypatch.setenv("CUDA_HOME", str(home))


def install(what, tmp_path, **environment):
    site = tmp_path / "site"
    environment = {"TADEMA_CUDA_ARCHS": "90", **environment}
    run_python("-m", "pip", "install", "--no-deps", "--target", site, what, env=environment)
    return site, sorted(path.name.split(".")[0] for path in site.glob("tadema_kernels/*.so"))


def use(site, *arguments, cwd=None):
    path = f"{site}:{WITHOUT_SITE['PYTHONPATH']}"
    return run_python("-S", *arguments, cwd=cwd or site.parent, env={"PYTHONPATH": path})


def assert_complete(site, binaries):
    assert binaries == (["_cuda", "_native"] if shutil.which("nvcc") else ["_native"])
    assert use(site, "-c", USE).split() == [
        "cpu",
        "0.25",
        f"{site}/tadema/__init__.py",
        f"{site}/tadema_kernels/__init__.py",
    ]


def test_an_sdist_and_the_wheel_made_from_it(source, tmp_path):
    run_python("-m", "build", source, env={"TADEMA_CUDA_ARCHS": "90"})
    (wheel,) = source.glob("dist/*-cp310-abi3-*.whl")
    (sdist,) = source.glob("dist/*.tar.gz")
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(sdist) as tarred:
        assert "tadema/py.typed" in zipped.namelist()
        assert not [name for name in zipped.namelist() + tarred.getnames() if "simulator" in name]
    assert_complete(*install(wheel, tmp_path / "wheel"))
    assert_complete(*install(sdist, tmp_path / "sdist"))
    libraries = run("ldd", *tmp_path.glob("wheel/site/tadema_kernels/*.so"))
    assert not re.search("libtorch|libc10|libcudart", libraries)


def test_a_git_url(source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-m.",
        cwd=source,
    )
    assert_complete(*install(f"git+file://{source}", tmp_path))


def test_a_broken_nvcc_leaves_the_cpu_kernel_also_inside_the_checkout(source, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    site, binaries = install(source, tmp_path, CUDA_HOME=tmp_path)
    assert binaries == ["_native"]
    assert re.search(r"cuda +missing .*nvcc", use(site, "-m", "tadema"))
    backend, _, _, kernels = use(site, "-c", USE, cwd=source).split()
    assert (backend, kernels) == ("cpu", f"{source}/tadema_kernels/__init__.py")


def test_without_a_compiler_it_says_once_that_it_uses_foreach(source, tmp_path):
    absent = tmp_path / "no-such-compiler"
    site, binaries = install(source, tmp_path, CC=absent, CXX=absent, NVCC_CCBIN=absent)
    assert binaries == []
    assert use(site, "-c", "import tadema") == ""
    output = use(site, "-c", USE)
    assert output.count("using its foreach back end") == 1
    assert "foreach 0.25" in output
    assert re.search(r"cpu +missing .*install g\+\+", use(site, "-m", "tadema"))
