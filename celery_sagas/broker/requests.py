"""The format of a request to change a timeout: a raw broker message made of headers."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Literal, NamedTuple
from uuid import UUID

from pydantic import AwareDatetime, TypeAdapter

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_headers, check_name, check_size
from celery_sagas.api.timeouts import ChangeRequest

PREFIX = "NServiceBus.SagaTimeoutManagement."
MESSAGE_ID = "NServiceBus.MessageId"
CONTENT_TYPE = "NServiceBus.ContentType"
# Our own additions, both optional: who asked, and why.
ACTOR = "celery_sagas.actor"
REASON = "celery_sagas.reason"

_WIRE_TIME = "%Y-%m-%d %H:%M:%S:%f Z"
_WIRE_TIME_SHAPE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d:\d{6} Z")
_ISO_TIME: TypeAdapter[datetime] = TypeAdapter(AwareDatetime)
_LARGEST_VERSION = 2**31 - 1


class Request(NamedTuple):
    message_id: str
    saga_type: str
    saga_id: str
    change: ChangeRequest


def request_headers(
    *,
    operation_id: str,
    saga_type: str,
    saga_id: str,
    timeout_id: str,
    expected_version: int,
    change: Literal["Reschedule", "Cancel"],
    due_at: datetime | None = None,
    content_type: str | None = None,
    actor: str | None = None,
    reason: str | None = None,
) -> dict[str, str]:
    """The headers of a request. Its body is empty, or the new payload of ``content_type``."""
    headers = {
        MESSAGE_ID: operation_id,
        PREFIX + "OperationId": operation_id,
        PREFIX + "SagaType": saga_type,
        PREFIX + "SagaId": saga_id,
        PREFIX + "TimeoutId": timeout_id,
        PREFIX + "ExpectedVersion": str(expected_version),
        PREFIX + "Change": change,
        PREFIX + "DueTime": due_at and times.instant(due_at, "due_at").strftime(_WIRE_TIME),
        CONTENT_TYPE: content_type,
        ACTOR: actor,
        REASON: reason,
    }
    return {name: str(value) for name, value in headers.items() if value}


def request_id(headers: Mapping[str, str], broker_id: object) -> str:
    given = headers.get(MESSAGE_ID, "").strip() or str(broker_id or "").strip()
    return given or headers.get(PREFIX + "OperationId", "").strip().lower()


def parse_request(
    headers: Mapping[str, str], body: bytes, broker_id: object, max_bytes: int
) -> Request:
    """Raises ``InvalidArgument``, naming the cause, for a malformed request."""
    check_headers(headers)
    check_size("The request's body", len(body), max_bytes)
    operation_id, saga_type = _uuid(headers, "OperationId"), _required(headers, "SagaType")
    saga_id, timeout_id = _uuid(headers, "SagaId"), _required(headers, "TimeoutId").lower()
    version, cancel = _version(headers), _is_cancel(headers)
    content_type = check_name(CONTENT_TYPE, headers.get(CONTENT_TYPE, "").strip())
    if body and cancel:
        raise InvalidArgument("A Cancel request has a body. Only a Reschedule can have one.")
    if body and not content_type:
        raise InvalidArgument(f"The request has a body but no {CONTENT_TYPE} header.")
    change = ChangeRequest(
        "Cancel" if cancel else "Reschedule",
        timeout_id,
        None if cancel else _due_time(headers),
        body or None,
        content_type,
        expected_version=version,
        operation_id=operation_id,
        actor=check_name(ACTOR, headers.get(ACTOR, "")) or None,
        reason=headers.get(REASON) or None,
    )
    message_id = check_name("The request's id", request_id(headers, broker_id))
    return Request(message_id, saga_type, saga_id, change)


def _required(headers: Mapping[str, str], name: str) -> str:
    value = headers.get(PREFIX + name, "").strip()
    if not value:
        raise InvalidArgument(f"The header {PREFIX}{name} is missing or blank.")
    return check_name(f"The header {PREFIX}{name}", value)


def _unparsable(name: str, value: str, expected: str) -> InvalidArgument:
    return InvalidArgument(f"The header {PREFIX}{name} is {value!r}, which is not {expected}.")


def _uuid(headers: Mapping[str, str], name: str) -> str:
    value = _required(headers, name)
    try:
        return str(UUID(value))
    except ValueError:
        raise _unparsable(name, value, "a UUID") from None


def _version(headers: Mapping[str, str]) -> int:
    value = _required(headers, "ExpectedVersion")
    # A client whose numbers are all floating point sends 3 as 3.0.
    digits = re.fullmatch(r"\+?([0-9]+)(\.0)?", value)
    if digits is None or int(digits[1]) > _LARGEST_VERSION:
        raise _unparsable("ExpectedVersion", value, f"a whole number up to {_LARGEST_VERSION}")
    return int(digits[1])


def _is_cancel(headers: Mapping[str, str]) -> bool:
    value = _required(headers, "Change")
    if value.lower() not in ("reschedule", "cancel"):
        raise _unparsable("Change", value, "Reschedule or Cancel")
    return value.lower() == "cancel"


def _due_time(headers: Mapping[str, str]) -> datetime:
    value = _required(headers, "DueTime")
    try:
        if _WIRE_TIME_SHAPE.fullmatch(value):
            return times.instant(datetime.strptime(value, _WIRE_TIME).replace(tzinfo=times.UTC))
        # pydantic would take a bare number for a Unix time.
        if ":" in value:
            return times.instant(_ISO_TIME.validate_python(value))
    except ValueError:
        pass
    expected = 'a time such as "2031-03-04 10:30:15:000000 Z", or ISO 8601 with an offset'
    raise _unparsable("DueTime", value, expected)
