"""The leases on inline calls, which a wake-up takes in groups, all under its own token."""

from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.runtime import Runtime
from celery_sagas.store.dialects.base import Part, Rows
from celery_sagas.store.sql import LATER, MOST, NOW, Sweep, among, one_plan, update_using, using
from celery_sagas.store.store import Store
from celery_sagas.store.tables import tasks
from celery_sagas.tasks.jobs import Job
from celery_sagas.tasks.statements import HERE, TaskRows

_t = tasks.c


def _in_state(state: str) -> sa.Select[tuple[str]]:
    found = sa.select(_t.id).where(HERE, _t.state == state).order_by(_t.check_at)
    return one_plan(using(found, tasks, "tasks_state"))


_READY = _in_state("ready")
_ANY_READY = _READY.limit(1)
_TAKE = Sweep(
    update_using(tasks).values(
        state="running",
        worker=sa.bindparam("holder"),
        token=sa.bindparam("claim"),
        held_until=LATER,
        started_at=NOW,
    ),
    _READY.limit(MOST).with_for_update(skip_locked=True),
    _t.id,
    _t.type,
    _t.body,
    _t.meta,
)
_HELD = _in_state("running").where(among(_t.token, "tokens"))
_RENEW = Sweep(
    update_using(tasks).values(held_until=LATER), _HELD.with_for_update(skip_locked=True)
)


class InlineJob(NamedTuple):
    id: str
    name: str
    body: bytes
    meta: TaskMeta


class InlineRows(Part):
    def take(
        self, token: str, worker: str, most: int, lease: timedelta
    ) -> tuple[list[InlineJob], bool]:
        """Lease the calls that have waited longest. Also returns whether others are left."""
        given = {"claim": token, "holder": worker, "most": most}
        taken = self._sql.sweep(_TAKE, **given, **self._sql.after(lease))
        left = self.any_ready()
        return sorted(map(InlineJob._make, taken), key=lambda job: job.id), any(left)

    def renew(self, tokens: Collection[str], lease: timedelta) -> None:
        if tokens:
            self._sql.sweep(_RENEW, tokens=list(tokens), **self._sql.after(lease))

    def held(self, token: str) -> list[str]:
        return [id for (id,) in self._sql.ask(_HELD, tokens=[token])]

    def any_ready(self) -> Rows:
        return self._sql.ask(_ANY_READY)


def give_back(token: str, ids: Collection[str], to_broker: bool, runtime: Runtime) -> None:
    """Let another worker run these calls, none of which has been started."""

    def work(draft: Draft, store: Store) -> None:
        for row in TaskRows(store.sql).lock(ids):
            if row.token == token:
                Job(draft, store, row).give_back(to_broker=to_broker)

    runtime.commit(work)


def recover(runtime: Runtime, token: str) -> None:
    """See to the calls of a wake-up whose process has died, before their leases run out."""

    def work(draft: Draft, store: Store) -> None:
        for row in TaskRows(store.sql).lock(InlineRows(store.sql).held(token)):
            if row.token == token:
                Job(draft, store, row).recover([row])

    runtime.commit(work)
