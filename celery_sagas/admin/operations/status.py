"""How much work waits, and whether any has waited too long."""

from datetime import timedelta

from celery_sagas.admin.operations.results import Status
from celery_sagas.admin.operations.times import format_duration, format_time
from celery_sagas.engine.runtime import Runtime
from celery_sagas.store.search.census import Census


def read_status(runtime: Runtime, max_age: timedelta, max_failed: int | None) -> Status:
    with runtime.brief() as store:
        now = store.now()
        totals = Census(store).totals(now)
    workers = f"Check that a worker serves the queue {runtime.settings.endpoint}."
    waits = (
        (totals.ready.oldest, "The oldest unhandled message has waited since", workers),
        (totals.due_timeouts.oldest, "The oldest unfired timeout has been due since", workers),
        (
            totals.unsent.oldest,
            "The oldest unsent row has waited since",
            "Check the broker, and that a worker runs.",
        ),
    )
    problems = [
        f"{what} {format_time(oldest)} ({format_duration(now - oldest)}). {advice}"
        for oldest, what, advice in waits
        if oldest is not None and now - oldest > max_age
    ]
    if max_failed is not None and totals.failed.total > max_failed:
        problems.append(
            f"The failed list holds {totals.failed.total:,}; the limit is {max_failed:,}."
        )
    return Status(
        endpoint=runtime.settings.endpoint,
        now=now,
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
    )
