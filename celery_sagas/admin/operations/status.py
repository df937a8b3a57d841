"""How much work waits, and whether any has waited too long."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo

from celery_sagas.admin.operations.census import Census
from celery_sagas.admin.operations.unserved import unserved_endpoints
from celery_sagas.calls.models import UNDER_WAY
from celery_sagas.calls.search import CallCensus
from celery_sagas.engine.rows import WorkerRow
from celery_sagas.limits.state import LimitState
from celery_sagas.limits.statements import LimitRows
from celery_sagas.operations.times import format_duration, format_time
from celery_sagas.runtime import Runtime
from celery_sagas.store.dialects.base import OldTransaction

# A transaction is named at this age or, if its age is hidden, after this many others.
_OLD, _FAR_BEHIND = timedelta(seconds=10), 1000
_MOST_NAMED = 10
CALL_STATUSES = (*UNDER_WAY, "failed", "undo_failed")


@dataclass(frozen=True)
class CallTally:
    count: int
    oldest: datetime | None


@dataclass(frozen=True)
class SlowHandler:
    """A handler that has been running for long, and where it was a moment ago."""

    message_id: str
    type: str
    worker: str
    since: datetime
    stack: str


@dataclass(frozen=True)
class Status:
    """The figures behind a probe and the metrics."""

    endpoint: str
    now: datetime
    ok: bool
    """Whether there are no `problems`."""
    backlog: int
    """Messages that a worker could handle now."""
    oldest_unhandled: datetime | None
    delayed: int
    held: int
    failed: int
    pending_timeouts: int
    due_timeouts: int
    """Pending, with the due time passed."""
    overdue_timeouts: int
    failed_timeouts: int
    oldest_due: datetime | None
    unsent: int
    """Outbox rows that the broker should have by now."""
    oldest_unsent: datetime | None
    problems: list[str] = field(default_factory=list)
    """A sentence for each kind of work that is overdue. Empty when all is well."""
    slow_handlers: list[SlowHandler] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that slows the work down, though nothing may be overdue yet."""
    calls: dict[str, CallTally] = field(default_factory=dict)
    """For each status in which something waits for a call."""
    workers: int = 0
    """Those that are alive, and handle the endpoint's messages."""
    paused_sagas: int = 0
    kept: int = 0
    """Messages, timeouts and outcomes that wait for a paused saga."""
    due_schedules: int = 0
    """Scheduled tasks and rules whose time has passed."""
    overdue_schedules: int = 0
    oldest_due_schedule: datetime | None = None
    paused_schedules: int = 0

    def age(self, moment: datetime | None) -> float:
        """Seconds from `moment` to now, or 0 without one: `age(oldest_due)` is the lateness."""
        return max((self.now - moment).total_seconds(), 0.0) if moment else 0.0


