"""Keeping a background loop going when one of its rows, or one of its jobs, raises."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from celery_sagas.api.errors import SagasError
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.rows import TaskRow
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import UNREADABLE, TaskRows

# How long a row is set aside, and how often the same problem is logged.
_PAUSE = timedelta(minutes=1)


@contextmanager
def reporting(runtime: Runtime, problem: str) -> Iterator[None]:
    """Log an error and go on after the block. A database's outage is left to the caller."""
    try:
        yield
    except Exception as error:
        # A test's clock goes with a test, which must hear of it.
        if fault_of(error) or runtime.pass_time:
            raise
        logged: dict[str, float] = runtime.shared.setdefault(reporting, {})
        if time.monotonic() >= logged.get(problem, 0):
            logged[problem] = time.monotonic() + _PAUSE.total_seconds()
            logger.exception("%s %s", problem, summary(error))


def process_each(
    runtime: Runtime, ids: Sequence[str], process: Callable[[Draft, Store, TaskRow], None]
) -> int:
    """Lock and process rows of ``tasks`` in one transaction. Returns how many could be locked.

    If that fails, each gets a transaction of its own. One that fails alone is set aside for a
    while, with its error, which makes ``sagas status`` fail.
    """

    def work(draft: Draft, store: Store) -> int:
        rows = TaskRows(store.sql).lock(ids, wait=False)
        for row in rows:
            if row.error == UNREADABLE:
                raise SagasError(UNREADABLE)
            process(draft, store, row)
        return len(rows)

    try:
        return runtime.commit(work) if ids else 0
    except Exception as error:
        if fault_of(error):
            raise
        if len(ids) == 1:
            runtime.transact_in_worker(partial(_set_aside, ids, summary(error)))
            return 1
    return sum(process_each(runtime, [id], process) for id in ids)


def _set_aside(ids: Sequence[str], error: str, store: Store) -> None:
    now = store.now()
    for job in TaskRows(store.sql).lock(ids):
        TaskRows(store.sql).update([job.id], error=error, check_at=now + _PAUSE)
        rows = job, *TaskRows(store.sql).lock_members([job.id])
        expired = [row.id for row in rows if row.held_until and row.held_until <= now]
        TaskRows(store.sql).update(expired, held_until=now + _PAUSE)
        names, fields = (job.type, job.key or job.message_id), {"message_id": job.message_id}
        logger.error("%s %s is set aside for a minute. %s", *names, error, extra=fields)
