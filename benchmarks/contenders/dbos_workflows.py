"""DBOS workflows. Runs in an environment of its own: see requirements-dbos.txt.

Workflows that wait are coroutines, so that they hold no thread, and the queue is polled ten times
as often as by default.
"""

import asyncio
import sys
import time
from datetime import datetime
from functools import cache

from dbos import DBOS, DBOSClient, SQLAlchemyDatasource, run_dbos_database_migrations

from benchmarks.contenders import Stored, tables
from benchmarks.contenders.counting import STEPS, next_step
from benchmarks.marks import mark
from benchmarks.trial import current

MONTH = 30 * 24 * 3600
trial = current()


@DBOS.step()
def write_alert(number: str) -> None:
    with tables.engine.begin() as connection:
        connection.execute(tables.ledger.insert(), {"number": number})
        mark("alert", number)


@DBOS.workflow(name="invoice")
async def invoice(number: str, due: float, alert: bool) -> None:
    mark("issued", number)
    if await DBOS.recv_async(timeout_seconds=max(0, due - time.time())):
        mark("paid", number)
        return
    mark("overdue", number)
    if alert:
        await asyncio.to_thread(write_alert, number)


@DBOS.workflow(name="expiry")
async def expiry(name: str, number: str) -> None:
    await DBOS.sleep_async(MONTH)
    await DBOS.send_async(name, number, topic="expired")


@DBOS.workflow(name="account")
async def account(name: str) -> None:
    while number := await DBOS.recv_async(timeout_seconds=MONTH):
        mark("ordered", number)
        await DBOS.start_workflow_async(expiry, name, number)


@DBOS.step()
def count_up(done: int, number: str) -> int:
    return next_step(done, number)


@DBOS.workflow(name="five_tasks")
def five_steps(number: str) -> None:
    """DBOS's own way: the steps run in the workflow's process, with no queue between them."""
    done = 0
    for _ in range(STEPS):
        done = count_up(done, number)


@DBOS.workflow(name="queued_step")
async def queued_step(done: int, number: str) -> int:
    return next_step(done, number)


@DBOS.workflow(name="five_queued")
async def five_queued(number: str) -> None:
    done = 0
    for _ in range(STEPS):
        handle = await DBOS.enqueue_workflow_async("work", queued_step, done, number)
        done = await handle.get_result(polling_interval_sec=0.5)


def declare_five_rows() -> None:
    """A datasource's transaction commits a step's row once, as `flow.step` does."""
    source = SQLAlchemyDatasource.create(trial.database_url)

    @source.transaction(isolation_level="READ COMMITTED")
    def write_row(done: int, number: str) -> int:
        source.sql_session().execute(tables.ledger.insert(), {"number": number})
        return next_step(done, number)

    @DBOS.workflow(name="five_rows")
    def five_rows(number: str) -> None:
        done = 0
        for _ in range(STEPS):
            done = write_row(done, number)


@cache
def client() -> DBOSClient:
    return DBOSClient(system_database_url=trial.database_url)


def start(workflow: str, workflow_id: str, *arguments: object, queue: str = "work") -> None:
    options = {"queue_name": queue, "workflow_name": workflow, "workflow_id": workflow_id}
    client().enqueue(options, *arguments)


def prepare() -> None:
    run_dbos_database_migrations(trial.database_url)
    SQLAlchemyDatasource.create(trial.database_url)
    start("account", "hot", "hot")


def worker_command(index: int) -> list[str]:
    return [sys.executable, "-m", __name__, str(index)]


def issue(number: str, due: datetime, alert: bool = False) -> None:
    start("invoice", number, number, due.timestamp(), alert)


def issue_into_backlog(number: str, due: datetime) -> None:
    start("invoice", number, number, due.timestamp(), False, queue="backlog")


def pay(number: str) -> None:
    client().send(number, "paid")


def order(account: str, number: str) -> None:
    client().send(account, number)


def begin(process: str, number: str) -> None:
    start(process, number, number, queue="backlog")


def stored() -> Stored:
    workflows = "dbos.workflow_status WHERE name NOT IN ('account', 'queued_step') AND status ="
    waiting = tables.count(f"{workflows} 'PENDING'")
    return Stored(waiting, tables.count(f"{workflows} 'SUCCESS'"), tables.written())


async def serve(index: str) -> None:
    config = {
        "name": "bench",
        "system_database_url": trial.database_url,
        "executor_id": index,
        "log_level": "WARNING",
        "max_executor_threads": trial.options.get("threads", 4),
    }
    DBOS(config=config)
    declare_five_rows()
    DBOS.launch()
    await DBOS.register_queue_async("work", polling_interval_sec=0.1)
    # With no bound, the first process to poll takes a whole backlog, and the other stays idle.
    # Workflows that wait for long would fill the bound, so they have the queue above.
    await DBOS.register_queue_async("backlog", polling_interval_sec=0.1, worker_concurrency=50)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
