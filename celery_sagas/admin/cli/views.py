"""How timeouts, events, sagas and messages look in a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone, tzinfo
from itertools import zip_longest

from celery_sagas import Timeout
from celery_sagas.admin.cli.output import echo_table, shortened
from celery_sagas.admin.operations import Event, SagaSummary, StoredMessage
from celery_sagas.admin.operations.causes import FailureKind
from celery_sagas.admin.operations.moves import describe
from celery_sagas.admin.operations.times import format_relative, format_time
from celery_sagas.store.bulk import BulkRow


class Views:
    def __init__(self, now: datetime, zone: tzinfo | None) -> None:
        self._now = now
        self._zone = zone or timezone.utc

    def time(self, moment: datetime | None) -> str | None:
        return format_time(moment, self._zone) if moment else None

    def when(self, moment: datetime | None) -> str | None:
        return f"{self.time(moment)} ({format_relative(moment, self._now)})" if moment else None

    def timeouts(self, timeouts: list[Timeout], new_times: Sequence[datetime] = ()) -> None:
        echo_table(
            ("id", "saga", "key", "type", "name", "due", "new time", "version", "status"),
            (
                (
                    t.id,
                    t.saga_type,
                    t.key,
                    t.type,
                    t.name,
                    self.when(t.due_at),
                    new,
                    t.version,
                    flag(t),
                )
                for t, new in zip_longest(timeouts, map(self.time, new_times))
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
            ("saga", "key", "status", "ending", "started", "updated", "id"),
            (
                (
                    *(s.type, s.key, s.status, "aborted" if s.ending == "aborted" else None),
                    *(self.time(s.started_at), self.when(s.updated_at), s.id),
                )
                for s in sagas
            ),
        )

    def failed(self, messages: list[StoredMessage]) -> None:
        ids = Counter(m.id for m in messages)
        echo_table(
            ("id", "entry", "type", "saga", "key", "failed", "attempts", "error"),
            (
                (
                    *(m.id, m.entry if ids[m.id] > 1 else None, m.type, m.saga_type, m.key),
                    *(self.when(m.failed_at), m.attempts, shortened(m.cause)),
                )
                for m in messages
            ),
        )

    def kinds(self, kinds: list[FailureKind]) -> None:
        rows = ((k.id, f"{k.count:,}", k.type, shortened(k.cause, 120)) for k in kinds)
        echo_table(("kind", "count", "type", "error"), rows)

    def messages(self, messages: list[StoredMessage]) -> None:
        echo_table(
            ("id", "type", "status", "stored", "awaits", "until", "error"),
            (
                (
                    *(m.id, m.type, m.status, self.when(m.stored_at), " or ".join(m.awaits)),
                    *(self.when(m.until), shortened(m.cause)),
                )
                for m in messages
            ),
        )

    def bulk(self, rows: list[BulkRow]) -> None:
        echo_table(
            ("id", "change", "status", "changed", "left alone", "started", "by", "reason"),
            (
                (
                    r.id,
                    f"{r.action} {r.total:,} {r.kind}{describe(r.details, self.time)}",
                    *(r.status, f"{r.changed:,}", f"{r.skipped:,}", self.time(r.started_at)),
                    *(r.actor, r.reason),
                )
                for r in rows
            ),
        )


def flag(timeout: Timeout) -> str | None:
    if timeout.failed:
        return "failed"
    return "overdue" if timeout.overdue else None


def _event(event: Event) -> str:
    return f"{event.kind} ({event.rejection})" if event.rejection else event.label
