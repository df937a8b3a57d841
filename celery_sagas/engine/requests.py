"""Timeout changes that arrived through the satellite."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from celery_sagas.api.history import Change
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.core.rows import MessageRow, Address
from celery_sagas.engine.timeouts import rejection
from celery_sagas.engine.unit import Unit

REQUEST_TYPE = "SagaTimeoutManagement"


def request_row(
    message_id: str,
    saga_type: str,
    saga_id: str,
    request: ChangeRequest,
    headers: dict[str, str],
) -> MessageRow:
    """A row that keeps the request whole. Its key is filled in if the saga is found."""
    meta: dict[str, Any] = {**vars(request), "payload": None}
    meta["due"] = request.due.isoformat() if isinstance(request.due, datetime) else None
    body = request.payload or b""
    row = MessageRow(message_id, "request", REQUEST_TYPE, body, headers, meta, routed=True)
    row.saga_type, row.saga_id = saga_type, saga_id
    return row


def apply_stored(unit: Unit, row: MessageRow) -> None:
    assert row.saga_type is not None
    due = row.meta["due"] and datetime.fromisoformat(row.meta["due"])
    request = replace(ChangeRequest(**row.meta), due=due, payload=row.body or None)
    instance = None if row.key is None else unit.instances[Address(row.saga_type, row.key)]
    if instance and instance.is_live(row.saga_id):
        instance.timeouts.apply(request)
        instance.timeouts.keep_changes()
    else:
        blank = Change("rejected", unit.now, row.saga_type, None, row.saga_id)
        unit.record(rejection(blank, request, "SagaNotFound"), report=True)
