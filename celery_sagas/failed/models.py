"""Which failed messages are meant, and what is shown of a message that is not finished."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, TypeVar

from celery_sagas.api import times
from celery_sagas.api.kinds import Kind
from celery_sagas.api.registry import Registry
from celery_sagas.engine.reports import in_words
from celery_sagas.engine.rows import StoredMessage
from celery_sagas.failed.causes import FailureKind, cause_of
from celery_sagas.failed.fates import starters
from celery_sagas.operations.bulk import Preview
from celery_sagas.operations.filters import OfSagas, Time
from celery_sagas.operations.names import type_and_lookup
from celery_sagas.operations.passwords import masked, masked_body, masked_headers

_M = TypeVar("_M", bound="UnfinishedMessage")


class FailedFilter(OfSagas):
    """Selects failed messages for ``sagas.failed.page`` and ``count``."""

    type: str | None = None
    """Only those of this message type."""
    error: str | None = None
    """Only those whose error contains this text, in any letter case."""
    in_traceback: bool = True
    """Whether to look for that text in the traceback too, and not only in the error's cause."""
    kind: str | None = None
    """Only the kind of failure with this id, as `sagas failed kinds` lists it."""
    failed_after: Time = None
    """Only those that failed at or after this time."""
    failed_before: Time = None
    """Only those that failed before this time."""


@dataclass(frozen=True, kw_only=True)
class UnfinishedMessage:
    """A message that waits for a worker, for a saga or for an operator."""

    id: str
    """The message's own id."""
    seq: int = field(default=0, metadata={"serialization_alias": "entry"})
    """Orders the entries, and tells them apart if one message failed for several sagas."""
    type: str
    kind: Kind
    status: Literal["ready", "delayed", "held", "failed", "kept", "untaken"]
    """Where the message stands. "held" waits for its saga to start, "kept" waits for a paused or
    failed saga, and "untaken" waits for a workflow to receive it.
    """
    stored_at: datetime
    failed_at: datetime | None = None
    attempts: int = 0
    error: str | None = None
    headers: dict[str, str]
    body: bytes
    saga_type: str | None
    """With ``key``, set when it is for one particular saga."""
    key: str | None
    lookup: str | None = None
    """Set if it is for any saga whose field of this name holds ``key``."""
    sagas: list[dict[str, str]] = field(default_factory=list)
    """The "saga_type" and "key" of each saga that it is known to be for."""
    until: datetime | None = None
    """When a delayed message is next tried, or a held one stops waiting."""
    awaits: list[str] = field(default_factory=list)
    """If the message came before its saga, the types of message that start that saga."""
    call_id: str | None = None
    timeout_id: str | None = None
    dropped_by: str | None = field(default=None, compare=False)
    """The saga that has ended and would drop the message, so that a retry needs ``force=True``.
    Lists leave this out."""
    needs_force: str | None = field(default=None, compare=False)
    """Why a failed workflow's retry needs ``force=True``. Lists leave this out."""
    handled_since: int = field(default=0, compare=False)
    """How many later messages its saga has handled since it failed, of the latest 100 entries in
    its journal. It is not worked out for lists."""

    @property
    def order_warning(self) -> str | None:
        """Why a retry would be out of order, if it would."""
        if not self.handled_since:
            return None
        return (
            f"{self.owner} has handled later messages since this one failed, so a retry may "
            "overwrite newer data."
        )

    @property
    def cause(self) -> str:
        """The line of its error that names the exception."""
        return cause_of(self.error or "")

    @property
    def subject(self) -> str:
        """Its type or, if only the engine sends it, what it is in words."""
        return in_words(self.type)

    @property
    def owner(self) -> str:
        """Whom it is for, in words."""
        if self.lookup:
            return f"any {self.saga_type} whose {self.lookup} is {self.key}"
        return ", ".join(f"{each['saga_type']} {each['key']}" for each in self.sagas)


@dataclass(frozen=True, kw_only=True)
class FailedMessage(UnfinishedMessage):
    """Describes an entry of the failed list, which is kept until it is retried or discarded."""

    failed_at: datetime
    error: str
    """The cause, with its traceback if it had one."""


@dataclass(frozen=True)
class FailedPreview(Preview[FailedMessage]):
    sample: list[FailedMessage]
    kinds: list[FailureKind] = field(default_factory=list)
    """Of all the matches, the most common first."""
    dropped: int = 0
    """How many of the `checked` latest a retry would skip, because their sagas have ended."""
    overtaken: int = 0
    """How many of them are for a saga that has handled later messages since they failed."""
    checked: int = 0


def failed_message(row: StoredMessage, registry: Registry) -> FailedMessage:
    return FailedMessage(**_fields(row, registry), status="failed", error=row.error or "")


def unfinished_message(row: StoredMessage, registry: Registry, now: datetime) -> UnfinishedMessage:
    status: Any
    if row.available_at is None:
        status = "failed"
    elif row.available_at <= now:
        status = "ready"
    else:
        status = (
            "delayed" if not row.held else "kept" if row.available_at == times.NEVER else "held"
        )
    until = row.available_at if status in ("held", "delayed") else None
    return UnfinishedMessage(**_fields(row, registry), status=status, error=row.error, until=until)


def without_passwords(message: _M) -> _M:
    """Return the message as the command line and the console show it."""
    return replace(
        message,
        error=message.error and masked(message.error),
        headers=masked_headers(message.headers),
        body=masked_body(message.type, message.body),
    )


def _fields(row: StoredMessage, registry: Registry) -> dict[str, Any]:
    owner = next(iter(row.sagas), None)
    saga_type, lookup = type_and_lookup(owner.saga_type) if owner else (row.saga_type, None)
    is_early = row.kind == "share" and (row.held or "sagas_early_wait" in (row.error or ""))
    early = saga_type if is_early and not (lookup or row.meta.set_aside_for) else None
    return {
        "id": row.message_id,
        "seq": row.seq,
        "type": row.type,
        "kind": row.kind,
        "stored_at": row.ordered_at,
        "failed_at": row.failed_at,
        "attempts": row.attempts,
        "headers": row.headers,
        "body": row.body,
        "saga_type": saga_type,
        "key": owner.key if owner else row.key,
        "lookup": lookup,
        "sagas": [] if lookup else [each._asdict() for each in row.sagas],
        "awaits": starters(registry, early) if early else [],
        "call_id": row.call_id,
        "timeout_id": row.meta.timeout_id if row.kind == "timeout" else None,
    }
