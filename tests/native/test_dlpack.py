"""Our declarations of DLPack's structs match the header that torch ships."""

from pathlib import Path

import torch
from support import ROOT, run

FIELDS = {
    ("Device", "DLDevice"): {"type": "device_type", "index": "device_id"},
    ("DataType", "DLDataType"): {name: name for name in ("code", "bits", "lanes")},
    ("Tensor", "DLTensor"): {
        name: name
        for name in ("data", "device", "ndim", "dtype", "shape", "strides", "byte_offset")
    },
    ("ExchangeApi", "DLPackExchangeAPI"): {
        "major": "header.version.major",
        "minor": "header.version.minor",
        "describe": "dltensor_from_py_object_no_sync",
    },
}
CONSTANTS = {"kCpu": "kDLCPU", "kCuda": "kDLCUDA", "kRocm": "kDLROCM", "kBFloat": "kDLBfloat"}
CONSTANTS |= {f"k{name}": f"kDL{name}" for name in ("Int", "UInt", "Float", "Complex", "Bool")}
CONSTANTS["kMajorVersion"] = "DLPACK_MAJOR_VERSION"


def test_the_layouts_agree(tmp_path):
    claims = [f"int({ours}) == int({theirs})" for ours, theirs in CONSTANTS.items()]
    claims.append("sizeof(Tensor) == sizeof(DLTensor)")
    for (ours, theirs), fields in FIELDS.items():
        for mine, its in fields.items():
            claims.append(f"offsetof({ours}, {mine}) == offsetof({theirs}, {its})")
            claims.append(f"sizeof({ours}{{}}.{mine}) == sizeof({theirs}{{}}.{its})")
    header = Path(torch.__file__).parent / "include/ATen/dlpack.h"
    lines = [f'#include "{header}"', f'#include "{ROOT}/csrc/dlpack.h"']
    lines += ["using namespace tadema::dlpack;", *(f"static_assert({c});" for c in claims)]
    (tmp_path / "layout.cpp").write_text("\n".join(lines))
    assert run("g++", "-std=c++17", "-fsyntax-only", tmp_path / "layout.cpp") == ""
