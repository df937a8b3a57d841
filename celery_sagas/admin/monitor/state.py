"""What a set of reports says about a timeout, whatever order they came in."""

from collections.abc import Collection, Iterable
from typing import Any

from celery_sagas.admin.monitor.reports import Report

SCHEDULING = ("requested", "rescheduled", "found")
ENDING = ("triggered", "cancelled")
# What a timeout has from the report of its due time.
DETAILS = ("trigger_id", "name", "cron", "zone")


def position(report: Report) -> tuple[int, bool, Any, str]:
    """Version, then rank. The rest only settles ties, which a sound endpoint never reports."""
    return report.version or 0, report.kind in ENDING, report.changed_at, report.id


def timeout_row(reports: Iterable[Report], completed_sagas: Collection[str]) -> dict[str, Any]:
    """The row for one timeout's scheduling and ending reports.

    Only two of them matter, so those two can stand in for all that came before.
    """
    ordered = sorted(reports, key=position)
    latest = ordered[-1]
    if latest.kind not in ENDING:
        # A late report can say how a timeout that is gone ended, but cannot bring it back.
        latest = next((report for report in ordered if report.kind == "gone"), latest)
    schedule = next((report for report in reversed(ordered) if report.kind in SCHEDULING), None)
    waiting = "ended" if latest.saga_id in completed_sagas else "pending"
    shared = ("version", "endpoint", "address", "saga_type", "saga_id", "key", "type")
    return {
        **{name: getattr(latest, name) for name in shared},
        "id": latest.timeout_id,
        "status": waiting if latest.kind in SCHEDULING else latest.kind,
        **{name: schedule and getattr(schedule, name) for name in DETAILS},
        "due_at": schedule and schedule.due_at,
        "latest_report": latest.id,
        "schedule_report": schedule and schedule.id,
    }


def has_gap(held: Iterable[Report], new: Iterable[Report]) -> bool:
    """Return whether a timeout's new reports do not follow on from those that decided its row."""
    latest = max(held, key=position, default=None)
    for report in sorted(new, key=position):
        if latest and position(report) < position(latest):
            # A later change with a lower version was made after a restore from a backup.
            if report.changed_at > latest.changed_at:
                return True
            continue
        version = (latest.version or 0) if latest else 0
        if (report.version or 0) > version + (report.kind in SCHEDULING):
            return True
        if latest and latest.kind in ENDING:
            return True
        latest = report
    return False
