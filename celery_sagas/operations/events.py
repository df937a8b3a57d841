"""The history, as operators see it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from celery_sagas.api.history import Change


@dataclass(frozen=True)
class Event:
    """One line of a timeout's history or a saga's timeline."""

    at: datetime
    kind: str
    """One of `api.history.Event`."""
    saga_type: str
    saga_id: str | None
    key: str | None
    type: str | None = None
    """The timeout's or the message's type."""
    message_id: str | None = None
    timeout_id: str | None = None
    version: int | None = None
    due_at: datetime | None = None
    payload: bytes | None = None
    actor: str | None = None
    """Who asked. None when the saga itself did."""
    reason: str | None = None
    operation_id: str | None = None
    rejection: str | None = None
    label: str = field(default="", init=False)
    """As `kind`, but an operator's trigger and a firing differ."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", label(self))


def label(event: Any) -> str:
    """What an operator calls an event, the endpoint's or the monitor's.

    A trigger is stored as a reschedule to that very moment, and a firing as "triggered".
    """
    if event.kind == "rescheduled" and event.operation_id:
        asked = getattr(event, "action", None)
        return "triggered" if asked == "trigger" or event.due_at == event.at else "rescheduled"
    if ending := getattr(event, "ending", None):
        return str(ending)
    return "fired" if event.kind == "triggered" else str(event.kind)


def event_of(change: Change) -> Event:
    return Event(
        at=change.at,
        kind=change.event,
        saga_type=change.saga_type,
        saga_id=change.saga_id,
        key=change.key,
        type=change.type,
        message_id=change.message_id,
        timeout_id=change.timeout_id,
        version=change.version,
        due_at=change.due_at,
        payload=change.payload,
        actor=change.actor,
        reason=change.reason,
        operation_id=change.operation_id,
        rejection=change.rejection,
    )
