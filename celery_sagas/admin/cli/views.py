"""How timeouts, events, sagas and messages look in a terminal."""

from __future__ import annotations

from datetime import datetime, timezone, tzinfo

from celery_sagas import Timeout
from celery_sagas.admin.cli.output import echo_table, shortened
from celery_sagas.admin.operations import Event, SagaSummary, StoredMessage
from celery_sagas.admin.operations.times import format_relative, format_time


class Views:
    def __init__(self, now: datetime, zone: tzinfo | None) -> None:
        self._now = now
        self._zone = zone or timezone.utc

    def time(self, moment: datetime | None) -> str | None:
        return format_time(moment, self._zone) if moment else None

    def when(self, moment: datetime | None) -> str | None:
        return f"{self.time(moment)} ({format_relative(moment, self._now)})" if moment else None

    def timeouts(self, timeouts: list[Timeout]) -> None:
        echo_table(
            ("id", "saga", "key", "type", "name", "due", "version", "status"),
            (
                (t.id, t.saga_type, t.key, t.type, t.name, self.when(t.due_at), t.version, flag(t))
                for t in timeouts
            ),
        )

    def events(self, events: list[Event]) -> None:
        echo_table(
            ("at", "event", "type", "version", "due", "by", "reason"),
            (
                (
                    self.time(e.at),
                    _event(e),
                    e.type,
                    e.version,
                    self.time(e.due_at),
                    e.actor,
                    e.reason,
                )
                for e in events
            ),
        )

    def sagas(self, sagas: list[SagaSummary]) -> None:
        echo_table(
            ("saga", "key", "status", "started", "updated", "id"),
            (
                (s.type, s.key, s.status, self.time(s.started_at), self.when(s.updated_at), s.id)
                for s in sagas
            ),
        )

    def failed(self, messages: list[StoredMessage]) -> None:
        echo_table(
            ("id", "type", "failed", "attempts", "error"),
            (
                (m.id, m.type, self.when(m.failed_at), m.attempts, shortened(m.cause))
                for m in messages
            ),
        )

    def messages(self, messages: list[StoredMessage]) -> None:
        echo_table(
            ("id", "type", "status", "stored", "error"),
            (
                (m.id, m.type, m.status, self.when(m.stored_at), shortened(m.cause))
                for m in messages
            ),
        )


def flag(timeout: Timeout) -> str | None:
    if timeout.failed:
        return "failed"
    return "overdue" if timeout.overdue else None


def _event(event: Event) -> str:
    return f"{event.kind} ({event.rejection})" if event.rejection else event.kind
