"""Store a batch of broker messages, in the caller's transaction."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.admin.monitor import state, tables
from celery_sagas.admin.monitor.reports import (
    MAX_REPORT_BYTES,
    Report,
    UnreadableReport,
    header_text,
    read_report,
    size_of,
    storable,
)
from celery_sagas.broker.unreadable import PROBLEM_HEADER, SIZE_HEADER

Delivery = tuple[Mapping[str, object], bytes]

_MAX_HEADERS, _MAX_HEADER_LENGTH = 100, 10_000
_REPORT_COLUMNS = [tables.reports.c[field.name] for field in fields(Report)]


def ingest(connection: sa.Connection, now: datetime, deliveries: Iterable[Delivery]) -> None:
    reports = {}
    for headers, body in deliveries:
        try:
            report = read_report(headers, body)
            reports[report.id] = report
        except UnreadableReport as error:
            _park(connection, now, headers, body, str(error))
    known = sa.select(tables.reports.c.id).where(tables.reports.c.id.in_(reports))
    for id in connection.scalars(known).all():
        del reports[id]
    if reports:
        rows = [{**vars(report), "id": id, "received_at": now} for id, report in reports.items()]
        connection.execute(tables.reports.insert(), rows)
        _advance_timeouts(connection, now, reports.values())
        _end_sagas(connection, now, reports.values())
        _answer_operations(connection, now, reports.values())


def park_refused(connection: sa.Connection, now: datetime, delivery: Delivery, cause: str) -> None:
    """Park in ASCII, which any database takes, a message whose text this one did not."""
    headers, body = delivery
    plain = {_ascii(name): _ascii(value) for name, value in headers.items()}
    _park(connection, now, plain, body, _ascii(f"The monitor's database refused it: {cause}"))


def _advance_timeouts(connection: sa.Connection, now: datetime, new: Collection[Report]) -> None:
    changes = [report for report in new if report.kind in (*state.SCHEDULING, *state.ENDING)]
    if not changes:
        return
    touched = tables.timeouts.c.id.in_({report.timeout_id for report in changes})
    changes += _deciding_reports(connection, touched)
    by_timeout = defaultdict(list)
    for report in changes:
        by_timeout[report.timeout_id].append(report)
    completed = _completed(connection, {report.saga_id for report in changes})
    rows = [state.timeout_row(reports, completed) for reports in by_timeout.values()]
    connection.execute(tables.timeouts.delete().where(touched))
    connection.execute(tables.timeouts.insert(), [{**row, "received_at": now} for row in rows])


def _deciding_reports(connection: sa.Connection, which: sa.ColumnElement[bool]) -> list[Report]:
    timeouts = tables.timeouts.c
    pairs = sa.select(timeouts.latest_report, timeouts.schedule_report).where(which)
    ids = {id for pair in connection.execute(pairs) for id in pair if id}
    query = sa.select(*_REPORT_COLUMNS).where(tables.reports.c.id.in_(ids))
    return [Report(*row) for row in connection.execute(query)]


def _completed(connection: sa.Connection, saga_ids: Collection[str]) -> set[str]:
    reports = tables.reports.c
    query = sa.select(reports.saga_id).where(reports.saga_id.in_(saga_ids))
    return set(connection.scalars(query.where(reports.kind == "completed")))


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
