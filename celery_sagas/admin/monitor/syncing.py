"""Ask endpoints for the pages of their snapshots, one page at a time for each."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.monitor.endpoints import doubt, pending_of
from celery_sagas.admin.monitor.store import MonitorStore, Row
from celery_sagas.admin.monitor.tables import endpoints, timeouts
from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.api.ids import new_id
from celery_sagas.broker.snapshots import MOST_TIMEOUTS, SnapshotRequest, checksum
from celery_sagas.engine.rows import OutboxRow

_e, _t = endpoints.c, timeouts.c
# A request is repeated after half the time that it has waited, within these bounds.
_SOONEST, _LATEST = timedelta(seconds=10), timedelta(minutes=5)
# A timeout that is this late may have fired unreported, or its saga may have been paused.
_SUSPECT_AFTER = timedelta(seconds=10)


class Syncer:
    """`send` publishes a request, and `waiting` says how many messages a queue holds."""

    page_size = MOST_TIMEOUTS

    def __init__(
        self, store: MonitorStore, send: Callable[[OutboxRow], None], waiting: Callable[[str], int]
    ) -> None:
        self._store, self._send, self._waiting = store, send, waiting

    def ask(self) -> None:
        """Send each request that is due, for the first time or again."""
        due = sa.select(_e.name).where(_e.ask_at <= self._store.now()).order_by(_e.ask_at)
        for each in self._store.rows(due):
            if sync := self._claim(each["name"]):
                self._ask(sync)

    def doubt_the_late(self) -> None:
        """Sync with each endpoint whose earliest timeout fell due after the last sync began."""
        now = self._store.now()
        earliest = sa.select(_t.due_at).where(_t.status == "pending", _t.endpoint == _e.name)
        first = earliest.where(~_t.paused).order_by(_t.due_at).limit(1).scalar_subquery()
        late = sa.select(_e.name).where(first.between(_e.checked_at, now - _SUSPECT_AFTER))
        # A sync that began after that time will tell.
        if rows := self._store.rows(late.where(~_e.wanted, _e.started_at <= first)):
            with self._store.writing() as connection:
                doubt(connection, now, [row["name"] for row in rows])

    def _claim(self, name: str) -> Row | None:
        """Note that the endpoint is being asked, unless another monitor just has."""
        with self._store.writing() as connection:
            now = self._store.now()
            due = sa.select(endpoints).where(_e.name == name, _e.ask_at <= now)
            if (sync := connection.execute(due).mappings().first()) is None:
                return None
            values = _next_request(sync, now)
            connection.execute(endpoints.update().where(_e.name == name).values(values))
        return {**sync, **values, "is_repeat": sync["request_id"] is not None}

    def _ask(self, sync: Row) -> None:
        try:
            # A request is not lost while its queue holds messages, and copies would pile up.
            unread = sync["is_repeat"] and self._waiting(sync["address"]) > 0
            if not unread:
                self._send(self._request(sync).addressed_to(sync["address"]))
        except BrokerUnavailable:
            self._record(sync, ask_at=self._store.now())
            raise
        if unread != sync["unread"]:
            self._record(sync, unread=unread)

    def _request(self, sync: Row) -> SnapshotRequest:
        page = pending_of(sync["name"], sync["position"]).limit(self.page_size)
        rows = self._store.rows(page.add_columns(_t.trigger_id, _t.paused))
        fields: dict[str, Any] = {
            "request_id": sync["request_id"],
            "after": sync["position"],
            "size": self.page_size,
            "checksum": checksum((row["id"], row["trigger_id"], row["paused"]) for row in rows),
            "stored_erasures": sync["erasures"].get("ids", []),
        }
        return SnapshotRequest(**fields)

    def _record(self, sync: Row, **values: object) -> None:
        same = (_e.name == sync["name"], _e.request_id == sync["request_id"])
        with self._store.writing() as connection:
            connection.execute(endpoints.update().where(*same).values(values))


def _next_request(sync: sa.RowMapping, now: datetime) -> Row:
    if sync["request_id"] is not None:
        return {"ask_at": now + min(max((now - sync["asked_at"]) / 2, _SOONEST), _LATEST)}
    values: Row = {"request_id": new_id(), "asked_at": now, "ask_at": now + _SOONEST}
    if sync["position"] is None:
        values |= {"position": "", "started_at": now, "hurried": sync["wanted"], "wanted": False}
    return values
