"""The envelope in which a message travels between endpoints."""

from typing import Annotated, Any, Literal, cast
from uuid import UUID

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from celery_sagas.api import codec
from celery_sagas.api.addresses import ReplyTo, ReportTo
from celery_sagas.api.errors import InvalidArgument, problems
from celery_sagas.api.limits import check_endpoint, check_headers, check_name, check_size
from celery_sagas.api.times import instant
from celery_sagas.engine.meta import MessageMeta, OutcomeMeta
from celery_sagas.engine.reports import CONTROLS
from celery_sagas.engine.rows import MessageRow, OutboxRow

RECEIVE_TASK = "celery_sagas.receive"
# Its callback, which tells the sender that the envelope is stored.
RECEIVED_TASK = "celery_sagas.received"
VERSION = 1

Name = Annotated[str, AfterValidator(lambda value: check_name("It", value))]
SagaId = Annotated[str, AfterValidator(lambda value: _check_saga_id(value))]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, hide_input_in_errors=True)


class SagaAddress(_Strict):
    saga_type: Name
    key: Name
    saga_id: SagaId


class _Origin(_Strict):
    endpoint: Annotated[str, AfterValidator(check_endpoint)]
    saga: SagaAddress | None = None


class TaskAddress(_Strict):
    """Where the end of a task is reported, if no saga called it."""

    task: Name
    task_id: Name
    job: SagaId | None = None
    limit: Name | None = None


class CallAddress(SagaAddress, TaskAddress):
    call: SagaId
    attempt: int
    keep_result: bool


class _Parent(CallAddress):
    endpoint: Annotated[str, AfterValidator(check_endpoint)]


class _Outcome(_Strict):
    call: SagaId
    attempt: int
    job: SagaId | None = None
    limit: Name | None = None
    result: str | None = None


class _Envelope(_Strict):
    version: Literal[1]
    # A blank id would make every message that has it a repeat of the first.
    id: Annotated[Name, Field(min_length=1)]
    type: Name
    body: str | dict[str, Any]
    headers: Annotated[
        dict[str, str], BeforeValidator(lambda given: check_headers(given or {}))
    ] = {}
    reply_to: _Origin | None = None
    saga: SagaAddress | None = None
    expires: Annotated[AwareDatetime, Field(strict=False), AfterValidator(instant)] | None = None
    # The call that this message is, and the call that it is the outcome of.
    parent: _Parent | None = None
    outcome: _Outcome | None = None


def wrap(row: OutboxRow) -> dict[str, Any]:
    meta = row.meta.dump()
    origin = dict(row.meta.reply_to or {})
    endpoint = origin.pop("endpoint", None)
    return {
        "version": VERSION,
        "id": row.message_id,
        "type": row.type,
        # As text, so that no JSON library on the way rounds a number or revives an object.
        "body": row.body.decode("utf-8", "surrogatepass"),
        "headers": row.headers,
        "reply_to": endpoint and {"endpoint": endpoint, "saga": origin or None},
        "saga": row.meta.saga or None,
        **{name: meta[name] for name in ("expires", "parent", "outcome") if name in meta},
    }


def unwrap(data: object, max_bytes: int) -> MessageRow:
    try:
        found = _Envelope.model_validate(data)
        text = found.body
        body = (
            text.encode("utf-8", "surrogatepass")
            if isinstance(text, str)
            else codec.plain_json(text)
        )
    except ValidationError as error:
        raise InvalidArgument(f"The envelope is not valid: {problems(error)}.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"The envelope's body is not plain JSON: {error}.") from None
    check_size("The message", len(body), max_bytes)
    origin = found.reply_to
    reply_to = origin and {"endpoint": origin.endpoint, **dict(origin.saga or {})}
    parent = found.parent and found.parent.model_dump(exclude_none=True)
    meta = MessageMeta(
        cast(ReplyTo | None, reply_to), cast(ReportTo | None, parent), expires=found.expires
    )
    row = MessageRow(found.id, "message", found.type, body, found.headers, meta)
    if found.saga:
        row.kind, row.routed = "control" if found.type in CONTROLS else "reply", True
        if found.outcome:
            outcome = OutcomeMeta.load(found.outcome.model_dump(exclude_none=True))
            row.kind, row.meta = "outcome", MessageMeta(outcome=outcome)
        row.saga_type, row.key = found.saga.saga_type, found.saga.key
        row.saga_id = found.saga.saga_id
    return row


def _check_saga_id(value: str) -> str:
    try:
        return str(UUID(value))
    except ValueError:
        raise InvalidArgument("It is not a UUID") from None
