"""Timeout changes that arrived through the satellite."""

from datetime import datetime
from typing import Any

from celery_sagas.api.events import Event
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import MessageMeta, RequestMeta
from celery_sagas.engine.route import Requested
from celery_sagas.engine.rows import MessageRow
from celery_sagas.timeouts.changes import SagaTimeouts, reject

REQUEST_TYPE = "SagaTimeoutManagement"


def request_row(
    message_id: str,
    saga_type: str,
    saga_id: str,
    request: ChangeRequest,
    headers: dict[str, str],
) -> MessageRow:
    """A row that keeps the request whole. Its key is filled in if the saga is found."""
    due = request.due if isinstance(request.due, datetime) else None
    fields: dict[str, Any] = vars(request) | {"payload": None, "due": due}
    meta = MessageMeta(request=RequestMeta(**fields))
    body = request.payload or b""
    row = MessageRow(message_id, "request", REQUEST_TYPE, body, headers, meta, routed=True)
    row.saga_type, row.saga_id = saga_type, saga_id
    return row


def apply(draft: Draft, row: MessageRow, requested: Requested) -> None:
    address = requested.address
    if address and draft.sagas[address].is_live(row.saga_id):
        SagaTimeouts(draft, address).apply(requested.request)
    else:
        blank = Event("rejected", draft.now, str(row.saga_type), None, row.saga_id)
        reject(draft, blank, requested.request, "SagaNotFound")
