"""Erasing the tasks that a saga caused, and the starts of it that still wait for a limit."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from celery_sagas.api.ids import new_id
from celery_sagas.api.outcomes import ERASED, Conclusion
from celery_sagas.api.workflow import continuation_name
from celery_sagas.engine import reports, unique
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Defer, EndJob, WakeOutbox
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.rows import ENDED, UNPLACED, Address, TaskRow
from celery_sagas.sagas.waiting_starts import LimitedStarts, started_by
from celery_sagas.store.sql import belongs_here, using
from celery_sagas.store.store import Store
from celery_sagas.store.tables import tasks
from celery_sagas.tasks.statements import COLUMNS, TaskRows, as_tasks

_t = tasks.c


class TaskErasure:
    """``names`` are all those under which the locked saga may be stored."""

    def __init__(
        self, draft: Draft, store: Store, address: Address, names: Collection[str]
    ) -> None:
        self._draft, self._sql, self._rows = draft, store.sql, TaskRows(store.sql)
        self._address, self._names, self._registry = address, names, draft.setup.registry
        self._addresses = {Address(name, address.key) for name in names}
        self._theirs = _t.saga_key == address.key, _t.saga_type.in_(names), belongs_here(tasks)

    def run(self) -> None:
        draft, rows = self._draft, self._lock()
        self._rows.delete([row.id for row in rows if row.kind == "spare"])
        jobs = [row for row in rows if row.kind != "spare" and not row.meta.is_continuation]
        for job in jobs:
            caller = job.meta.parent or job.meta.report_to
            if caller and job.owner not in self._addresses:
                draft.add(reports.failure(reports.without_job(caller), f"{job.type} was erased."))
        draft.extend(EndJob(job.id) for job in jobs if job.unique_key is None)
        for key in _unique_keys(jobs):
            self._withdraw(key, [job for job in jobs if job.unique_key == key])
        # A continuation still runs, to fail its signature, but passes no result on.
        erased = Conclusion.of("terminated", self._address.key, ERASED).dump()
        self._replace_results(erased)
        if kept := [row for row in rows if row.meta.is_continuation]:
            self._rows.conclude(kept, erased, draft.now)
            draft.add(WakeOutbox())

    def _replace_results(self, erased: bytes) -> None:
        """Follow each continuation that has gone out with one that erases what it has stored."""
        types = _t.type.in_([continuation_name(name) for name in self._names])
        sent = sa.select(*COLUMNS).where(*self._theirs, types, _t.state != "deferred")
        by_id = defaultdict(list)
        for row in as_tasks(self._sql.execute(using(sent, tasks, "tasks_saga"))):
            by_id[row.type, row.message_id].append(row)
        for (task, id), rows in by_id.items():
            if body := self._draft.setup.tasks.erasing(task, id):
                behind = tuple(row.id for row in rows if not row.has_ended)
                meta = TaskMeta(is_continuation=True, behind=behind)
                last = TaskRow(id, "task", task, None, body, {}, meta, id=new_id(), result=erased)
                self._draft.add(Defer(last.caused_by(self._address)))

    def _withdraw(self, key: str, jobs: list[TaskRow]) -> None:
        spares = self._rows.lock_spares([job.id for job in jobs])
        self._rows.delete([each.id for each in spares])
        wanted = [each for each in spares if not (each.is_cancelled or self._starts_it(each))]
        unique.withdraw(self._draft, key, {job.id for job in jobs}, wanted)

    def _lock(self) -> list[TaskRow]:
        """Unique keys are locked before their tasks, as a sender locks them."""
        select = sa.select(*COLUMNS).where(*self._theirs, _t.state.not_in(ENDED)).order_by(_t.id)
        caused, starts = using(select, tasks, "tasks_saga"), self._waiting_starts()
        for key in _unique_keys(as_tasks(self._sql.execute(caused)) + starts):
            self._draft.reader.lock_unique(key)
        found = {row.id: row for row in as_tasks(self._sql.execute(caused.with_for_update()))}
        for row in self._rows.lock([each.id for each in starts]):
            # A child that has just got its place is a message by now, and is erased as one.
            if (row.kind != "message" or row.state in UNPLACED) and self._starts_it(row):
                found[row.id] = row
        return list(found.values())

    def _waiting_starts(self) -> list[TaskRow]:
        """Find its starts that are children or signatures. Only their bodies hold their keys."""
        if (saga := self._registry.saga(self._address.saga_type)) is None:
            return []
        states = *UNPLACED, "deferred"
        rows = LimitedStarts(self._sql).in_states(self._draft.setup, saga, states)
        return list(filter(self._starts_it, rows))

    def _starts_it(self, row: TaskRow) -> bool:
        return not self._addresses.isdisjoint(started_by(self._draft.setup, row))


def _unique_keys(rows: list[TaskRow]) -> list[str]:
    return sorted({row.unique_key for row in rows if row.unique_key is not None})
