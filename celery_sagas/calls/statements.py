"""The tasks that sagas have called. These rows change only under their saga's lock."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from celery_sagas.engine.rows import STARTABLE, UNPLACED, CallRow, Runs
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.sql import MOST, among, belongs_here, delete_using, using
from celery_sagas.store.tables import calls, tasks

_c, _j = calls.c, tasks.c
_SELECT = sa.select(*columns_of(calls, CallRow)).where(belongs_here(calls))
_GET = using(_SELECT.where(among(_c.id, "ids")), calls)
_OF_JOB = _j.started_at, _j.retries + _j.failures + _j.deaths, _j.state
# With a join, a plan that was made while ``tasks`` was small could read all of it.
_JOB = using(sa.select(_j.id).where(_j.id == _c.job_id), tasks)
_others = calls.alias("others")
_OTHER = sa.select(_others.c.id).where(_others.c.saga_id == _c.saga_id, _others.c.id != _c.id)
_WITH_RUNS = _GET.add_columns(
    *(_JOB.with_only_columns(e).scalar_subquery() for e in _OF_JOB),
    using(_OTHER, _others, "calls_saga").limit(1).scalar_subquery(),
)
_BY_TASK = using(_SELECT.where(_c.task_id == sa.bindparam("task_of")), calls, "calls_task")
_OF_SAGA = using(
    _SELECT.where(_c.saga_id == sa.bindparam("saga"), _c.status == sa.bindparam("having")),
    calls,
    "calls_saga",
)
_NEWEST = _OF_SAGA.order_by(_c.position.desc()).limit(MOST)
_DELETE = delete_using(calls).where(among(_c.id, "ids"))


class CallRows(Part):
    def get(self, ids: list[str]) -> Rows:
        return self._sql.ask(_GET, ids=ids) if ids else ()

    def with_runs(self, ids: list[str]) -> Iterator[tuple[CallRow, Runs]]:
        """Read the calls and their jobs in one statement, which may share its round trip."""
        return _with_runs(self._sql.ask(_WITH_RUNS, ids=ids) if ids else ())

    def read(self, ids: list[str]) -> list[CallRow]:
        return rows_as(CallRow, self.get(ids))

    def find(self, call_id: str) -> list[CallRow]:
        """Find the calls that have this id, or whose task has it."""
        own = self.get([call_id] if call_id.isascii() and call_id.isprintable() else [])
        by_task = self._sql.ask(_BY_TASK, task_of=call_id)
        return rows_as(CallRow, [*own, *by_task])

    def of_saga(self, saga_id: str, statuses: Sequence[str], most: int | None) -> list[CallRow]:
        """For each status, all the calls, or only the last to have succeeded."""
        statement = _OF_SAGA if most is None else _NEWEST
        found = [
            self._sql.ask(statement, saga=saga_id, having=each, most=most) for each in statuses
        ]
        return [row for rows in found for row in rows_as(CallRow, rows)]

    def save(self, rows: Sequence[CallRow]) -> None:
        self._sql.insert(calls, rows, "replace", ("id",))

    def delete(self, ids: list[str]) -> None:
        if ids:
            self._sql.do(_DELETE, ids=ids)


def _with_runs(rows: Rows) -> Iterator[tuple[CallRow, Runs]]:
    for *columns, started_at, repeats, state, other in rows:
        [call] = rows_as(CallRow, [columns])
        yield call, Runs(started_at, repeats or 0, state in (*UNPLACED, *STARTABLE), other is None)
