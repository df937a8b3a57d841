"""What the markers mean: which tests run, on which databases, and in what order.

A `pytestmark` in a conftest.py marks every test in that folder and below it.
"""

import gc
import math
import os
from collections import Counter

import pytest

from tests.support.servers import SERVERS, variable


def folder_marks(config, path):
    """The marks that conftest.py files give to a test file, the nearest folder's first."""
    for folder in path.parents:
        conftest = config.pluginmanager.get_plugin(str(folder / "conftest.py"))
        marks = getattr(conftest, "pytestmark", [])
        yield from marks if isinstance(marks, list) else [marks]


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="no slow tests, and no servers")
    parser.addoption(
        "--every-database", action="store_true", help="as if every test had that marker"
    )


def pytest_configure(config):
    # Tests make and drop classes, engines and apps by the thousand.
    gc.set_threshold(20_000)
    if config.option.fast:
        # Without CI, a test that needs a server is left out, where it would fail.
        for name in ("CI", *map(variable, SERVERS)):
            os.environ.pop(name, None)


def pytest_ignore_collect(collection_path, config):
    """Each process would otherwise spend seconds importing files that it will not run."""
    if config.option.fast and collection_path.match("test_*.py"):
        return any(mark.name == "slow" for mark in folder_marks(config, collection_path)) or None
    return None


def pytest_itemcollected(item):
    for mark in folder_marks(item.config, item.path):
        item.add_marker(mark)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    items.sort(key=wave)
    for item in items:
        # A folder's tests share servers and databases, which one process need start only once.
        shared = item.path if config.option.fast else item.path.parent
        item.add_marker(pytest.mark.xdist_group(f"{shared.parent.name}.{shared.stem}"))


def is_wanted(item):
    marks, option = {mark.name for mark in item.iter_markers()}, item.config.option
    if option.fast and "slow" in marks:
        return False
    return option.every_database or "every_database" in marks or "further_database" not in marks


def wave(item):
    mark = item.get_closest_marker("starts_early")
    return mark.kwargs["wave"] if mark else math.inf


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks all the tests and their modules.
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if config.option.fast:
        terminalreporter.line("Some slow tests were left out: `make test` runs them.")
    elif skipped := terminalreporter.stats.get("skipped"):
        terminalreporter.section("tests that were left out", yellow=True)
        reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:5}  {reason}")
