"""Chooses the device, and prints the results as Markdown tables."""

from collections import defaultdict
from statistics import geometric_mean

import pytest
import torch
from architectures import ARCHITECTURES, Subject
from models import GPU_MODELS, MODELS
from race import SIMULATED
from tabulate import tabulate

_tables = defaultdict(list)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])


def pytest_generate_tests(metafunc):
    if "model_name" in metafunc.fixturenames:
        on_gpu = metafunc.config.getoption("--device") == "cuda"
        metafunc.parametrize("model_name", GPU_MODELS if on_gpu else MODELS)


@pytest.fixture
def device(request):
    torch.manual_seed(0)
    return request.config.getoption("--device")


@pytest.fixture(scope="session", params=ARCHITECTURES)
def subject(request):
    """Each architecture in turn, built once for all the benchmarks that take it."""
    return Subject(request.param, request.config.getoption("--device"))


@pytest.fixture(params=[1, 2], ids="{}_threads".format)
def threads(request, device):
    if device == "cuda" and request.param == 1:
        pytest.skip("the GPU does the work")
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def record(benchmark):
    """Adds a row to a table, and to pytest-benchmark's JSON."""

    def add(table, row):
        benchmark.extra_info.update(row, table=table)
        _tables[table].append(row)

    return add


def pytest_terminal_summary(terminalreporter):
    if SIMULATED:
        terminalreporter.write_line("\nThis ran on the simulator. No time here is a GPU's.")
    for title, rows in _tables.items():
        terminalreporter.write_line(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', intfmt=',')}")
        if title.startswith("Architectures") and all(row.get("lead") for row in rows):
            mean = geometric_mean(row["lead"] for row in rows)
            terminalreporter.write_line(f"\nGeometric mean of the lead: {mean:.2f}")
