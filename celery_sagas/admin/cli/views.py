"""How timeouts, events, sagas, calls and messages look in a terminal."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone, tzinfo
from itertools import zip_longest

from celery_sagas.admin.cli.context import current_sagas
from celery_sagas.admin.cli.output import echo, echo_table, printable, shortened
from celery_sagas.api.timeouts import Timeout
from celery_sagas.calls.models import Call
from celery_sagas.events.models import EventView, due_time
from celery_sagas.failed.causes import FailureKind
from celery_sagas.failed.models import FailedMessage, UnfinishedMessage
from celery_sagas.instances.models import Instance
from celery_sagas.operations.bulk import describe
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.plain import as_text
from celery_sagas.operations.times import format_relative, format_seconds, format_time
from celery_sagas.schedules.models import ScheduledTask, status_of
from celery_sagas.steps.models import Step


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
            (
                "id",
                "saga",
                "key",
                "type",
                "name",
                "due",
                "repeats",
                "new time",
                "version",
                "status",
            ),
            (
                (
                    t.id,
                    t.saga_type,
                    t.key,
                    t.type,
                    t.name,
                    self.when(t.due_at),
                    rule(t),
                    new,
                    t.version,
                    flag(t),
                )
                for t, new in zip_longest(timeouts, map(self.time, new_times))
            ),
        )

    def events(self, events: list[EventView]) -> None:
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

    def sagas(self, sagas: list[Instance]) -> None:
        rows = (
            (
                s.saga_type,
                key_of(s),
                s.status,
                self.time(s.started_at),
                self.when(s.updated_at),
                s.id,
            )
            for s in sagas
        )
        echo_table(("saga", "key", "status", "started", "updated", "id"), rows)

    def failed(self, messages: list[FailedMessage]) -> None:
        ids = Counter(m.id for m in messages)
        echo_table(
            ("id", "entry", "type", "saga", "key", "failed", "attempts", "error"),
            (
                (
                    *(m.id, m.seq if ids[m.id] > 1 else None, m.subject, m.saga_type, key_of(m)),
                    *(self.when(m.failed_at), m.attempts, shortened(m.cause)),
                )
                for m in messages
            ),
        )

    def calls(self, calls: list[Call]) -> None:
        echo_table(
            (
                "id",
                "task",
                "saga",
                "key",
                "status",
                "since",
                "deadline",
                "limit",
                "unique",
                "worker",
                "child",
                "progress",
            ),
            (
                (
                    *(c.id, c.task, c.saga_type, c.key, call_status(c), self.when(c.since)),
                    *(self.when(c.deadline), c.limit, c.unique, c.worker, self.relative(c.child)),
                    shortened(self.progress(c), 60),
                )
                for c in calls
            ),
        )

    def steps(self, steps: list[Step]) -> None:
        headings = "step", "kind", "name", "status", "called", "queued", "took", "attempts"
        echo_table(
            (*headings, "result", "undo", "where"),
            (
                (
                    *(s.number, s.kind, s.name, s.status, self.time(s.called_at)),
                    *(_length(s.queue_seconds), _length(s.run_seconds)),
                    s.attempts if s.attempts > 1 else None,
                    *(shortened(s.error or _result(s), 60), s.undo, s.where),
                )
                for s in steps
            ),
        )

    def progress(self, call: Call) -> str:
        """Return what a call's running tasks last gave to ``update_state``."""
        shown = []
        for each in call.progress:
            task = None if each.task == call.task else each.task
            meta = None if each.meta is None else json.dumps(each.meta, ensure_ascii=False)
            shown.append(" ".join(filter(None, (task, each.state, meta))))
        return "; ".join(shown)

    def relative(self, saga: Mapping[str, str] | None) -> str | None:
        """A parent or a child."""
        if saga is None:
            return None
        elsewhere = saga["endpoint"] != current_sagas().settings.endpoint
        name = saga.get("saga_type") or saga["type"]
        return f"{name} {saga['key']}" + f" at {saga['endpoint']}" * elsewhere

    def schedules(self, tasks: list[ScheduledTask]) -> None:
        rows = (
            (
                *(t.key or t.unique, t.task, None if t.paused_at else self.when(t.due_at)),
                *(status_of(t), rule(t), t.limit, t.version, t.id),
            )
            for t in tasks
        )
        echo_table(("key", "task", "due", "status", "repeats", "limit", "version", "id"), rows)

    def schedule_events(self, events: list[EventView]) -> None:
        rows = (
            (self.time(e.at), e.key, e.label, e.version, self.time(e.due_at), e.actor, e.reason)
            for e in events
        )
        echo_table(("at", "key", "event", "version", "due", "by", "reason"), rows)

    def unreceived(self, entries: list[EventView]) -> None:
        rows = (
            (self.when(e.at), e.type, e.message_id, e.body and as_text(e.body)) for e in entries
        )
        echo_table(("at", "type", "id", "body"), rows)

    def story(self, entries: Iterable[EventView]) -> None:
        for entry in entries:
            who = entry.actor and f"by {entry.actor}"
            heading = self.time(entry.at), f"{entry.label:11}", entry.subject, entry.outcome, who
            echo(printable("  ".join(filter(None, heading)).rstrip()))
            for line in self._details(entry):
                echo(f"    {printable(line)}")

    def _details(self, entry: EventView) -> Iterator[str]:
        facts = {
            "reason": entry.reason,
            f"attempt {entry.attempt}" if entry.attempt else "error": entry.error,
            "due": self.time(due_time(entry)),
            "body": entry.body and as_text(entry.body),
            "see": entry.failure_entry and f"sagas failed show {entry.message_id}",
        }
        yield from (f"{name}: {text}" for name, text in facts.items() if text)
        for name, value in entry.changes.items():
            yield f"{name} = {json.dumps(value, ensure_ascii=False)}"
        for effect in entry.effects:
            what = self.relative(effect) if "endpoint" in effect else effect.get("type")
            due = self.time(due_time(effect))
            words = effect["effect"], what, effect.get("count"), due and f"for {due}"
            yield "-> " + " ".join(str(word) for word in words if word)

    def kinds(self, kinds: list[FailureKind]) -> None:
        rows = ((k.id, f"{k.count:,}", k.type, shortened(k.cause, 120)) for k in kinds)
        echo_table(("kind", "count", "type", "error"), rows)

    def messages(self, messages: list[UnfinishedMessage]) -> None:
        echo_table(
            ("id", "type", "status", "stored", "awaits", "until", "error"),
            (
                (
                    *(m.id, m.subject, m.status, self.when(m.stored_at), " or ".join(m.awaits)),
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


def rule(repeating: Timeout | ScheduledTask) -> str | None:
    return repeating.cron and f"{repeating.cron} in {repeating.zone}"


def key_of(of: Instance | UnfinishedMessage) -> str | None:
    return f"(any whose {of.lookup} is {of.key})" if of.lookup else of.key


def call_status(call: Call) -> str:
    if not call.outcome:
        return call.status
    how = "could not" if call.failure_id else "has yet to"
    return f"{call.outcome}, which its saga {how} handle"


def flag(timeout: Timeout) -> str | None:
    if timeout.failed:
        return "failed"
    return "paused" if timeout.paused else "overdue" if timeout.overdue else None


def _length(seconds: float | None) -> str | None:
    return None if seconds is None else format_seconds(seconds)


def _result(step: Step) -> str:
    return "" if step.result is None else json.dumps(step.result, ensure_ascii=False)


def _event(event: EventView) -> str:
    return f"{event.kind} ({event.rejection})" if event.rejection else event.label
