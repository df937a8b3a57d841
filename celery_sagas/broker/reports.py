"""Reporting timeout changes to a monitor."""

import hashlib
import json
import socket
from base64 import b64encode
from collections.abc import Mapping
from typing import Any, cast

from celery_sagas.api.codec import JSON
from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import MAX_NAME
from celery_sagas.api.outcomes import ERASED
from celery_sagas.api.settings import Settings
from celery_sagas.broker.requests import ACTOR, CONTENT_TYPE, MESSAGE_ID, PREFIX, REASON
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.ports import Outbox
from celery_sagas.engine.rows import Address, TaskRow
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

TYPE_HEADER = "NServiceBus.EnclosedMessageTypes"
# Our own additions. On a SagaCompleted, how the saga ended if it did not complete.
ENDING = "celery_sagas.ending"
# On the report of a pending timeout: its name, and its rule if it repeats.
NAME, CRON, ZONE = "celery_sagas.name", "celery_sagas.cron", "celery_sagas.zone"
# On every report, that its endpoint answers requests for snapshots.
SNAPSHOTS = "celery_sagas.snapshots"
# On a request, that its sender wants a rejection even if the request is malformed.
REPORT_MALFORMED = "celery_sagas.report_malformed"

# RabbitMQ needs all of a message's headers to fit in one frame.
_LONGEST_HEADER = 4096
_TIMEOUT = ("TimeoutId", "TimeoutType", "Version")
_PENDING = (*_TIMEOUT, "TriggerId", "DueTime", "PayloadContentType", "Payload")
_REJECTED = ("TimeoutId", "RequestedChange", "RequestedDueTime", "Reason", "OperationId")
_REPORTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "requested": ("SagaTimeoutRequested", _PENDING),
    "rescheduled": ("SagaTimeoutRescheduled", (*_PENDING, "OperationId")),
    "cancelled": ("SagaTimeoutCanceled", (*_TIMEOUT, "OperationId")),
    "triggered": ("SagaTimeoutTriggered", (*_TIMEOUT, "TriggerId")),
    "rejected": ("SagaTimeoutChangeRejected", _REJECTED),
    **dict.fromkeys(("completed", "aborting", "aborted", "terminated"), ("SagaCompleted", ())),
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

    def report(self, change: Event, outbox: Outbox, **_: Any) -> None:
        name, fields = _REPORTS[change.event]
        values = _values(change)
        body = {
            "SagaType": change.saga_type,
            "SagaId": change.saga_id,
            "CorrelationPropertyValue": change.key,
            "ChangedAt": change.at.isoformat(),
            **{field: values[field] for field in fields},
        }
        row = self.message(f"NServiceBus.{name}", body)
        more = {ACTOR: change.actor, REASON: change.reason, **_details(change, cast(Draft, outbox))}
        row.headers |= {key: _plain(text, _LONGEST_HEADER) for key, text in more.items() if text}
        row.saga_type, row.saga_key = change.saga_type, change.key
        outbox.add_outgoing(row)

    def message(self, full_name: str, fields: dict[str, Any]) -> TaskRow:
        """Return a message for the report queue, with the fields and headers that all have."""
        message_id, name = new_id(), full_name.rpartition(".")[2]
        headers = {
            TYPE_HEADER: full_name,
            CONTENT_TYPE: JSON,
            "NServiceBus.MessageIntent": "Send",
            MESSAGE_ID: message_id,
            SNAPSHOTS: "true",
        }
        meta = TaskMeta(content_type=JSON, content_encoding="utf-8")
        data = json.dumps(self._source | fields).encode()
        return TaskRow(message_id, "raw", name, self._queue, data, headers, meta)


def _details(change: Event, draft: Draft) -> dict[str, str | None]:
    """Return the headers for what a report's body has no field for."""
    if change.event in ("aborting", "aborted"):
        return {ENDING: "aborted"}
    if change.event == "terminated":
        saga = draft.sagas[Address(change.saga_type, str(change.key))]
        return {ENDING: "erased" if saga.outcome == ERASED.dump() else "terminated"}
    if change.event in ("requested", "rescheduled"):
        row = draft.timeouts[str(change.saga_id)].get(str(change.timeout_id))
        return {NAME: row.name, CRON: row.cron, ZONE: row.zone} if row else {}
    return {}


def reject_malformed(runtime: Runtime, headers: Mapping[str, str], size: int) -> None:
    """Answer a request that went to the failed list, if its sender asked for that."""

    def given(header: str, longest: int = MAX_NAME) -> str | None:
        return _plain(headers.get(header, "").strip(), longest) or None

    def report(draft: Draft, _: Store) -> None:
        change = Event(
            "rejected",
            draft.now,
            given(PREFIX + "SagaType") or "unknown",
            None,
            given(PREFIX + "SagaId") or "unknown",
            timeout_id=given(PREFIX + "TimeoutId"),
            operation_id=given(PREFIX + "OperationId"),
            actor=given(ACTOR),
            reason=given(REASON, _LONGEST_HEADER),
            requested_change=given(PREFIX + "Change"),
            rejection="PayloadTooLarge" if size > runtime.settings.max_bytes else "Malformed",
        )
        Reporter(runtime.settings).report(change, draft)

    if runtime.settings.report_timeouts and given(REPORT_MALFORMED) == "true":
        runtime.commit(report)


def _plain(text: str, longest: int) -> str:
    """Half a surrogate pair is spelt out, as no other client could read it."""
    return text.encode(errors="backslashreplace").decode()[:longest]


def _values(change: Event) -> dict[str, Any]:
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
