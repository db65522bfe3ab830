"""Which back ends work here, why the others do not, and which one a device gets."""

import functools
import importlib
import sys
import warnings
from typing import Any

import torch

from .launchers import CpuLauncher, GpuLauncher, Launcher

KERNELS = ("cpu", "cuda", "triton")
NAMES = (*KERNELS, "foreach", "reference")
_INTERFACE = 6  # kInterfaceVersion in csrc/row.h
_REINSTALL = "then reinstall with `pip install --force-reinstall --no-deps --no-cache-dir -v .`"
_COMPILER = {
    "darwin": "run `xcode-select --install`",
    "win32": "install Visual Studio Build Tools with Clang",
}.get(sys.platform, "install g++ or clang++")


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for by name cannot run."""


def _extension(name: str, what: str, remedy: str) -> Any:
    try:
        module = importlib.import_module(f"..{name}", __package__)
    except ModuleNotFoundError:
        return f"{what} was not built; {remedy}, {_REINSTALL}"
    except ImportError as error:
        return f"{what} does not load ({error}); {remedy}, {_REINSTALL}"
    if module.INTERFACE != _INTERFACE:
        return f"{what} was built from other sources; update them, {_REINSTALL}"
    return module


def _load_cuda(device: torch.device) -> Any:
    if torch.version.hip:  # which calls AMD's cards "cuda" too
        return "this torch is built for AMD's cards, which get the Triton kernel"
    module = _extension("_cuda", "the CUDA kernel", "put nvcc on PATH or set CUDA_HOME")
    if isinstance(module, str):
        return module
    if not torch.cuda.is_available():
        return "the CUDA kernel is built, but torch sees no NVIDIA GPU"
    try:
        if device.type == "cuda":
            with torch.cuda.device(device):
                module.probe(device.index)
    except RuntimeError as error:
        return f"{error}; use an nvcc that the driver and the card support, {_REINSTALL}"
    return module


def _load_triton() -> Any:
    try:
        module = importlib.import_module(".triton", __package__)
    except ImportError as error:
        return f"Triton does not import ({error}); `pip install triton`"
    if not module.INTERPRETED and not torch.cuda.is_available():
        return "torch sees no GPU; TRITON_INTERPRET=1 runs the kernel on the CPU, slowly"
    return module


@functools.cache
def _native_or_reason() -> Any:
    return _extension("_native", "the C++ extension", _COMPILER)


@functools.cache
def _module_or_reason(name: str, device: torch.device) -> Any:
    """The back end's module if it runs on `device`, or else a string that says why not."""
    module = _native_or_reason()  # every kernel needs its table builder
    if not isinstance(module, str) and name != "cpu":
        module = _load_cuda(device) if name == "cuda" else _load_triton()
    if not isinstance(module, str) and device.type != _device_type(name, module):
        return f"it runs on {_device_type(name, module)} tensors, and got one on {device}"
    return module


def _device_type(name: str, module: Any) -> str:
    return "cpu" if name == "cpu" or getattr(module, "INTERPRETED", False) else "cuda"


def home_device(name: str) -> torch.device:
    """A device on which to try the back end."""
    if name == "cuda" or (name == "triton" and _device_type(name, _load_triton()) == "cuda"):
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return torch.device("cpu")


def why_missing(name: str) -> str | None:
    """Why the back end cannot run here and how to get it, or None if it can."""
    module = _module_or_reason(name, home_device(name)) if name in KERNELS else None
    return module if isinstance(module, str) else None


def describe(name: str) -> str:
    """What an available back end runs on."""
    device = home_device(name)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if name != "cpu":
        in_torch = {"foreach": "PyTorch's list operators", "reference": "plain PyTorch"}
        return in_torch.get(name, "Triton's interpreter")
    native = _native_or_reason()
    alone = "1 thread (torch's pool was not found)"
    threads = f"{torch.get_num_threads()} threads" if native.THREADED else alone
    return f"{('portable code', 'AVX2', 'AVX-512')[native.BEST_ISA]}, {threads}"


def available_backends() -> list[str]:
    """The names of the back ends that run on this machine."""
    return [name for name in NAMES if why_missing(name) is None]


def check_name(name: str | None) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"backend must be None or one of {NAMES}, not {name!r}")


def _required(name: str, module: Any) -> Any:
    if isinstance(module, str):
        raise BackendUnavailableError(f"the {name!r} back end cannot run: {module}")
    return module


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"tadema is using its foreach back end, as no kernel runs: {reason}", stacklevel=2
    )


@functools.cache
def native_module() -> Any:
    """The C++ extension, or None."""
    native = _native_or_reason()
    return None if isinstance(native, str) else native


@functools.cache
def table_builder(name: str | None) -> Any:
    """`native_module`, unless the named back end cannot do without it."""
    check_name(name)
    native = _native_or_reason()
    if name is None and isinstance(native, str):
        _warn_once(native)
    return _required(name, native) if name in KERNELS else native_module()


def choose(name: str | None, device: torch.device) -> str:
    """The back end for flat tensors on `device`: the one named, or else the fastest that works."""
    if name is not None:
        if name in KERNELS:
            _required(name, _module_or_reason(name, device))
        return name
    for candidate in {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}.get(device.type, []):
        if not isinstance(_module_or_reason(candidate, device), str):
            return candidate
    return "foreach"


def kernel_for(name: str | None, device: torch.device) -> tuple[type[Launcher], Any]:
    """The launcher and the module that run rows on `device`. The module is None if none can."""
    chosen = choose(name, device)
    if chosen not in KERNELS:
        if name is None:
            _warn_once(_module_or_reason("triton" if torch.version.hip else "cuda", device))
        return Launcher, None
    return CpuLauncher if chosen == "cpu" else GpuLauncher, _module_or_reason(chosen, device)
