"""AMD cards, as far as they can be checked without one."""

import ctypes
import importlib.util
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import run_python

from tadema_kernels import _native
from tadema_kernels.backends.launchers import Rows

CUDA, METAL, ROCM = 2, 8, 10  # DLPack's device types
Describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_int32))


class ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("unused", ctypes.c_void_p * 4),
        ("describe", Describe),
    )


def python_api(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@pytest.fixture
def read_as(tmp_path, monkeypatch):
    """Builds a table with a second copy of the extension, to which torch names another device."""
    name, device = b"dlpack_exchange_api", [0, 0]
    unwrap = python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    wrap = python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_void_p] * 3)
    real = ExchangeApi.from_address(unwrap(torch.Tensor.__dlpack_c_exchange_api__, name))

    def describe(tensor, words):
        status = real.describe(tensor, words)
        words[2], words[3] = device  # they follow the address
        return status

    api = ExchangeApi(real.version, real.unused, Describe(describe))
    with monkeypatch.context() as patch:
        capsule = wrap(ctypes.addressof(api), name, None)
        patch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", capsule)
        copy = shutil.copy(_native.__file__, tmp_path)
        native = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("another._native", copy)
        )

    def read(device_type, shadows, params):
        device[:] = device_type, 3
        reading = native.make_table((shadows, params), (), 1, bytes(len(params)), b"", b"")
        return [Rows._make(fields) for fields in reading[2]], reading[3]

    yield read  # noqa: PT022 (this frame keeps `api` alive)


def test_rocm_tensors_get_the_rows_that_cuda_tensors_get(read_as):
    unaligned = torch.frombuffer(bytearray(21), dtype=torch.float32, offset=1)
    pairs = (torch.zeros(5000), torch.zeros(5)), (torch.ones(5000).bfloat16(), unaligned)
    (rows,), leftovers = read_as(ROCM, *pairs)
    assert (rows.device, rows.size, rows.blocks) == (torch.device("cuda:3"), 1, 2)
    assert leftovers == [1]  # a GPU would fault on it
    assert read_as(CUDA, *pairs) == ([rows], leftovers)
    assert read_as(METAL, *pairs) == ([], [0, 1])


def faults(variant, code):
    def number(field):
        return int(re.search(rf"{field}:? +(\d+)", code)[1])

    if number("private_segment_fixed_size") or number("vgpr_spill_count"):
        yield "it spills registers"
    if number("float_denorm_mode_32") != 3:
        yield "it flushes denormals"
    if variant == "tick":
        return
    if number("max_flat_workgroup_size") != 256:
        yield "a block does not have 256 threads"
    if re.search(r"^\sds_", code, re.MULTILINE):
        yield "it moves data between threads"
    if "global_load_dwordx4" not in code or "global_store_dwordx4" not in code:
        yield "it has no 128-bit accesses"
    # Only roots and divisions may use one. Anywhere else it would change the bits.
    if variant not in ("adam", "rmsprop") and re.search(r"v_(pk_)?(fma|mad|mac)\w?_f32", code):
        yield "a multiplication is fused with an addition"
    if variant in ("adam", "rmsprop") and "v_div_fixup_f32" not in code:
        yield "its division is approximate"


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_every_triton_kernel_compiles_for_gfx942(tmp_path):
    script = Path(__file__).with_name("compile_triton.py")
    run_python(script, "gfx942", tmp_path, env={"TRITON_INTERPRET": None})
    found = {
        path.stem: list(faults(path.stem, path.read_text())) for path in tmp_path.glob("*.amdgcn")
    }
    variants = ["tick", "fp32", "bf16", "mixed", "all", "sgd", "rmsprop", "fp64", "adam"]
    assert found == {variant: [] for variant in variants}
    assert all((tmp_path / f"{v}.hsaco").read_bytes().startswith(b"\x7fELF") for v in variants)
