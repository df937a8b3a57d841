"""Send stored operations to their endpoints, at least once each."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from celery_sagas.admin.console.web import passwords
from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.tables import operations
from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.broker.link import Link
from celery_sagas.broker.requests import request_headers

_BATCH = 20
_PERSISTENT = 2
# An operation that the broker refuses steps aside for this long, so that it holds up no other.
_REFUSED_PAUSE = timedelta(seconds=30)


class Outbox:
    """Two monitors may both send an operation. The endpoint knows the copy by its id."""

    def __init__(self, app: Any, store: MonitorStore) -> None:
        self._link, self._store = Link(app, confirmed=True), store

    def turn(self) -> None:
        waiting = sa.select(operations).where(operations.c.send_after <= self._store.now())
        for operation in self._store.rows(waiting.order_by(operations.c.send_after).limit(_BATCH)):
            self._send(operation)

    def close(self) -> None:
        self._link.close()

    def _send(self, operation: dict[str, Any]) -> None:
        try:
            with self._link.using():
                self._publish(operation)
        except BrokerUnavailable as error:
            self._record(operation, send_error=passwords.cause(error))
            raise
        except Exception as error:
            later = self._store.now() + _REFUSED_PAUSE
            self._record(operation, send_error=passwords.cause(error), send_after=later)
        else:
            self._record(operation, send_error=None, send_after=None, sent_at=self._store.now())

    def _publish(self, operation: dict[str, Any]) -> None:
        same = ("saga_type", "saga_id", "timeout_id", "expected_version", "due_at", "content_type")
        headers = request_headers(
            operation_id=operation["id"],
            change="Cancel" if operation["action"] == "cancel" else "Reschedule",
            **{name: operation[name] for name in (*same, "actor", "reason")},
        )
        self._link.send(
            operation["address"],
            operation["payload"] or b"",
            headers=headers,
            message_id=operation["id"],
            content_type="application/octet-stream",
            content_encoding="binary",
            delivery_mode=_PERSISTENT,
        )

    def _record(self, operation: dict[str, Any], **values: object) -> None:
        unsent = (operations.c.id == operation["id"], operations.c.sent_at.is_(None))
        with self._store.writing() as connection:
            connection.execute(operations.update().where(*unsent).values(values))
