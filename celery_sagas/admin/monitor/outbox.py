"""Send stored operations to their endpoints, at least once each."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.console.web import passwords
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.tables import operations
from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.broker.publisher import BrokerPublisher
from celery_sagas.broker.reports import REPORT_MALFORMED
from celery_sagas.broker.requests import request_headers
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.rows import OutboxRow
from celery_sagas.timeouts.requests import REQUEST_TYPE

_BATCH = 50
# An operation that the broker refuses steps aside for this long, so that it holds up no other.
_REFUSED_PAUSE = timedelta(seconds=30)


class Outbox:
    """Two monitors may both send an operation. The endpoint knows the copy by its id."""

    def __init__(self, app: Any, store: MonitorStore, queue: str) -> None:
        self._publisher, self._store = BrokerPublisher(app, queue), store

    def turn(self) -> bool:
        """Send one batch, and say whether more may be waiting."""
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

    def close(self) -> None:
        self._publisher.close()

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
