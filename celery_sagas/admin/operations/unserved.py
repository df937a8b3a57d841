"""Work that is stored under another endpoint, which no worker serves. A rename leaves that."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.engine.rows import ENDED
from celery_sagas.operations.paging import Condition
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.sql import MOMENT
from celery_sagas.store.tables import messages, sagas, tasks, workers

_s, _w = sagas.c, workers.c
_SERVED = sa.select(_w.endpoint).where(_w.serves == sa.true(), _w.alive_until > MOMENT)
_AFTER: sa.BindParameter[str] = sa.bindparam("after")


def _next_endpoint(table: sa.Table, *conditions: Condition) -> sa.Select[tuple[str]]:
    """One step along an index, so that a probe does not read the rows of a busy endpoint."""
    endpoint = table.c.endpoint
    return sa.select(endpoint).where(endpoint > _AFTER, *conditions).order_by(endpoint).limit(1)


# A timeout or a call belongs to a saga, so these three cover them.
_WORK = (
    ("sagas", _next_endpoint(sagas, _s.status == "live", _s.started_at.is_not(None))),
    ("sagas", _next_endpoint(sagas, _s.status == "aborting", _s.started_at.is_not(None))),
    ("messages", _next_endpoint(messages)),
    ("tasks", _next_endpoint(tasks, tasks.c.state.not_in(ENDED))),
)


def unserved_endpoints(sql: Sql, ours: str, now: datetime) -> Iterator[str]:
    """Yield a warning for each other endpoint that has unfinished work and no live worker."""
    served = {ours, *sql.execute(_SERVED, moment=now).scalars()}
    work: dict[str, dict[str, None]] = defaultdict(dict)
    for kind, select in _WORK:
        endpoint = ""
        while endpoint := sql.execute(select, after=endpoint).scalar() or "":
            if endpoint not in served:
                work[endpoint][kind] = None
    for endpoint, kinds in sorted(work.items()):
        yield (
            f'The endpoint "{endpoint}" has unfinished {" and ".join(kinds)} in this database, and '
            f'no running worker. If that was this app\'s name, set sagas_endpoint = "{endpoint}". '
            "Otherwise start that endpoint's workers."
        )
