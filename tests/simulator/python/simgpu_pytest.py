"""The simulator's pytest plugin, which run.sh loads."""

import os
from collections.abc import Generator

import pytest


def pytest_sessionstart() -> None:
    """Tests that skip themselves where there is no GPU must not pass for a broken simulator."""
    import torch

    if not torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise pytest.UsageError("torch does not see the simulated GPU")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    deselected = [item for item in items if item.get_closest_marker("not_simulated")]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    """Work that a test leaves queued runs, and faults, in that test."""
    import torch

    try:
        return (yield)
    finally:
        for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            torch.cuda.synchronize(device)
