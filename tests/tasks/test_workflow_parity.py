"""Each generated canvas runs as it is, and again with workflows in the place of some tasks.

A workflow ends later than a task would, so members that run side by side may end in another order.
Every task is given the results of those before it, so equal arguments show an equal order.
"""

import json
import os
from collections import defaultdict

import pytest

from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.tasks.canvases import Caller
from tests.tasks.test_canvas_parity import UUID, as_current, drain, result_of, start
from tests.tasks.work import Journal

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CPendingDeprecationWarning")

SEEDS = list(map(str, range(int(os.environ.get("SAGAS_TEST_CANVASES", 20)))))
WAYS = ("apply_async", "enqueue", "call")
BUSY = (
    "select 1 from celery_sagas_messages where failed_at is null "
    "union all select 1 from celery_sagas_tasks where state in ('publishing', 'running')"
)


def swaps_for(seed):
    return (0.5, 1)[int(seed) % 2]


def plain(value, run):
    return UUID.sub("an id", json.dumps(value, sort_keys=True)).replace(f"{run}:", "")


def what_ran(entries, run):
    """A workflow's failure is a WorkflowFailed, whatever its code raised."""
    fields = ("label", "args", "kwargs", "errors")
    lines = (plain({name: each.get(name) for name in fields}, run) for each in entries)
    return sorted(line.replace("WorkflowFailed", "RuntimeError") for line in lines)


def settle(site, journal):
    def is_still():
        before = len(journal.entries("")), site.sql(BUSY)
        site.app.send_task("undone", queue=site.endpoint).get(timeout=300)
        drain(site, journal)
        return before == (len(journal.entries("")), []) and not site.sql(BUSY)

    site.wait_until(lambda: is_still() and is_still(), "every canvas to end")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    journal, redis = Journal(folder := tmp_path_factory.mktemp("swaps")), server_url("redis")
    settings = {"journal": str(folder), "result_backend": redis, "result_expires": 600}
    with (
        fresh_database("postgresql") as database_url,
        deployed("tests.tasks.canvases", database_url, redis, **settings) as site,
    ):
        site.worker(pool="solo", wait=False)
        cases = [(way, seed) for seed in SEEDS for way in ("tasks", *WAYS)]
        runs = {case: "-".join((site.endpoint, *case)) for case in cases}
        with as_current(site.app):
            found = {
                (way, seed): start(site, "apply_async", seed, run)
                if way == "tasks"
                else start(site, way, seed, run, swaps_for(seed))
                for (way, seed), run in runs.items()
            }
        settle(site, journal)
        entries = defaultdict(list)
        for entry in journal.entries(""):
            entries[entry["label"].partition(":")[0]].append(entry)
        for case, outcome in found.items():
            run = runs[case]
            outcome.ran = what_ran(entries[run], run)
            outcome.workflows = sum("is_workflow" in each for each in entries[run])
            if outcome.id:
                outcome.result = plain(result_of(site, outcome), run)
            elif state := site.sagas.state(Caller, run):
                outcome.refused, outcome.result = state.refused, plain(state.outcomes, run)
        yield found


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
def test_a_workflow_does_in_a_canvas_what_a_task_does(outcomes, way, seed):
    ours, theirs = outcomes[way, seed], outcomes["tasks", seed]
    assert ours.refused == (theirs.refused or (way == "call" and theirs.is_group))
    assert ours.ran == ([] if ours.refused else theirs.ran)
    if way != "call":
        assert ours.result == theirs.result
    elif not ours.refused:
        failed = theirs.result in ('"FAILURE"', '"PENDING"')
        assert ours.result == ('["failed"]' if failed else f"[{theirs.result}]")


def test_workflows_ran_and_failed(outcomes):
    swapped = [outcomes["apply_async", seed] for seed in SEEDS]
    assert sum(each.workflows for each in swapped) > len(SEEDS)
    assert any(each.workflows and each.result == '"FAILURE"' for each in swapped)
