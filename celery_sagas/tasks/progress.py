"""Storing a running task's progress on its row, and reading it for handles."""

from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa

from celery_sagas.api import progress
from celery_sagas.api.progress import Progress
from celery_sagas.runtime import Runtime
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.sql import among, using
from celery_sagas.store.tables import calls, tasks
from celery_sagas.tasks.leases import LeaseRows
from celery_sagas.tasks.runs import Run
from celery_sagas.tasks.statements import HERE, is_in

_t, _c, _jobs = tasks.c, calls.c, tasks.alias("jobs")
_WITH_CALLS = tasks.join(_jobs, _jobs.c.id == sa.func.coalesce(_t.job_id, _t.id)).join(
    calls, _c.id == _jobs.c.call_id
)
# No more tasks run than the pools have slots, however many calls a workflow has made.
_OF_SAGAS = using(
    sa.select(_c.saga_id, _t.progress)
    .select_from(_WITH_CALLS)
    .where(HERE, _t.state == "running", _t.progress.is_not(None))
    .where(among(_c.saga_id, "ids"), _c.job_id == _jobs.c.id)
    .where(is_in(("running", "undoing"), _c.status))
    .order_by(_c.id, _t.id),
    tasks,
    "tasks_state",
)


def store_progress(runtime: Runtime, run: Run, stored: bytes) -> bool:
    """Returns False if the row is locked, or the run no longer has its lease."""
    lease = timedelta(seconds=runtime.settings.call_lease)
    with runtime.at_once() as store:
        return LeaseRows(store.sql).set_progress(run.row_id, run.token, stored, lease)


class ProgressRows(Part):
    def of_sagas(self, ids: Collection[str]) -> dict[str, list[Progress]]:
        """Read the progress of the sagas' running calls, in the order of the calls."""
        found = defaultdict(list)
        for saga_id, stored in self._sql.ask(_OF_SAGAS, ids=sorted(ids)) if ids else ():
            found[saga_id].append(progress.load(stored))
        return found
