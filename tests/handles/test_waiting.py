"""Handles in real time, beside a real worker."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from celery_sagas import NotFound, WorkflowFailed
from tests.handles.orders import Go, order

ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}
PATIENCE = 120


def in_a_transaction(site):
    with Session(site.engine) as session:
        lost = order.apply_async([1], session=session)
        session.rollback()
        kept = order.apply_async([2], session=session)
        kept.send(Go(), session=session)
        with pytest.raises(NotFound, match="has not committed"):
            kept.ready()
        session.commit()
    assert kept.get(PATIENCE) == 4
    with pytest.raises(NotFound):
        lost.get(PATIENCE)


def from_many_threads(site):
    handles = [order.delay(number) for number in range(20)]
    with pytest.raises(TimeoutError):
        handles[0].get(0.01)
    database = site.sagas._parts.runtime.database
    with ThreadPoolExecutor(len(handles)) as threads:
        results = [threads.submit(each.get, PATIENCE) for each in handles]
        site.wait_until(lambda: all(e.running() for e in results))
        site.wait_until(lambda: database.engine.pool.checkedout() == len(database.kept))
        handles[0].abort("enough")
        for each in handles[1:]:
            each.send(Go())
        assert [each.result() for each in results[1:]] == list(range(2, 40, 2))
        assert "aborted: enough" in str(results[0].exception())


async def from_async_code(site):
    url = site.engine.url
    driver = f"{url.get_backend_name()}+{ASYNC_DRIVERS[url.get_backend_name()]}"
    engine = create_async_engine(url.set(drivername=driver), poolclass=sa.NullPool)
    async with AsyncSession(engine) as session, session.begin():
        handle = await order.aio.apply_async([21], session=session)
    stages = []
    async for update in handle.aio.watch(PATIENCE):
        stages += [update.fields["stage"]] if update.fields else []
        if update.status == "live":
            await handle.aio.send(Go())
    assert (stages, await handle.aio.get()) == (["waiting", "done"], 42)
    other = await order.aio.delay(1)
    with pytest.raises(TimeoutError):
        await other.aio.get(0.01)
    await other.aio.abort()
    with pytest.raises(WorkflowFailed):
        await other.aio.get(PATIENCE)
    assert (await other.aio.status(), await other.aio.ready()) == ("aborted", True)


@pytest.mark.every_database
def test_handles_follow_their_runs(deploy, database_url, any_broker_url):
    site = deploy("tests.handles.orders", database_url, any_broker_url)
    site.worker()
    in_a_transaction(site)
    from_many_threads(site)
    asyncio.run(from_async_code(site))
