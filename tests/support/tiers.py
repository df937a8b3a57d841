"""Which tests `make test-fast` runs, and the order in which `make test` runs them all."""

import gc
import os
from fnmatch import fnmatchcase

import pytest

from tests.support.servers import SERVERS, variable

#: What `make test-fast` leaves out, by the start of a test's id.
SLOW = (
    # These start servers, build packages, or start several Python processes each.
    "tests/faults/",
    "tests/benchmarks/test_smoke.py",
    "tests/calls/test_endings.py",
    "tests/calls/test_workers.py",
    "tests/release/",
    "examples/*/test_worker.py",
    # These try hundreds of generated cases, or fill large tables.
    "tests/engine/test_savepoints.py::test_an_effect_is_kept",
    "tests/model/test_generated_values.py",
    "tests/model_based/",
    "tests/store/test_growth.py",
    "tests/testing/test_explore.py",
    "tests/workflows/generated/",
    # These take seconds each.
    "tests/engine/test_failures.py::test_racing",
    "tests/engine/test_fairness.py",
    "tests/engine/test_time_limits.py",
    "tests/handles/test_progress_on_workers.py",
    "tests/tasks/test_serializers.py",
    # What stands around the engine.
    "tests/broker/",
    "tests/cli/",
    "tests/console/",
    "tests/contrib/",
    "tests/limits/",
    "tests/monitor/",
    "tests/operations/",
    "tests/workers/",
)
#: The folders that take longest start first, so that the processes finish together.
LONGEST = (
    "faults",
    "engine",
    "release",
    "console",
    "contrib",
    "calls",
    "workflows",
    "generated",
    "testing",
    "monitor",
    "workers",
    "store",
)


def is_left_out(config, test_id):
    return config.option.fast and any(fnmatchcase(test_id, f"{start}*") for start in SLOW)


def pytest_ignore_collect(collection_path, config):
    """Each process would otherwise spend seconds importing files that it will not run."""
    if config.option.fast and fnmatchcase(collection_path.name, "test_*.py"):
        return is_left_out(config, collection_path.relative_to(config.rootpath).as_posix()) or None
    return None


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the slower tests")


def pytest_configure(config):
    # Tests make and drop classes, engines and apps by the thousand.
    gc.set_threshold(20_000)
    if config.option.fast:
        # Without CI, a test that needs a server is left out, where it would fail.
        for name in ("CI", *map(variable, SERVERS)):
            os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[i for i in items if is_left_out(config, i.nodeid)])
    items[:] = [item for item in items if not is_left_out(config, item.nodeid)]
    items.sort(key=lambda item: [*LONGEST, item.path.parent.name].index(item.path.parent.name))
    for item in items:
        # A folder's tests share servers and databases, which one process need start only once.
        shared = item.path if config.option.fast else item.path.parent
        item.add_marker(pytest.mark.xdist_group(f"{shared.parent.name}.{shared.stem}"))


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks all the tests and their modules.
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if config.option.fast:
        terminalreporter.line("Some slow tests were left out: `make test` runs them.")
