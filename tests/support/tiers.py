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
    "tests/faults/test_campaign.py::*mariadb-redis": "all",
    "tests/faults/test_frozen_workers.py::test_a_frozen*mariadb-claiming": "all",
    "tests/faults/test_paid_in_time.py::*rabbitmq": "all",
    "tests/model_based/test_engine_against_model.py::*mariadb": "all",
    "tests/workers/test_two_workers.py::test_exactly*rabbitmq": "all",
    "tests/monitor/test_fleet_in_browser.py::*redis-mysql": "all",
    "tests/calls/test_workers.py::*mysql": "all",
    "tests/calls/test_endings.py::*spawn": "all",
    "tests/calls/test_endings.py::*solo": "all",
    "tests/contrib/test_django.py::*psycopg2": "all",
    "tests/contrib/test_django.py::test_a_worker_keeps*postgresql-gevent": "all",
    "tests/contrib/test_django.py::test_a_worker_keeps*mysql": "all",
    "tests/databases/test_schemas.py::*pg8000": "all",
    "tests/engine/test_savepoints.py::test_an_effect_is_kept*sqlite": "all",
    "tests/engine/test_savepoints.py::test_an_effect_is_kept*mysql-sagas.": "all",
    "tests/faults/test_connections.py::*mariadb": "all",
    "tests/faults/test_contention.py::*mariadb": "all",
    "tests/faults/test_paid_in_time.py::*mariadb": "all",
    "tests/store/test_growth.py::*mysql": "all",
    "tests/store/test_growth.py::*sqlite": "all",
    # CI kills a bulk change half way on the command line, and has no time to repeat that.
    "tests/console/test_served_in_browser.py::test_a_bulk_move_whose_server_is_killed": "all",
    "tests/monitor/test_fleet_in_browser.py::test_a_bulk_move_whose_monitor_is_killed": "all",
    "tests/faults/test_checker.py": "fast",
    "tests/faults/test_guarantees_page.py": "fast",
    "tests/faults/test_contention.py::test_a_thousand*postgresql": "usual",
    "tests/faults/": "ci",
    "tests/benchmarks/test_smoke.py": "ci",
    # These build packages, or start several Python processes each.
    "tests/calls/test_endings.py": "ci",
    "tests/calls/test_workers.py": "ci",
    "tests/console/test_demo.py": "ci",
    "tests/contrib/test_django.py::*under_djangos_runner": "usual",
    "tests/contrib/test_django.py": "ci",
    "tests/contrib/test_django_pool.py": "ci",
    "tests/contrib/test_examples.py": "ci",
    "tests/contrib/test_tracing.py": "ci",
    "tests/monitor/test_upgrade.py": "ci",
    "tests/release/test_public_api.py": "usual",
    "tests/release/test_stored.py": "usual",
    "tests/release/": "ci",
    "tests/workers/test_demo.py": "ci",
    "examples/overdue_invoices/test_worker.py": "usual",
    "examples/*/test_worker.py": "ci",
    # These try hundreds of generated cases, or fill large tables.
    "tests/engine/test_savepoints.py::test_an_effect_is_kept": "ci",
    "tests/model/test_generated_values.py": "ci",
    "tests/model_based/": "ci",
    "tests/store/test_growth.py": "ci",
    "tests/testing/test_explore.py": "ci",
    "tests/workflows/generated/": "ci",
    # These take seconds each.
    "tests/engine/test_failures.py::test_racing": "usual",
    "tests/engine/test_fairness.py": "usual",
    "tests/engine/test_time_limits.py": "usual",
    "tests/tasks/test_serializers.py": "usual",
    # What stands around the engine.
    "tests/broker/": "usual",
    "tests/cli/": "usual",
    "tests/console/": "usual",
    "tests/contrib/": "usual",
    "tests/limits/": "usual",
    "tests/monitor/": "usual",
    "tests/operations/": "usual",
    "tests/workers/": "usual",
}
#: The folders that take longest start first, so that the processes finish together.
LONGEST = ("faults", "engine", "release", "console", "contrib", "monitor", "workers", "store")


def first_tier(test_id):
    matches = (tier for start, tier in FIRST_TIER.items() if fnmatchcase(test_id, f"{start}*"))
    return next(matches, "fast")


def is_wanted(config, tier):
    return TIERS.index(tier) <= TIERS.index(config.option.tier)


def pytest_ignore_collect(collection_path, config):
    """Each process would otherwise spend seconds importing files that it will not run."""
    if not fnmatchcase(collection_path.name, "test_*.py") or config.option.tier == "all":
        return None
    path = collection_path.relative_to(config.rootpath).as_posix()
    parts = (tier for start, tier in FIRST_TIER.items() if start.startswith(f"{path}::"))
    return None if any(is_wanted(config, tier) for tier in (first_tier(path), *parts)) else True


def pytest_addoption(parser):
    parser.addoption("--tier", choices=TIERS, default="all", help="leave out slower tests")


def pytest_configure(config):
    # Tests make and drop classes, engines and apps by the thousand.
    gc.set_threshold(20_000)
    if config.option.tier == "fast":
        # Without CI, a test that needs a server is left out, where it would fail.
        for name in ("CI", *map(variable, SERVERS)):
            os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    wanted = [tier for tier in TIERS if is_wanted(config, tier)]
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
