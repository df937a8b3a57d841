"""What a set of reports says about a timeout, whatever order they came in."""

from collections.abc import Collection, Iterable
from typing import Any

from celery_sagas.admin.monitor.reports import Report

SCHEDULING = ("requested", "rescheduled")
ENDING = ("triggered", "cancelled")


def position(report: Report) -> tuple[int, bool, Any, str]:
    """Version, then rank. The rest only settles ties, which a sound endpoint never reports."""
    return report.version or 0, report.kind in ENDING, report.changed_at, report.id


def timeout_row(reports: Iterable[Report], completed_sagas: Collection[str]) -> dict[str, Any]:
    """The row for one timeout's scheduling and ending reports.

    Only two of them matter, so those two can stand in for all that came before.
    """
    ordered = sorted(reports, key=position)
    latest = ordered[-1]
    schedule = next((report for report in reversed(ordered) if report.kind in SCHEDULING), None)
    waiting = "ended" if latest.saga_id in completed_sagas else "pending"
    shared = ("version", "endpoint", "address", "saga_type", "saga_id", "key", "type")
    return {
        **{name: getattr(latest, name) for name in shared},
        "id": latest.timeout_id,
        "status": latest.kind if latest.kind in ENDING else waiting,
        "due_at": schedule and schedule.due_at,
        "latest_report": latest.id,
        "schedule_report": schedule and schedule.id,
    }
