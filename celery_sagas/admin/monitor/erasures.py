"""Remove the payloads and reasons of erased sagas, and keep late reports from restoring them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.admin.monitor.reports import Report
from celery_sagas.admin.monitor.tables import operations, parked, reports, timeouts

_r, _t = reports.c, timeouts.c
# A report names its saga before its payload, well within this many bytes.
_START = 8000


def without_erased(connection: sa.Connection, new: Mapping[str, Report]) -> dict[str, Report]:
    """Return the reports, with those that are older than their saga's erasure emptied."""
    keys = {report.key for report in new.values() if report.key is not None}
    saga = (_r.endpoint, _r.saga_type, _r.key)
    erased = sa.select(*saga, sa.func.max(_r.changed_at)).group_by(*saga)
    found = connection.execute(erased.where(_r.ending == "erased", _r.key.in_(keys)))
    erased_at = {(endpoint, saga_type, key): at for endpoint, saga_type, key, at in found}

    def emptied(report: Report) -> Report:
        at = erased_at.get((report.endpoint, report.saga_type, report.key))
        if at is None or report.changed_at > at:
            return report
        # With no trigger id, a sync brings the payload back if the erasure was undone by a restore.
        return replace(report, payload=None, why=None, trigger_id=None)

    return {id: emptied(report) for id, report in new.items()}


def erase(connection: sa.Connection, now: datetime, erasures: Collection[Report]) -> None:
    """Empty and end every instance that had one of these keys when it was erased."""
    every: set[str] = set()
    for erasure in erasures:
        saga = (_r.key == erasure.key, _r.endpoint == erasure.endpoint)
        earlier = (*saga, _r.saga_type == erasure.saga_type, _r.changed_at <= erasure.changed_at)
        found = connection.scalars(sa.select(_r.saga_id).where(*earlier).distinct())
        ids = {erasure.saga_id, *(() if erasure.key is None else found)}
        every |= ids
        # The reason for the erasure itself stays, as it does at the endpoint.
        others = _r.ending.is_(None) | (_r.ending != "erased")
        theirs = reports.update().where(_r.saga_id.in_(ids), others)
        connection.execute(theirs.values(payload=None, why=None))
        asked = operations.c.timeout_id.in_(sa.select(_t.id).where(_t.saga_id.in_(ids)))
        connection.execute(operations.update().where(asked).values(payload=None, reason=None))
        pending = timeouts.update().where(_t.saga_id.in_(ids), _t.status == "pending")
        connection.execute(pending.values(status="ended", received_at=now))
    if every:
        _discard_parked(connection, [id.encode() for id in every])


def _discard_parked(connection: sa.Connection, saga_ids: list[bytes]) -> None:
    start = sa.func.substr(parked.c.body, 1, _START, type_=parked.c.body.type)
    page = sa.select(parked.c.id, start).order_by(parked.c.id).limit(500)
    after = ""
    while rows := connection.execute(page.where(parked.c.id > after)).all():
        named = [id for id, body in rows if any(each in (body or b"") for each in saga_ids)]
        connection.execute(parked.delete().where(parked.c.id.in_(named)))
        after = rows[-1].id
