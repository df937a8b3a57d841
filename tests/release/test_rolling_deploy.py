"""The released commit's workers and senders beside this code's, before and after it migrates."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.release.mixed_app import DEEDS, SIDES, TREES_VARIABLE, Case
from tests.support.site import ROOT


class Side:
    """One version's processes. Each says which code it loaded, with all that it does."""

    def __init__(self, name, site, trees, stack):
        self.name, self._site, self._tree = name, site, trees[name]
        self._env = {
            "PYTHONPATH": str(self._tree),
            "SAGAS_TEST_ENDPOINT": site.endpoint,
            TREES_VARIABLE: os.pathsep.join(str(trees[each]) for each in SIDES),
        }
        self._sender = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "tests.release.mixed_sender"],
                cwd=self._tree,
                env={**os.environ, **site.env(), **self._env},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def start_worker(self):
        settings = {"task_default_queue": f"{self._site.endpoint}.{self.name}"}
        return self._site.worker(cwd=self._tree, env=self._env, settings=settings, wait=False)

    def do(self, verb, message_id=None, **fields):
        print(json.dumps([verb, fields, message_id]), file=self._sender.stdin, flush=True)
        assert self._sender.stdout.readline().strip() == self.name


@pytest.fixture
def site(deploy, database_url, redis_url):
    site = deploy(
        "tests.release.mixed_app",
        database_url,
        redis_url,
        migrate=False,
        sagas_immediate_retries=0,
        sagas_retry_delays=[0.5] * 1000,
    )
    site.sql(DEEDS)
    return site


@pytest.fixture
def sides(site, released_tree):
    trees = {"released": released_tree, "new": ROOT}
    with ExitStack() as stack:
        yield {name: Side(name, site, trees, stack) for name in SIDES}


def deeds(site):
    return Counter(map(tuple, site.sql("SELECT deed, side FROM deeds")))


def count(site, rows):
    return site.sql(f"SELECT count(*) FROM celery_sagas_{rows}")[0][0]


def wait_until(site, condition, what):
    # Work that is put off keeps the engine busy, so only deeds count as progress.
    return site.wait_until(condition, what, progress=lambda: deeds(site))


def wait_for_deeds(site, wanted):
    def all_done():
        missing = set(wanted) - {deed for deed, _ in deeds(site)}
        assert not missing, sorted(missing)
        return True

    wait_until(site, all_done, "deeds")


def wait_until_nothing_is_left(site):
    tables = ("messages", "timeouts", "outbox", "waits")
    wait_until(site, lambda: not any(count(site, table) for table in tables), "empty tables")


BEGUN = [
    *(f"{name} begun" for name in ("notes", "timeout", "far", "call", "outcome", "undo")),
    "outcome room booked",
    *("undo flight booked", "undo room booked", "undo aborted"),
]
FINISHED = [
    *("notes queued", "notes retried", "notes parked", "late begun", "late held"),
    *("timeout fired", "far changed", "far fired"),
    *("call room booked", "call aborted", "call room cancelled", "call undone"),
    *("outcome aborted", "outcome room cancelled", "outcome undone"),
    *("undo room cancelled", "undo flight cancelled", "undo undone"),
]


@pytest.mark.parametrize("order", [SIDES, SIDES[::-1]], ids=" to ".join)
def test_one_version_finishes_all_that_the_other_began(site, sides, order):
    first, second = (sides[name] for name in order)
    first.do("migrate")
    worker = first.start_worker()
    first.do("Begin", name="notes")
    first.do("Begin", name="far", plan="far timeouts")
    for plan in ("timeout", "call", "outcome", "undo"):
        first.do("Begin", name=plan, plan=plan, not_on=first.name)
    for text in ("retried", "parked"):
        first.do("Note", name="notes", text=text, not_on=first.name)
    first.do("Note", "sent-twice", name="late", text="held")
    wait_for_deeds(site, BEGUN)
    wait_until(site, lambda: count(site, "messages WHERE failed_at IS NOT NULL"), "a parked one")
    retrying = "messages WHERE attempts > 0 AND failed_at IS NULL"
    wait_until(site, lambda: count(site, retrying) == 2, "a message and an outcome to be retried")
    wait_until(site, lambda: count(site, "messages WHERE held"), "a held message")
    assert worker.process.stop() == 0
    first.do("Note", name="notes", text="queued")

    site.sagas.migrate()
    [parked] = site.sagas.failed.list()
    second.start_worker()
    second.do("retry", parked.id)
    second.do("Note", "sent-twice", name="late", text="held")
    second.do("Begin", name="late")
    second.do("Note", name="far", text="changed")
    wait_for_deeds(site, FINISHED)
    wait_until_nothing_is_left(site)

    expected = [(deed, first.name) for deed in BEGUN] + [(deed, second.name) for deed in FINISHED]
    assert deeds(site) == Counter(expected)
    assert site.sagas.state(Case, "notes").steps == 4


def test_both_versions_at_one_saga_lose_and_double_nothing(site, sides):
    sides["released"].do("migrate")
    sides["released"].start_worker()
    sides["released"].do("Begin", name="hot")
    wait_for_deeds(site, ["hot begun"])
    sides["new"].do("migrate")
    sides["new"].start_worker()
    ticks = []

    def each_has_handled_messages_and_timeouts():
        for side in sides.values():
            for _ in range(5):
                ticks.append(f"tick {len(ticks)}")
                side.do("Note", ticks[-1], name="hot", text=ticks[-1])
        # Each also repeats a message that the other has sent.
        sides["released"].do("Note", ticks[-1], name="hot", text=ticks[-1])
        sides["new"].do("Note", ticks[-10], name="hot", text=ticks[-10])
        wait_for_deeds(site, [f"hot {tick}" for tick in ticks])
        shares = Counter((side, deed.endswith("fired")) for deed, side in deeds(site))
        return len(shares) == 4 and min(shares.values()) >= 10

    site.wait_until(each_has_handled_messages_and_timeouts)
    wait_until_nothing_is_left(site)

    expected = ["hot begun", *(f"hot {tick}{end}" for tick in ticks for end in ("", " fired"))]
    assert sorted(deed for deed, _ in deeds(site).elements()) == sorted(expected)
    assert site.sagas.state(Case, "hot").steps == len(expected)
