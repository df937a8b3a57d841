"""Keeping a timeout behind every older, unfinished message of its saga."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.message import family
from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.engine.plan import Plan, decode, target
from celery_sagas.engine.unit import Unit

# Claims take the oldest rows first, so older ones are mostly other workers' batches. Past this
# many, a timeout waits for the backlog to shrink rather than decode all of it.
_MOST_DECODED = 1000


def blocked(unit: Unit, plans: Sequence[Plan]) -> set[int]:
    """The timeouts and call deadlines of a batch that must step back. Their sagas are locked."""
    timed = [plan.row for plan in plans if _will_fire(unit, plan)]
    if not timed:
        return set()
    registry, queries = unit.runtime.registry, unit.store.precedence
    refs = {row.seq: _canonical(unit, Address(str(row.saga_type), str(row.key))) for row in timed}
    before = max(row.ordered_at for row in timed)
    # The batch's own rows are handled in order of time, so they cannot be overtaken.
    own = [plan.row.seq for plan in plans]
    sagas = {saga for ref in refs.values() if (saga := registry.saga(ref.saga_type))}
    # Unrouted rows first: one that is routed meanwhile then shows in one query or the other.
    older = list(_unrouted(unit, sagas, before, own))
    older += queries.routed([ref.key for ref in refs.values()], before, own)
    older += queries.earlier_timeouts(
        [str(row.saga_id) for row in timed], before, [row.message_id for row in timed]
    )
    oldest: dict[Address | None, datetime] = {}
    for ref, at in sorted(older, key=lambda each: each[1], reverse=True):
        oldest[ref and _canonical(unit, ref)] = at
    return {
        row.seq
        for row in timed
        if row.ordered_at
        > min(unit.now, oldest.get(refs[row.seq], before), oldest.get(None, before))
    }


def _will_fire(unit: Unit, plan: Plan) -> bool:
    row: StoredMessage = plan.row
    if row.kind != "timeout":
        return row.kind == "outcome" and "deadline" in row.meta
    timeout = unit.stored_timeout(row.meta["timeout_id"])
    return timeout is not None and timeout.trigger_id == row.message_id


def _canonical(unit: Unit, ref: Address) -> Address:
    return Address(unit.runtime.registry.saga_names(ref.saga_type)[0], ref.key)


def _unrouted(
    unit: Unit, sagas: set[SagaDefinition], before: datetime, own: list[int]
) -> Iterator[tuple[Address | None, datetime]]:
    """The sagas of older rows. None stands for every saga, from where reading stopped."""
    registry = unit.runtime.registry
    handled = (each for saga in sagas for cls in saga.handlers for each in family(cls))
    types = {name for cls in handled for name in cls.__stored_names__}
    rows = unit.store.precedence.unrouted(types, before, own, _MOST_DECODED) if types else ()
    for at, name, body, headers in rows:
        # A row that cannot be read or has no key is on its way to the failed list.
        with suppress(Exception):
            cls = registry.message_class(name)
            assert cls is not None
            message = decode(cls, body)
            for saga, handler in registry.receivers(cls).sagas:
                if saga in sagas:
                    yield target(saga, handler, message, headers).refs[0], at
    if len(rows) == _MOST_DECODED:
        yield None, rows[-1][0]
