"""scripts/plant_faults.py is too slow for CI, but must keep up with the kernels' source."""

import runpy

import pytest
from support import ROOT

FAULTS = runpy.run_path(str(ROOT / "scripts/plant_faults.py"))["FAULTS"]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.kernel}: {fault.name}")
def test_each_fault_still_has_its_one_place(fault):
    assert (ROOT / fault.path).read_text().count(fault.right) == 1
