"""Read a timeout report from the bytes and headers of a broker message."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from celery_sagas.api.errors import problems
from celery_sagas.broker.reports import CRON, ENDING, NAME, TYPE_HEADER, ZONE
from celery_sagas.broker.requests import ACTOR, REASON
from celery_sagas.broker.snapshots import MOST_ERASURES, MOST_TIMEOUTS, PAGE
from celery_sagas.broker.unreadable import PROBLEM_HEADER, SIZE_HEADER

# Room for several times the endpoints' default limit on a payload. Spelt in hex, as a driver may
# send it, it still fits MariaDB's default packet of 16 MiB.
MAX_REPORT_BYTES = 6 * 1024 * 1024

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
_HEADERS = {
    "actor": (ACTOR, 255),
    "why": (REASON, 4096),
    "ending": (ENDING, 16),
    "name": (NAME, 255),
    "cron": (CRON, 255),
    "zone": (ZONE, 255),
}
# The first release's digest of a report had none of these, and a copy must still match it.
_NOT_DIGESTED = {*_HEADERS, "trigger_id", "id"}


class UnreadableReport(ValueError):
    """The message is not a report that this monitor understands."""


@dataclass(frozen=True)
class Report:
    """One thing that happened at an endpoint, or that a snapshot showed: `found` or `gone`."""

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
    # So do a timeout's name and, if it repeats, its rule.
    name: str | None = None
    cron: str | None = None
    zone: str | None = None
    trigger_id: str | None = None
    # A digest of the content as it arrived, so that a copy is known whatever its message id.
    id: str = ""

    def __post_init__(self) -> None:
        if not self.id:
            body = {name: value for name, value in vars(self).items() if name not in _NOT_DIGESTED}
            digest = hashlib.sha256(json.dumps(body, default=str).encode()).hexdigest()
            object.__setattr__(self, "id", digest)


@dataclass(frozen=True)
class SnapshotPage:
    endpoint: str
    request_id: str
    read_at: datetime
    # The id at which the page ends, or None if it is the last.
    last: str | None
    # None if the endpoint's checksum equals the monitor's.
    timeouts: list[Report] | None
    paused: set[str | None]
    # Each erasure is a completion, for each name that its saga has had.
    erasures: list[Report]
    erasure_ids: list[str]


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
    "TriggerId": ("trigger_id", _label),
    "Name": ("name", _label),
    "Cron": ("cron", _label),
    "Zone": ("zone", _label),
}


class _Entry(BaseModel, extra="allow"):
    Paused: bool = False


class _Erasure(BaseModel, extra="allow"):
    ErasureId: _Name
    SagaTypes: list[_Name]
    SagaId: str | None = None


class _Page(BaseModel):
    """What a page has beside the fields of reports."""

    EndpointName: _Name
    ManagementAddress: _Name
    ChangedAt: Annotated[datetime, BeforeValidator(_instant)]
    RequestId: _Name
    Last: _Name | None
    Timeouts: Annotated[list[_Entry], Field(max_length=MOST_TIMEOUTS)] | None
    Erasures: list[_Erasure] = Field([], max_length=MOST_ERASURES)


def read_report(headers: Mapping[str, object], body: bytes) -> Report | SnapshotPage:
    """Raise `UnreadableReport`, naming the cause, for anything but a whole report or page."""
    if (size := size_of(headers, body)) > MAX_REPORT_BYTES:
        raise UnreadableReport(f"It has {size:,} bytes; the limit is {MAX_REPORT_BYTES:,}.")
    if problem := headers.get(PROBLEM_HEADER):
        raise UnreadableReport(header_text(problem)[:1000])
    if header_text(headers.get(TYPE_HEADER)) == PAGE:
        return _read_page(_document(body))
    name = _report_name(headers)
    given = {
        attribute: storable(header_text(headers.get(header) or ""))[:longest] or None
        for attribute, (header, longest) in _HEADERS.items()
    }
    kind, needed = _KINDS[name]
    return _report(name, kind, needed, _document(body), **given)


def _read_page(document: dict[str, object]) -> SnapshotPage:
    try:
        page = _Page.model_validate(document)
    except (ValidationError, OverflowError) as error:
        cause = problems(error) if isinstance(error, ValidationError) else error
        raise UnreadableReport(f"This page of a snapshot is not valid. {cause}.") from None
    entries = page.Timeouts or []
    found = [_report(PAGE, "found", _SCHEDULE, document | dict(each)) for each in entries]
    erasures = []
    for each in page.Erasures:
        for saga_type in each.SagaTypes:
            # A key can be erased when it has no instance.
            saga = {"SagaType": saga_type, "SagaId": each.SagaId or each.ErasureId}
            fields = document | dict(each) | saga
            erasures.append(_report(PAGE, "completed", (), fields, ending="erased"))
    return SnapshotPage(
        endpoint=page.EndpointName,
        request_id=page.RequestId,
        read_at=page.ChangedAt,
        last=page.Last,
        timeouts=None if page.Timeouts is None else found,
        paused={e.timeout_id for e, entry in zip(found, entries, strict=True) if entry.Paused},
        erasures=erasures,
        erasure_ids=[each.ErasureId for each in page.Erasures],
    )


def _report(
    name: str, kind: str, needed: tuple[str, ...], document: dict[str, object], /, **given: Any
) -> Report:
    if missing := [field for field in (*_ALWAYS, *needed) if document.get(field) is None]:
        raise UnreadableReport(f"This {name} report lacks {', '.join(missing)}.")
    values = {
        attribute: _read_field(name, field, document[field])
        for field, (attribute, _) in _FIELDS.items()
        if document.get(field) is not None
    }
    return Report(kind=kind, **given | values)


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
