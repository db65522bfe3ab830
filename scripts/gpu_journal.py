"""A pytest plugin that writes a JSON line for each test as it ends, so a stopped run loses none."""

import json
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", help="the file to write")
    parser.addoption("--first-cases", action="store_true", help="one case of each test function")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to their controller
        config.pluginmanager.register(Journal(config.getoption("--journal")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--first-cases"):
        first: dict[str, pytest.Item] = {}
        for item in items:
            first.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = first.values()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Generator[None, None, None]:
    yield
    if benchmark := getattr(item, "funcargs", {}).get("benchmark"):
        item.user_properties.append(("figures", benchmark.extra_info))


class Journal:
    def __init__(self, path: str) -> None:
        self.path = path

    def _write(self, report: Any) -> None:
        entry = {"test": report.nodeid, "outcome": report.outcome}
        entry |= dict(getattr(report, "user_properties", ()))
        if report.skipped and isinstance(report.longrepr, tuple | list):
            entry["reason"] = report.longrepr[2].removeprefix("Skipped: ")
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps(entry, default=str), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report)
