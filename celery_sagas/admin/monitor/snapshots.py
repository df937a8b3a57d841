"""Correct the list of timeouts from a page of an endpoint's snapshot.

A page was read after it was asked for, so it overrules whatever the monitor knew before asking,
even a higher version: the endpoint may have been restored from a backup. What the monitor has
learnt since may be newer than the page, and is left for the next sync to check.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from celery_sagas.admin.monitor import state
from celery_sagas.admin.monitor.endpoints import (
    AFTER_DOUBT,
    BETWEEN_PAGES,
    BETWEEN_SYNCS,
    pending_of,
)
from celery_sagas.admin.monitor.reports import Report, SnapshotPage
from celery_sagas.admin.monitor.tables import endpoints, reports, timeouts
from celery_sagas.broker.snapshots import MOST_ERASURES, MOST_TIMEOUTS

_e, _r, _t = endpoints.c, reports.c, timeouts.c
# A page may cover any number of timeouts that are gone. One transaction looks at this many.
_MOST_COMPARED = 2 * MOST_TIMEOUTS
# An answer that took longer may have left much unchecked, so another sync follows at once.
_PROMPT = timedelta(seconds=10)


def apply_page(connection: sa.Connection, now: datetime, page: SnapshotPage) -> None:
    """Ignore it unless it is the answer that the endpoint's sync is waiting for."""
    awaited = (_e.name == page.endpoint, _e.request_id == page.request_id)
    sync = connection.execute(sa.select(endpoints).where(*awaited)).first()
    if sync is None:
        return
    last, has_corrected = page.last, False
    if page.timeouts is not None:
        last, has_corrected = _Comparison(connection, now, page, sync.asked_at).run(sync.position)
    wanted = sync.wanted or now - sync.asked_at > _PROMPT
    hurried = sync.hurried or has_corrected
    if len(page.erasure_ids) == MOST_ERASURES:
        pause = timedelta()
    elif last is None:
        pause = AFTER_DOUBT if wanted else BETWEEN_SYNCS
    else:
        pause = timedelta() if hurried or wanted else BETWEEN_PAGES
    progress = endpoints.update().values(
        position=last,
        request_id=None,
        asked_at=None,
        ask_at=now + pause,
        answered_at=now,
        checked_at=sync.started_at if last is None else sync.checked_at,
        wanted=wanted,
        hurried=hurried,
        unread=False,
        erasures={"ids": page.erasure_ids},
    )
    connection.execute(progress.where(*awaited))


class _Comparison:
    def __init__(
        self, connection: sa.Connection, now: datetime, page: SnapshotPage, asked_at: datetime
    ) -> None:
        self._connection, self._now, self._page, self._asked_at = connection, now, page, asked_at

    def run(self, after: str) -> tuple[str | None, bool]:
        """Return the id at which the comparison ended, and whether it corrected anything."""
        connection, last = self._connection, self._page.last
        query = pending_of(self._page.endpoint, after).limit(_MOST_COMPARED)
        query = query if last is None else query.where(_t.id <= last)
        listed: Sequence[str] = connection.scalars(query).all()
        if len(listed) == _MOST_COMPARED:
            last = listed[-1]
        theirs = {
            str(each.timeout_id): each
            for each in self._page.timeouts or ()
            if last is None or str(each.timeout_id) <= last
        }
        found = connection.execute(sa.select(timeouts).where(_t.id.in_({*listed, *theirs})))
        ours = {row.id: row for row in found.mappings()}
        completed = self._completed_since_asking(list(theirs.values()))
        corrections, is_filled_in = [], False
        for id in {*listed, *theirs}:
            row, entry = ours.get(id), theirs.get(id)
            if row and entry and _is_same(row, entry):
                is_filled_in |= self._fill_in(row, entry)
            elif row and row["received_at"] >= self._asked_at:
                continue
            elif entry and entry.saga_id not in completed:
                corrections.append(entry)
            elif row and not entry:
                corrections.append(self._gone(row))
        self._store(corrections)
        return last, bool(corrections) or is_filled_in

    def _completed_since_asking(self, entries: Sequence[Report]) -> set[str]:
        sagas = _r.saga_id.in_({each.saga_id for each in entries})
        lately = (sagas, _r.kind == "completed", _r.received_at >= self._asked_at)
        return set(self._connection.scalars(sa.select(_r.saga_id).where(*lately)))

    def _fill_in(self, row: sa.RowMapping, entry: Report) -> bool:
        """Store what no report tells, or what an earlier release of the monitor did not keep."""
        its_row, is_paused = timeouts.update().where(_t.id == row["id"]), self._is_paused(entry)
        if row["paused"] != is_paused:
            self._connection.execute(its_row.values(paused=is_paused))
        if row["trigger_id"] is None:
            details = {name: getattr(entry, name) for name in state.DETAILS}
            self._connection.execute(its_row.values(details))
            its_report = reports.update().where(_r.id == row["schedule_report"])
            self._connection.execute(its_report.values(payload=entry.payload, **details))
        return bool(row["paused"] != is_paused or row["trigger_id"] is None)

    def _is_paused(self, entry: Report) -> bool:
        return entry.timeout_id in self._page.paused

    def _gone(self, row: sa.RowMapping) -> Report:
        same = ("endpoint", "address", "saga_type", "saga_id", "key", "type", "version")
        known = {name: row[name] for name in same}
        return Report("gone", changed_at=self._page.read_at, timeout_id=row["id"], **known)

    def _store(self, corrections: list[Report]) -> None:
        connection, stamp = self._connection, {"received_at": self._now}
        if not corrections:
            return
        by_id = {each.id: each for each in corrections}
        connection.execute(reports.delete().where(_r.id.in_(by_id)))
        history = [vars(each) | stamp for each in corrections]
        connection.execute(reports.insert(), history)
        if gone := [{"its": e.timeout_id, "by": id} for id, e in by_id.items() if e.kind == "gone"]:
            end = timeouts.update().where(_t.id == sa.bindparam("its"))
            values = {"status": "gone", "latest_report": sa.bindparam("by"), **stamp}
            connection.execute(end.values(values), gone)
        if found := [each for each in corrections if each.kind == "found"]:
            rows = [
                {**state.timeout_row([each], ()), "paused": self._is_paused(each), **stamp}
                for each in found
            ]
            connection.execute(timeouts.delete().where(_t.id.in_([row["id"] for row in rows])))
            connection.execute(timeouts.insert(), rows)


def _is_same(row: sa.RowMapping, entry: Report) -> bool:
    held = (row["status"], row["endpoint"], row["version"], row["due_at"])
    told = ("pending", entry.endpoint, entry.version, entry.due_at)
    return held == told and row["trigger_id"] in (None, entry.trigger_id)
