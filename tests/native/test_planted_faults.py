"""scripts/plant_faults.py is too slow for CI, but must keep up with the kernels' source."""

import ast
import runpy

import pytest
from support import ROOT

FAULTS = runpy.run_path(str(ROOT / "scripts/plant_faults.py"))["FAULTS"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.title)
def test_each_fault_still_has_its_one_place(fault):
    assert (ROOT / fault.path).read_text().count(fault.right) == 1


PYTHON_FAULTS = [fault for fault in FAULTS if fault.path.endswith(".py")]


@pytest.mark.parametrize("fault", PYTHON_FAULTS, ids=lambda fault: fault.title)
def test_no_fault_is_a_mere_syntax_error(fault):
    source = (ROOT / fault.path).read_text()
    assert ast.dump(ast.parse(source.replace(fault.right, fault.wrong))) != ast.dump(
        ast.parse(source)
    )
