"""Send stored operations and requests for snapshots, and send again those that were lost."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.console.web import passwords
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.syncing import Syncer
from celery_sagas.admin.monitor.tables import operations, timeouts
from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.broker.link import Link
from celery_sagas.broker.publisher import BrokerPublisher
from celery_sagas.broker.reports import REPORT_MALFORMED
from celery_sagas.broker.requests import request_headers
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.rows import OutboxRow
from celery_sagas.timeouts.requests import REQUEST_TYPE

_BATCH = 50
# An operation that the broker refuses steps aside for this long, so that it holds up no other.
_REFUSED_PAUSE = timedelta(seconds=30)
_REVIEW_EVERY = timedelta(seconds=10)
# An operation may be lost once it has gone unanswered for the first. After the second, nobody
# expects it to be applied any more.
_LOST_AFTER, _RESENT_FOR = timedelta(seconds=30), timedelta(hours=1)


class Outbox:
    """Two monitors may both send an operation. The endpoint knows the copy by its id."""

    def __init__(self, app: Any, store: MonitorStore, queue: str) -> None:
        self._publisher, self._store = BrokerPublisher(app, queue), store
        self._link, self._report_queue = Link(app), queue
        self._syncer = Syncer(store, self._publisher.publish_now, self._waiting)
        self._review_at: datetime | None = None

    def turn(self) -> bool:
        """Send one batch, and say whether more may be waiting."""
        now = self._store.now()
        if self._review_at is None or now >= self._review_at:
            self._review_at = now + _REVIEW_EVERY
            self._syncer.doubt_the_late()
            self._find_lost(now)
        more = self._send_batch()
        self._syncer.ask()
        return more

    def close(self) -> None:
        self._publisher.close()
        self._link.close()

    def _find_lost(self, now: datetime) -> None:
        """Queue again each unanswered operation that could still apply, if its queue is empty."""
        o, t = operations.c, timeouts.c
        unchanged = (t.id == o.timeout_id, t.status == "pending", t.version == o.expected_version)
        later = operations.alias().c
        replaced = (later.timeout_id == o.timeout_id, later.requested_at > o.requested_at)
        lost = sa.select(o.id).where(
            o.requested_at > now - _RESENT_FOR,
            o.outcome.is_(None),
            o.sent_at <= now - _LOST_AFTER,
            sa.exists().where(*unchanged),
            ~sa.exists().where(*replaced),
        )
        for each in self._store.rows(lost.with_only_columns(o.address).distinct()):
            # Its answer may be among the reports that wait.
            if self._waiting(each["address"]) or self._waiting(self._report_queue) > _BATCH:
                continue
            while rows := self._store.rows(lost.where(o.address == each["address"]).limit(1000)):
                these = operations.update().where(o.id.in_([row["id"] for row in rows]))
                with self._store.writing() as connection:
                    connection.execute(these.values(sent_at=None, send_after=now))

    def _waiting(self, queue: str) -> int:
        # The connection may have died while it lay idle.
        with suppress(BrokerUnavailable):
            return self._link.count(queue)
        return self._link.count(queue)

    def _send_batch(self) -> bool:
        waiting = sa.select(operations).where(operations.c.send_after <= self._store.now())
        batch = self._store.rows(waiting.order_by(operations.c.send_after).limit(_BATCH))
        sent = []
        try:
            for operation in batch:
                if self._send(operation):
                    sent.append(operation["id"])
        finally:
            if sent:
                self._record(sent, send_error=None, send_after=None, sent_at=self._store.now())
        return len(batch) == _BATCH

    def _send(self, operation: dict[str, Any]) -> bool:
        try:
            self._publisher.publish_now(_request(operation))
        except Exception as error:
            outage = isinstance(error, BrokerUnavailable)
            # Behind the others even in an outage, in case it is only this one's queue that is full.
            later = self._store.now() + (timedelta() if outage else _REFUSED_PAUSE)
            self._record([operation["id"]], send_error=passwords.cause(error), send_after=later)
            if outage:
                raise
            return False
        return True

    def _record(self, ids: list[str], **values: object) -> None:
        unsent = (operations.c.id.in_(ids), operations.c.sent_at.is_(None))
        with self._store.writing() as connection:
            connection.execute(operations.update().where(*unsent).values(values))


def _request(operation: dict[str, Any]) -> OutboxRow:
    same = ("saga_type", "saga_id", "timeout_id", "expected_version", "due_at", "content_type")
    headers = request_headers(
        operation_id=operation["id"],
        change="Cancel" if operation["action"] == "cancel" else "Reschedule",
        **{name: operation[name] for name in (*same, "actor", "reason")},
    )
    headers[REPORT_MALFORMED] = "true"
    body = operation["payload"] or b""
    return OutboxRow(
        operation["id"], "raw", REQUEST_TYPE, operation["address"], body, headers, TaskMeta()
    )
