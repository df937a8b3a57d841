"""Progress from real workers."""

import asyncio
from contextlib import contextmanager

import pytest

from celery_sagas.console import create_console
from tests.handles.reporting import reported
from tests.operations.desk import Desk
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["postgresql-prefork", "mysql-gevent", "sqlite-threads"])
def site(request, tmp_path_factory):
    """Only the last has a result backend."""
    database, pool = request.param.split("-")
    redis = server_url("redis")
    settings = {"result_backend": redis if database == "sqlite" else None}
    with (
        fresh_database(database, tmp_path_factory.mktemp("progress")) as url,
        deployed("tests.handles.reporting", url, redis, **settings) as site,
    ):
        site.worker(pool=pool, concurrency=2)
        yield site


def has_counted(update):
    return any(each.meta["done"] == 2000 for each in update.progress)


@contextmanager
def held(task, folder):
    """A handle whose task ends after the block."""
    handle = reported.delay(task, str(folder / "gate"))
    try:
        yield handle
    finally:
        (folder / "gate").touch()
    assert handle.get(60) == "done"


def test_the_last_of_many_updates_reaches_watchers_and_operators(site, tmp_path):
    with held("count", tmp_path) as handle:
        [progress] = next(filter(has_counted, handle.watch(60))).progress
        [call] = site.sagas.calls.list()
        assert call.progress == [progress]
        if site.app.conf.result_backend:
            assert site.app.AsyncResult(progress.task_id).info == progress.meta
        client = create_console(site.sagas, auth=False).test_client()
        assert client.get(f"/api/calls/{call.id}").json["progress"] == [vars(progress)]
        page = client.get(f"/calls/{call.id}").text
        assert "COUNTING" in page and "&lt;b&gt;rows" in page and "<b>rows" not in page
        for command in (["list"], ["show", call.id]):
            assert 'COUNTING {"done": 2000' in Desk(site).run("calls", *command).output
    assert site.sql("SELECT count(progress) FROM celery_sagas_tasks") == [(0,)]


@pytest.mark.parametrize("task", ["in_a_thread", "awaited"])
def test_a_tasks_thread_and_an_async_task_report(site, tmp_path, task):
    async def counted(handle):
        update = await anext(each async for each in handle.aio.watch(60) if has_counted(each))
        return update.progress[0].task

    with held(task, tmp_path) as handle:
        assert asyncio.run(counted(handle)) == task
