"""The back ends under test. Those that need a GPU are skipped where there is none."""

import ctypes
import os
import signal
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import tadema_kernels as tk  # noqa: E402
from tadema._core.clock import Clock  # noqa: E402
from tadema_kernels.backends import choice, grid, launchers  # noqa: E402

# A shell starts its background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A folder of binaries built with the sanitizers; see native/test_sanitizers.py.
SANITIZED = os.environ.get("TADEMA_TEST_SANITIZED")
if SANITIZED:
    tk.__path__.insert(0, SANITIZED)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@dataclass
class Engine:
    backend: str
    device: str

    def ema_update_(self, *args, **kwargs):
        tk.ema_update_(*args, backend=self.backend, **kwargs)

    def tadema_update_(self, *args, **kwargs):
        tk.tadema_update_(*args, backend=self.backend, **kwargs)

    def randn(self, *shape, dtype=torch.float32):
        drawn = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, dtype=drawn).to(self.device, dtype)

    def full(self, length, value, dtype=torch.float32):
        return torch.full((length,), value, dtype=dtype, device=self.device)

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


def on_gpu(name):
    return pytest.param(name, marks=pytest.mark.gpu)


KERNELS = ["cpu", "cpu-avx2", "cpu-portable"]
if SANITIZED:
    KERNELS += ["cuda-on-host"]
else:
    KERNELS += [on_gpu("cuda"), on_gpu("triton") if HAS_GPU else "triton"]


def run_cuda_grid_on_host(launcher, rate, step, capturing):
    rows = launcher.rows
    library = ctypes.CDLL(f"{SANITIZED}/cuda_on_host.so")
    rate = rate.on(rows.device)
    packed, _kept = step.pack(b"", rows.device) if step else (launchers.NO_STEP, None)
    job = packed + rate.packed
    tiles = grid.tiles_per_block(rows.blocks)
    sizes = map(ctypes.c_int64, (rows.size, rows.shadows, rows.blocks, tiles))
    library.run_grid(rows.words, *sizes, job, ctypes.c_int64(len(job)))


def make_engine(name, monkeypatch):
    if name == "cuda-on-host":
        monkeypatch.setattr(launchers.CpuLauncher, "__call__", run_cuda_grid_on_host)
        return Engine("cpu", "cpu")
    backend, _, variant = name.partition("-")
    if backend == "cpu" and variant:
        isa = ["portable", "avx2"].index(variant)
        monkeypatch.setattr(choice.table_builder("cpu"), "BEST_ISA", isa)
    return Engine(backend, "cuda" if variant == "gpu" else choice.home_device(backend).type)


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """Each back end that is compared with the reference."""
    return make_engine(request.param, monkeypatch)


@pytest.fixture(params=[*KERNELS, "foreach", "reference", on_gpu("reference-gpu")])
def engine(request, monkeypatch):
    """Each back end, the reference included."""
    return make_engine(request.param, monkeypatch)


@pytest.fixture(params=["cpu", on_gpu("cuda")])
def device(request):
    """Makes each device in turn the default one."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=["host", "device"])
def counting(request, monkeypatch):
    """Also gives averages on the CPU the path that those on a GPU take under a scaler."""
    if request.param == "device":
        can_count_on = Clock.can_count_on
        monkeypatch.setattr(
            Clock, "can_count_on", lambda c, _: can_count_on(c, torch.device("cuda"))
        )


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Its state is global, so one test's accumulation or precision would be the next one's."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
