"""Which tests `make test-fast`, `make test` and `make test-ci` run. Plain pytest runs them all."""

import gc
import os
from fnmatch import fnmatchcase

import pytest

from tests.support.servers import SERVERS, variable

TIERS = ("fast", "usual", "ci", "all")

#: The first tier to run a test, by the first pattern that its id starts with. The rest are fast.
FIRST_TIER = {
    # CI has these long scenarios on PostgreSQL, and no time to repeat them on other servers.
    "tests/faults/test_bad_neighbours.py::*mariadb": "all",
    "tests/faults/test_campaign.py::*postgresql-rabbitmq": "all",
    "tests/release/test_rolling_deploy.py::test_one_version*sqlite": "all",
    "tests/release/test_rolling_deploy.py::test_one_version*mysql": "all",
    "tests/monitor/test_fleet_in_browser.py::test_a_bulk*redis-mysql": "all",
    "tests/faults/test_checker.py": "fast",
    "tests/faults/test_guarantees_page.py": "fast",
    "tests/faults/test_campaign.py::*postgresql-redis": "usual",
    "tests/faults/test_contention.py::*postgresql": "usual",
    "tests/faults/": "ci",
    "tests/benchmarks/test_smoke.py": "ci",
    "tests/release/test_rolling_deploy.py": "ci",
    "tests/workers/test_demo.py::*from_a_wheel": "ci",
    # These start Python processes, at a second or more each.
    "examples/*/test_worker.py": "usual",
    "tests/calls/test_workers.py": "ci",
    "tests/console/test_demo.py": "usual",
    "tests/console/test_served_in_browser.py": "usual",
    "tests/contrib/test_django.py": "usual",
    "tests/contrib/test_examples.py": "usual",
    "tests/contrib/test_sentry.py": "usual",
    "tests/contrib/test_task_events.py": "usual",
    "tests/contrib/test_tracing.py": "usual",
    "tests/monitor/test_upgrade.py": "usual",
    "tests/release/": "usual",
    "tests/workers/": "usual",
}
#: The folders that take longest start first, so that the processes finish together.
LONGEST = ("faults", "engine", "release", "console", "contrib", "monitor", "workers", "store")


def first_tier(test_id):
    matches = (tier for start, tier in FIRST_TIER.items() if fnmatchcase(test_id, f"{start}*"))
    return next(matches, "fast")


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, default="all", help="leave out slower tests")


def pytest_configure(config):
    if config.option.tier == "fast":
        # Without CI, a test that needs a server is left out, where it would fail.
        for name in ("CI", *map(variable, SERVERS)):
            os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    wanted = TIERS[: TIERS.index(config.option.tier) + 1]
    config.hook.pytest_deselected(items=[i for i in items if first_tier(i.nodeid) not in wanted])
    items[:] = [item for item in items if first_tier(item.nodeid) in wanted]
    items.sort(key=lambda item: [*LONGEST, item.path.parent.name].index(item.path.parent.name))
    for item in items:
        # A folder's tests share servers and databases, which one process need start only once.
        shared = item.path.parent if config.option.tier in ("ci", "all") else item.path
        item.add_marker(pytest.mark.xdist_group(f"{shared.parent.name}.{shared.stem}"))


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks all the tests and their modules.
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if config.option.tier != "all":
        terminalreporter.line("Some slow tests were left out: `make test-all` runs them.")
