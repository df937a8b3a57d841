"""Read a timeout report from the bytes and headers of a broker message."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from celery_sagas.broker.reports import ENDING
from celery_sagas.broker.requests import ACTOR, REASON
from celery_sagas.broker.unreadable import PROBLEM_HEADER, SIZE_HEADER

# Room for several times the endpoints' default limit on a payload. Spelt in hex, as a driver may
# send it, it still fits MariaDB's default packet of 16 MiB.
MAX_REPORT_BYTES = 6 * 1024 * 1024
TYPE_HEADER = "NServiceBus.EnclosedMessageTypes"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_UNSTORABLE = re.compile("[\\x00\\ud800-\\udfff\\uffff]")
_SCHEDULE = ("TimeoutId", "TimeoutType", "Version", "DueTime")
# A report's name: what the monitor calls it, and the fields it cannot do without.
_KINDS = {
    "SagaTimeoutRequested": ("requested", _SCHEDULE),
    "SagaTimeoutRescheduled": ("rescheduled", _SCHEDULE),
    "SagaTimeoutCanceled": ("cancelled", _SCHEDULE[:3]),
    "SagaTimeoutTriggered": ("triggered", _SCHEDULE[:3]),
    "SagaTimeoutChangeRejected": ("rejected", ("Reason",)),
    "SagaCompleted": ("completed", ()),
}
_ALWAYS = ("EndpointName", "SagaType", "SagaId", "ChangedAt", "ManagementAddress")
# Each one's header, and how much of it is kept.
_HEADERS = {"actor": (ACTOR, 255), "why": (REASON, 4096), "ending": (ENDING, 16)}


class UnreadableReport(ValueError):
    """The message is not a report that this monitor understands."""


@dataclass(frozen=True)
class Report:
    """One thing that happened at an endpoint."""

    kind: str
    endpoint: str
    saga_type: str
    saga_id: str
    changed_at: datetime
    address: str
    key: str | None = None
    host: str | None = None
    timeout_id: str | None = None
    type: str | None = None
    version: int | None = None
    due_at: datetime | None = None
    content_type: str | None = None
    payload: bytes | None = None
    operation_id: str | None = None
    requested_change: str | None = None
    # Why a change was rejected.
    reason: str | None = None
    # These come in headers, which not every endpoint sends: who asked, why, and how a saga ended.
    actor: str | None = None
    why: str | None = None
    ending: str | None = None

    @property
    def id(self) -> str:
        """A digest of the content, so a copy is known even if a relay gave it a new message id."""
        body = {name: value for name, value in vars(self).items() if name not in _HEADERS}
        return hashlib.sha256(json.dumps(body, default=str).encode()).hexdigest()


def normal_id(text: str) -> str:
    """A UUID in lower case. Any other id is the endpoint's own, and stays as it is."""
    return text.lower() if _UUID.fullmatch(text) else text


def storable(text: str) -> str:
    """Spell out the characters, such as NUL, that JSON can carry and a database cannot."""
    return _UNSTORABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("it should be a string")
    return storable(value)


def _instant(value: object) -> datetime:
    if not re.match(r"\d{4}-", _text(value)):
        raise ValueError("it should be an ISO 8601 time")
    moment = _DATETIME.validate_python(value)
    if moment.tzinfo is None:
        raise ValueError("it should have a UTC offset")
    return moment.astimezone(timezone.utc)


def _bytes(value: object) -> bytes:
    return base64.b64decode(_text(value), validate=True)


_DATETIME = TypeAdapter(datetime)
_Name = Annotated[str, Field(min_length=1, max_length=255), BeforeValidator(_text)]
_NAME: TypeAdapter[str] = TypeAdapter(_Name)
_ID: TypeAdapter[str] = TypeAdapter(Annotated[_Name, AfterValidator(normal_id)])
_VERSION: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(strict=True, ge=0, lt=2**31)])


def _label(value: object) -> str:
    # Only shown and searched for, so a long one is cut rather than lose the whole report.
    return _text(value)[:255]


_FIELDS: dict[str, tuple[str, Any]] = {
    "EndpointName": ("endpoint", _NAME.validate_python),
    "SagaType": ("saga_type", _NAME.validate_python),
    "SagaId": ("saga_id", _ID.validate_python),
    "ChangedAt": ("changed_at", _instant),
    "ManagementAddress": ("address", _NAME.validate_python),
    "CorrelationPropertyValue": ("key", _label),
    "Host": ("host", _label),
    "TimeoutId": ("timeout_id", _ID.validate_python),
    "TimeoutType": ("type", _label),
    "Version": ("version", _VERSION.validate_python),
    "RequestedDueTime": ("due_at", _instant),
    "DueTime": ("due_at", _instant),
    "PayloadContentType": ("content_type", _label),
    "Payload": ("payload", _bytes),
    "OperationId": ("operation_id", _ID.validate_python),
    "RequestedChange": ("requested_change", _label),
    "Reason": ("reason", _label),
}


def read_report(headers: Mapping[str, object], body: bytes) -> Report:
    """Raise `UnreadableReport`, naming the cause, for anything but a whole report."""
    if (size := size_of(headers, body)) > MAX_REPORT_BYTES:
        raise UnreadableReport(f"It has {size:,} bytes; the limit is {MAX_REPORT_BYTES:,}.")
    if problem := headers.get(PROBLEM_HEADER):
        raise UnreadableReport(header_text(problem)[:1000])
    name = _report_name(headers)
    kind, needed = _KINDS[name]
    document = _document(body)
    if missing := [field for field in (*_ALWAYS, *needed) if document.get(field) is None]:
        raise UnreadableReport(f"This {name} report lacks {', '.join(missing)}.")
    values = {
        attribute: _read_field(name, field, document[field])
        for field, (attribute, _) in _FIELDS.items()
        if document.get(field) is not None
    }
    for attribute, (header, longest) in _HEADERS.items():
        values[attribute] = storable(header_text(headers.get(header) or ""))[:longest] or None
    return Report(kind=kind, **values)


def size_of(headers: Mapping[str, object], body: bytes) -> int:
    """As it was sent. Of a very large message, only a part is read."""
    given = str(headers.get(SIZE_HEADER))
    return max(int(given) if re.fullmatch("[0-9]{1,18}", given) else 0, len(body))


def header_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _report_name(headers: Mapping[str, object]) -> str:
    value = headers.get(TYPE_HEADER)
    if value is None:
        raise UnreadableReport(f"The header {TYPE_HEADER} is missing, so this is not a report.")
    text = header_text(value)
    # .NET appends the assembly after a comma, and base types after semicolons.
    name = re.split("[,;]", text, maxsplit=1)[0].strip().removeprefix("NServiceBus.")
    if name not in _KINDS:
        raise UnreadableReport(f"{text[:100]!r} is not a timeout report.")
    return name


def _document(body: bytes) -> dict[str, object]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UnreadableReport(f"The body is not JSON: {error}.") from None
    if not isinstance(document, dict):
        raise UnreadableReport("The body is JSON, but not an object.")
    return document


def _read_field(name: str, field: str, value: object) -> Any:
    try:
        return _FIELDS[field][1](value)
    except (ValueError, OverflowError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UnreadableReport(f"{field} of this {name} report is not valid: {cause}.") from None
