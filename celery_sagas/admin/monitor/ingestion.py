"""Store a batch of broker messages, in the caller's transaction."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.admin.monitor import endpoints, erasures, state, tables
from celery_sagas.admin.monitor.reports import (
    MAX_REPORT_BYTES,
    Report,
    SnapshotPage,
    UnreadableReport,
    header_text,
    read_report,
    size_of,
    storable,
)
from celery_sagas.admin.monitor.snapshots import apply_page
from celery_sagas.broker.reports import SNAPSHOTS
from celery_sagas.broker.unreadable import PROBLEM_HEADER, SIZE_HEADER

Delivery = tuple[Mapping[str, object], bytes]

_MAX_HEADERS, _MAX_HEADER_LENGTH = 100, 10_000
_REPORT_COLUMNS = [tables.reports.c[field.name] for field in fields(Report)]
_CONTRADICTIONS = ("SagaNotFound", "TimeoutNotFound", "VersionMismatch")


def ingest(connection: sa.Connection, now: datetime, deliveries: Iterable[Delivery]) -> None:
    reports, pages, able = [], [], {}
    for headers, body in deliveries:
        try:
            read = read_report(headers, body)
        except UnreadableReport as error:
            _park(connection, now, headers, body, str(error))
            continue
        if isinstance(read, SnapshotPage):
            pages.append(read)
        else:
            reports.append(read)
            if header_text(headers.get(SNAPSHOTS)) == "true":
                able[read.endpoint] = read.address
    if able:
        endpoints.meet(connection, now, able)
    _store(connection, now, reports)
    for page in pages:
        _store(connection, now, page.erasures)
        apply_page(connection, now, page)


def _store(connection: sa.Connection, now: datetime, read: list[Report]) -> None:
    reports = {report.id: report for report in read}
    known = sa.select(tables.reports.c.id).where(tables.reports.c.id.in_(reports))
    for id in connection.scalars(known).all() if reports else ():
        del reports[id]
    if not reports:
        return
    reports = erasures.without_erased(connection, reports)
    rows = [{**vars(report), "received_at": now} for report in reports.values()]
    connection.execute(tables.reports.insert(), rows)
    new = reports.values()
    doubted = _advance_timeouts(connection, now, new)
    _end_sagas(connection, now, new)
    erasures.erase(connection, now, [report for report in new if report.ending == "erased"])
    _answer_operations(connection, now, new)
    endpoints.hear(connection, now, {report.endpoint for report in new if report.operation_id})
    endpoints.doubt(connection, now, doubted | _contradicted(connection, new))


def park_refused(connection: sa.Connection, now: datetime, delivery: Delivery, cause: str) -> None:
    """Park in ASCII, which any database takes, a message whose text this one did not."""
    headers, body = delivery
    plain = {_ascii(name): _ascii(value) for name, value in headers.items()}
    _park(connection, now, plain, body, _ascii(f"The monitor's database refused it: {cause}"))


def _advance_timeouts(
    connection: sa.Connection, now: datetime, new: Collection[Report]
) -> set[str]:
    """Return the endpoints whose reports have a gap."""
    changes = _by_timeout(each for each in new if each.kind in (*state.SCHEDULING, *state.ENDING))
    if not changes:
        return set()
    touched = tables.timeouts.c.id.in_(changes)
    found = connection.execute(sa.select(tables.timeouts).where(touched)).mappings()
    before = {row["id"]: row for row in found}
    ids = {row[name] for row in before.values() for name in ("latest_report", "schedule_report")}
    deciding = sa.select(*_REPORT_COLUMNS).where(tables.reports.c.id.in_(ids - {None}))
    held = _by_timeout(Report(**row) for row in connection.execute(deciding).mappings())
    completed = _completed(connection, {reports[0].saga_id for reports in changes.values()})
    rows, doubted = [], set()
    for id, reports in changes.items():
        row, old = state.timeout_row([*held[id], *reports], completed), before.get(id)
        # A report that changes nothing must not shield the row from a snapshot.
        is_same = old and old["latest_report"] == row["latest_report"]
        received_at = old["received_at"] if old and is_same else now
        rows.append({**row, "received_at": received_at, "paused": bool(old and old["paused"])})
        # A workflow's clean-up may request a timeout after its abort was reported.
        ended_at = completed.get(row["saga_id"])
        is_after_end = ended_at and any(report.changed_at > ended_at for report in reports)
        if is_after_end or state.has_gap(held[id], reports):
            doubted.add(row["endpoint"])
    connection.execute(tables.timeouts.delete().where(touched))
    connection.execute(tables.timeouts.insert(), rows)
    return doubted


def _by_timeout(reports: Iterable[Report]) -> dict[str | None, list[Report]]:
    found = defaultdict(list)
    for report in reports:
        found[report.timeout_id].append(report)
    return found


def _completed(connection: sa.Connection, saga_ids: Collection[str]) -> dict[str, datetime]:
    """Return when each saga ended, unless a snapshot has since found a timeout of it."""
    reports, later = tables.reports.c, tables.reports.alias().c
    found = (later.saga_id == reports.saga_id, later.kind == "found")
    is_overruled = sa.exists().where(*found, later.received_at > reports.received_at)
    query = sa.select(reports.saga_id, reports.changed_at).where(reports.saga_id.in_(saga_ids))
    rows = connection.execute(query.where(reports.kind == "completed", ~is_overruled))
    return {row.saga_id: row.changed_at for row in rows}


def _contradicted(connection: sa.Connection, new: Collection[Report]) -> set[str]:
    """Return the endpoints that have called a timeout gone or changed, though it is listed."""
    ids = {report.timeout_id for report in new if report.reason in _CONTRADICTIONS}
    timeouts = tables.timeouts.c
    listed = sa.select(timeouts.endpoint).where(timeouts.id.in_(ids), timeouts.status == "pending")
    return set(connection.scalars(listed)) if ids else set()


def _end_sagas(connection: sa.Connection, now: datetime, new: Collection[Report]) -> None:
    if ids := {report.saga_id for report in new if report.kind == "completed"}:
        timeouts = tables.timeouts.c
        pending = (timeouts.saga_id.in_(ids), timeouts.status == "pending")
        ended = tables.timeouts.update().values(status="ended", received_at=now)
        connection.execute(ended.where(*pending))


def _answer_operations(connection: sa.Connection, now: datetime, new: Collection[Report]) -> None:
    operations = tables.operations.c
    for report in new:
        if report.operation_id is None:
            continue
        answer = tables.operations.update().where(operations.id == report.operation_id)
        answer = answer.values(answered_at=now)
        if report.kind == "rejected":
            # A copy that outlived the endpoint's memory of it is rejected, though it was applied.
            answer = answer.where(operations.outcome.is_(None))
            connection.execute(answer.values(outcome="rejected", rejection=report.reason))
        else:
            connection.execute(answer.values(outcome="applied", rejection=None))


def _park(
    connection: sa.Connection, now: datetime, headers: Mapping[str, object], body: bytes, error: str
) -> None:
    sent = [pair for pair in headers.items() if pair[0] not in (PROBLEM_HEADER, SIZE_HEADER)]
    texts = {_text(name): _text(value) for name, value in sent[:_MAX_HEADERS]}
    id = hashlib.sha256(json.dumps(texts, sort_keys=True).encode() + body).hexdigest()
    size = size_of(headers, body)
    row = {"error": error, "headers": texts, "body": body[:MAX_REPORT_BYTES], "size": size}
    connection.execute(tables.parked.delete().where(tables.parked.c.id == id))
    connection.execute(tables.parked.insert().values(id=id, received_at=now, **row))


def _text(value: object) -> str:
    return header_text(value)[:_MAX_HEADER_LENGTH]


def _ascii(value: object) -> str:
    return storable(header_text(value)).encode("ascii", "backslashreplace").decode()
