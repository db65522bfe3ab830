"""Long runs of the drop-ins keep no memory and no references."""

import pytest
from dropins import ALL
from leak_check import leaks, needs_glibc
from torch import nn


@needs_glibc
@pytest.mark.parametrize("driver", ALL)
def test_updates_leave_nothing_behind(driver):
    model = nn.Linear(2, 2)
    assert not leaks(driver.constant(model, 0.9).update, 2000, [model, *model.parameters()])
