"""Reporting timeout changes to a monitor."""

import hashlib
import json
import socket
from base64 import b64encode
from typing import Any

from celery_sagas.api.codec import JSON
from celery_sagas.api.history import Change
from celery_sagas.api.ids import new_id
from celery_sagas.api.settings import Settings
from celery_sagas.broker.requests import CONTENT_TYPE, MESSAGE_ID
from celery_sagas.core.ports import Outbox
from celery_sagas.core.rows import OutboxRow

_TIMEOUT = ("TimeoutId", "TimeoutType", "Version")
_PENDING = (*_TIMEOUT, "TriggerId", "DueTime", "PayloadContentType", "Payload")
_REJECTED = ("TimeoutId", "RequestedChange", "RequestedDueTime", "Reason", "OperationId")
_REPORTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "requested": ("SagaTimeoutRequested", _PENDING),
    "rescheduled": ("SagaTimeoutRescheduled", (*_PENDING, "OperationId")),
    "cancelled": ("SagaTimeoutCanceled", (*_TIMEOUT, "OperationId")),
    "triggered": ("SagaTimeoutTriggered", (*_TIMEOUT, "TriggerId")),
    "rejected": ("SagaTimeoutChangeRejected", _REJECTED),
    "completed": ("SagaCompleted", ()),
    "aborted": ("SagaCompleted", ()),
}


class Reporter:
    """A receiver of ``timeout_changing`` that adds a report to the transaction's outbox."""

    def __init__(self, settings: Settings) -> None:
        self._queue = settings.report_queue
        host = socket.gethostname()
        self._source = {
            "EndpointName": settings.endpoint,
            "Host": host,
            "HostId": hashlib.sha256(f"{host}/{settings.endpoint}".encode()).hexdigest()[:32],
            "ManagementAddress": settings.satellite_queue,
        }

    def report(self, change: Change, outbox: Outbox, **_: Any) -> None:
        name, fields = _REPORTS[change.event]
        values = _values(change)
        body = {
            **self._source,
            "SagaType": change.saga_type,
            "SagaId": change.saga_id,
            "CorrelationPropertyValue": change.key,
            "ChangedAt": change.at.isoformat(),
            **{field: values[field] for field in fields},
        }
        message_id = new_id()
        headers = {
            "NServiceBus.EnclosedMessageTypes": f"NServiceBus.{name}",
            CONTENT_TYPE: JSON,
            "NServiceBus.MessageIntent": "Send",
            MESSAGE_ID: message_id,
        }
        meta = {"content_type": JSON, "content_encoding": "utf-8"}
        data = json.dumps(body).encode()
        outbox.add_outgoing(OutboxRow(message_id, "raw", name, self._queue, data, headers, meta))


def _values(change: Change) -> dict[str, Any]:
    due = change.due_at and change.due_at.isoformat()
    return {
        "TimeoutId": change.timeout_id,
        "TimeoutType": change.type,
        "Version": change.version,
        "TriggerId": change.trigger_id,
        "DueTime": due,
        "PayloadContentType": change.content_type,
        "Payload": b64encode(change.payload or b"").decode(),
        "OperationId": change.operation_id,
        "RequestedChange": change.requested_change,
        "RequestedDueTime": due,
        "Reason": change.rejection,
    }