def read_status(
    runtime: Runtime,
    max_age: timedelta,
    max_failed: int | None,
    zone: tzinfo,
    max_call_age: timedelta | None = None,
) -> Status:
    with runtime.connect() as store:
        now = store.now()
        totals = Census(store.sql).totals(now)
        slow = [
            SlowHandler(r.message_id, r.type, r.worker, r.since, r.stack)
            for r in store.workers.slow_handlers()
        ]
        search = CallCensus(store.sql)
        tallies, lost = search.tallies(), search.lost_queues(now - max_age)
        set_aside = search.set_aside(_MOST_NAMED)
        limits = {name: LimitRows(store.sql).read(name) for name in runtime.settings.limits}
        serving = [each for each in store.workers.seen() if each.serves]
        unserved = list(unserved_endpoints(store.sql, runtime.settings.endpoint, now))
        oldest_open = [OldTransaction(*row) for row in store.sql.oldest_transaction()]
    workers = f"Check that a worker serves the queue {runtime.settings.endpoint}."
    waits = (
        (totals.ready.oldest, "The oldest unhandled message has waited since", workers),
        (totals.due_timeouts.oldest, "The oldest unfired timeout has been due since", workers),
        (totals.due_schedules.oldest, "The oldest scheduled task has been due since", workers),
        (totals.inline_calls.oldest, "The oldest unstarted inline call has waited since", workers),
        (
            totals.unsent.oldest,
            "The oldest unsent task or message has waited since",
            "Check the broker, and that a worker runs.",
        ),
    )
    problems = [
        f"{what} {format_time(oldest, zone)} ({format_duration(now - oldest)}). {advice}"
        for oldest, what, advice in waits
        if oldest is not None and now - oldest > max_age
    ]
    if max_failed is not None and totals.failed.total > max_failed:
        problems.append(
            f"The failed list holds {totals.failed.total:,}; the limit is {max_failed:,}."
        )
    calls = {each: CallTally(*tallies.get(each, (0, None))) for each in CALL_STATUSES}
    alive = sum(each.alive_until > now for each in serving)
    notes = [] if alive else [_no_worker(serving, runtime.settings.endpoint, now)]
    satellite = runtime.settings.satellite_queue
    if alive and not any(satellite in each.queues for each in serving if each.alive_until > now):
        notes.append(
            f"No worker reads the queue {satellite}, so a monitor's requests wait there. "
            "Add it to a worker's -Q."
        )
    problems += [
        f"{row.type} {row.key or row.message_id} cannot be processed, and is set aside. {row.error}"
        for row in set_aside
    ]
    for queue, count, awaited in lost:
        (problems if awaited else notes).append(
            f"The queue {queue} no longer has {count:,} of its tasks, and no worker has reported "
            "on them. They are not published again, since no consumer of that queue is running, or "
            "one takes no leases and may be running them. See sagas calls list --status lost."
        )
    for status in UNDER_WAY:
        if (since := calls[status].oldest) is None or status == "scheduled":
            continue
        sentence = (
            f"The oldest {status} call was made {format_duration(now - since)} ago. "
            f"See sagas calls list --status {status}."
        )
        # A task may be meant to take hours, so only the operator can say what is too long.
        if max_call_age is not None and now - since > max_call_age:
            problems.append(sentence)
        elif status == "queued" and now - since > max_age:
            notes.append(sentence)
    return Status(
        endpoint=runtime.settings.endpoint,
        now=now,
        ok=not problems,
        backlog=totals.ready.total,
        oldest_unhandled=totals.ready.oldest,
        delayed=totals.delayed.total,
        held=totals.held.total,
        failed=totals.failed.total,
        pending_timeouts=totals.pending_timeouts.total,
        due_timeouts=totals.due_timeouts.total,
        overdue_timeouts=totals.overdue_timeouts.total,
        failed_timeouts=totals.failed_timeouts.total,
        oldest_due=totals.due_timeouts.oldest,
        unsent=totals.unsent.total,
        oldest_unsent=totals.unsent.oldest,
        problems=problems,
        slow_handlers=slow,
        notes=notes + unserved + _paused_limits(limits, now) + _notes(slow, oldest_open, now),
        calls=calls,
        workers=alive,
        paused_sagas=totals.paused_sagas.total,
        kept=totals.kept.total,
        due_schedules=totals.due_schedules.total,
        overdue_schedules=totals.overdue_schedules.total,
        oldest_due_schedule=totals.due_schedules.oldest,
        paused_schedules=totals.paused_schedules.total,
    )


def _no_worker(seen: list[WorkerRow], endpoint: str, now: datetime) -> str:
    if not seen:
        return f"No worker is running for {endpoint}."
    last = format_duration(now - max(each.seen_at for each in seen))
    return f"No worker is running for {endpoint}. The last one was seen {last} ago."


def _paused_limits(limits: dict[str, LimitState], now: datetime) -> list[str]:
    return [
        f"The limit {name} has been paused for {format_duration(now - state.paused.at)}."
        if state.paused
        else f"The limit {name} has {state.paused_shares:,} of its shares paused."
        for name, state in limits.items()
        if state.paused or state.paused_shares
    ]


def _notes(slow: list[SlowHandler], oldest_open: list[OldTransaction], now: datetime) -> list[str]:
    notes = [
        f"{each.type} {each.message_id} has been in its handler for "
        f"{format_duration(now - each.since)}, on {each.worker}."
        for each in slow
    ]
    for session, _, since, behind in oldest_open:
        if now - since > _OLD if since else behind > _FAR_BEHIND:
            age = f"for {format_duration(now - since)}" if since else f"while {behind:,} others ran"
            notes.append(
                f"PostgreSQL session {session} has kept a transaction open {age}. Until it ends, "
                "finished rows cannot be cleaned up."
            )
    return notes
