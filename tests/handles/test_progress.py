"""A running task's ``update_state``, as the harness shows it to ``watch`` and to operators."""

import json
import math
import threading
from datetime import date
from unittest import mock

import pytest
import sqlalchemy as sa
from celery import Celery, signature

from celery_sagas import Flow, Progress, RetryPolicy, workflow
from celery_sagas.tasks.progress import ProgressRows
from celery_sagas.tasks.runs import Run
from celery_sagas.worker.progress import ProgressWriter
from tests.support import wait_until

app = Celery(set_as_current=False)


@app.task(name="say", bind=True, shared=False)
def say(self, *metas):
    for meta in metas:
        self.update_state(state="BUSY", meta=meta)
    return len(metas)


@workflow(key="name")
async def saying(flow: Flow, name: str, metas: list[str]) -> int:
    return await flow.call(signature("say", metas))


def metas_in(updates):
    return [[each.meta for each in update.progress] for update in updates]


def begun(harness, *metas, code=say, **options):
    """A harness, and a watch that has reached the task's first update."""
    h = harness(saying, **options)
    h.stub("say", returns=code, after=60)
    watch = saying.delay("k", list(metas)).watch()
    assert next(watch).progress == []
    return h, watch, next(watch)


def test_watch_yields_each_change_and_nothing_once_the_task_has_ended(harness):
    h, watch, first = begun(harness, "a", "a", "b")
    [call] = h.sagas.calls.list()
    assert first.progress == call.progress == [Progress("say", call.id, "BUSY", "a")]
    assert metas_in(rest := list(watch)) == [["b"], [], []]
    assert (rest[-1].status, saying.handle("k").get()) == ("completed", 3)


def test_a_run_shows_only_its_own_calls_and_their_members(harness):
    @workflow
    async def chained(flow: Flow) -> None:
        flow.enqueue(signature("say", ["enqueued"]))
        await flow.call(signature("say", ["first"]) | signature("say", ["last"], immutable=True))

    h = harness(saying, chained)
    h.stub("say", returns=say, after=60)
    saying.delay("other", ["other"])
    assert list(filter(None, metas_in(chained.delay().watch()))) == [["first"], ["last"]]


def test_another_attempt_begins_with_no_progress(harness):
    @workflow
    async def retried(flow: Flow) -> None:
        await flow.call(signature("say"), retry=RetryPolicy(attempts=2))

    tries = []

    @Celery(set_as_current=False).task(bind=True, shared=False)
    def flaky(self):
        tries.append(self.request.id)
        self.update_state(meta=len(tries))
        if len(tries) == 1:
            raise ConnectionError

    harness(retried).stub("say", returns=flaky, after=60)
    assert metas_in(retried.delay().watch())[:4] == [[], [1], [], [2]]


def looped():
    (value := []).append(value)
    return value


@pytest.mark.every_database
@pytest.mark.parametrize(
    ("meta", "shown"),
    [
        ({"day": date(2030, 1, 2), 1: (math.nan,)}, {"day": "2030-01-02", "1": [None]}),
        (KeyError("page"), "KeyError('page')"),
        ("\x00 ü 🚚", "\x00 ü 🚚"),
        ("x" * 5000, None),
        ("\ud800", None),
        (looped(), None),
    ],
    ids=["shapes", "error", "text", "large", "surrogate", "loop"],
)
def test_no_meta_fails_the_task(harness, caplog, meta, shown):
    @Celery(set_as_current=False).task(bind=True, shared=False)
    def code(self):
        self.update_state(None, "BUSY", meta)

    _, watch, first = begun(harness, code=code, sagas_max_bytes=4000)
    assert [(each.state, each.meta) for each in first.progress] == [("BUSY", shown)]
    assert list(watch)[-1].status == "completed"
    assert ("is shown without its meta" in caplog.text) == (shown is None)


@pytest.mark.every_database
def test_erase_removes_it_and_a_later_update_does_not_bring_it_back(harness):
    h, watch, _ = begun(harness, "secret", "secret too")
    runtime = h.sagas._parts.runtime

    def stored():
        query = sa.text("SELECT count(progress) FROM celery_sagas_tasks WHERE endpoint = :name")
        with runtime.database.connect() as connection:
            return connection.scalar(query, {"name": runtime.settings.endpoint})

    assert stored() == 1
    with h._driver.paused():
        h.sagas.instances.erase(saying, "k")
        h._driver.stubs.give(h._driver.stubs.answers()[0], gradually=True)
    assert (stored(), metas_in(watch)) == (0, [[]])


def test_only_watch_reads_it(harness):
    begun(harness, "a")
    handle = saying.handle("k")
    with mock.patch.object(
        ProgressRows, "of_sagas", autospec=True, side_effect=ProgressRows.of_sagas
    ) as read:
        assert (handle.status, handle.fields, handle.ready()) == ("live", {}, False)
        assert not any(call.args[1] for call in read.call_args_list)
        assert metas_in(handle.watch(0)) == [["a"]]
        assert read.call_args.args[1]


def test_the_writer_skips_what_is_outdated_and_tries_the_last_update_again(caplog):
    written, has_reported = [], threading.Event()

    def store(runtime, run, stored):
        has_reported.wait(60)
        written.append(json.loads(stored)["meta"])
        if len(written) == 1:
            raise ConnectionError("The database is down.")
        return True

    writer = ProgressWriter(mock.Mock(**{"settings.max_bytes": 1000}))
    with (
        mock.patch("celery_sagas.worker.progress.store_progress", store),
        writer.following(say, Run({"job": "job"}, "id", "token", "worker")),
    ):
        say.apply(range(1000), task_id="id", throw=True)
        has_reported.set()
        wait_until(lambda: len(written) > 1, "the second try")
    assert written[1:] == [999]
    assert "The database is down." in caplog.text
