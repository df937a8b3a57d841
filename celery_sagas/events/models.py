"""What operators are shown of an event."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from celery_sagas.api.events import Event
from celery_sagas.engine.reports import in_words
from celery_sagas.operations.passwords import masked, masked_body, masked_state


@dataclass
class EventView(Event):
    """An entry of a journal or a history, with passwords masked and with what it links to."""

    kind: str = field(default="", init=False)
    """The same as `event`, under the name that the monitor's events use too."""
    call_id: str | None = None
    """Set while the call is stored."""
    failure_entry: int | None = None
    """Set while its message is in the failed list."""

    def __post_init__(self) -> None:
        self.kind = self.event

    @property
    def label(self) -> str:
        """How pages and tables word it. JSON has only `event`."""
        return label(self)

    @property
    def subject(self) -> str:
        return self.task or in_words(self.type or "")

    @property
    def outcome(self) -> str | None:
        return self.task and ("succeeded" if self.type == "TaskSucceeded" else "failed")


def event_of(event: Event) -> EventView:
    shown = EventView(**vars(event))
    shown.error, shown.reason = (text and masked(text) for text in (event.error, event.reason))
    shown.body = event.body and masked_body(event.type or "", event.body)
    if event.changes:
        shown.changes = json.loads(masked_state(json.dumps(event.changes, separators=(",", ":"))))
    return shown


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


def due_time(of: Event | dict[str, Any]) -> datetime | None:
    """When an entry, or one of its effects, made a timeout due."""
    if isinstance(of, dict):
        is_set = of["effect"] in ("timeout requested", "timeout rescheduled")
        return datetime.fromisoformat(of["due_at"]) if is_set else None
    return of.due_at if of.event in ("requested", "rescheduled") else None
