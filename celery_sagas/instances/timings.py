"""For each workflow: how many instances have each status, and how long their steps take.

Counts stop at a cap, and times are those of a sample, so the cost does not grow with the table.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import sqlalchemy as sa

from celery_sagas.api.handle import ENDED
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import record_in
from celery_sagas.engine.rows import SagaRow
from celery_sagas.instances import repair
from celery_sagas.operations import paging
from celery_sagas.operations.paging import Condition
from celery_sagas.steps import ended
from celery_sagas.steps.models import Step
from celery_sagas.steps.reading import Reading
from celery_sagas.store.dialects.base import Sql, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, belongs_here, using
from celery_sagas.store.store import Store
from celery_sagas.store.tables import sagas

MOST_COUNTED = 100_000
# Of each of the sampled statuses: so many instances, or as many as have so many steps.
SAMPLED, _ENOUGH_STEPS = 100, 5000
_SAMPLED_STATUSES = ("live", "completed", "aborted")
_READ_AT_ONCE, _LONGEST_RECORD, _MOST_NAMES = 20, 1024 * 1024, 50

_s = sagas.c


@dataclass(frozen=True)
class Spread:
    """Some lengths of time, in seconds."""

    median: float
    p95: float


@dataclass(frozen=True)
class StepTimes:
    kind: str
    name: str
    count: int
    """How many finished steps of the sample have this kind and name."""
    queue: Spread | None
    """The wait for a worker. Only a task has one."""
    run: Spread


@dataclass(frozen=True)
class WorkflowSummary:
    name: str
    counts: dict[str, int]
    """Instances by status. Each count stops at 100,000."""
    steps: list[StepTimes]
    """Over the latest 100 instances each of the unfinished, the completed and the aborted."""


def summaries(store: Store, registry: Registry) -> list[WorkflowSummary]:
    return [
        WorkflowSummary(
            each.name, _counts(store.sql, each.names), _times(store, registry, each.names)
        )
        for each in sorted(registry.workflows, key=lambda each: each.name)
    ]


def _in_index(name: str, status: str) -> sa.Select[tuple[str]]:
    """Select the ids of one range of an index. "live" takes in the failed and the paused."""
    stored, ending = ("completed", status) if status in ENDED else (status, None)
    found = _s.status == stored, _s.endpoint == ENDPOINT, _s.saga_type == name, _s.ending == ending
    return using(sa.select(_s.id).where(*found, _s.started_at.is_not(None)), sagas, "sagas_status")


def _counts(sql: Sql, names: Sequence[str]) -> dict[str, int]:
    def count(select: sa.Select[tuple[str]], most: int = MOST_COUNTED) -> int:
        return int(sql.execute(paging.counting(select, most)).scalar_one())

    def stopped(index: str, *conditions: Condition) -> int:
        ours = sa.select(_s.id).where(belongs_here(sagas), _s.saga_type.in_(names), *conditions)
        return count(using(ours, sagas, index))

    failed = stopped("sagas_failed", _s.failed_at.is_not(None), _s.paused_at.is_(None))
    paused = stopped("sagas_paused", _s.paused_at.is_not(None))
    live = sum(count(_in_index(e, "live"), MOST_COUNTED + failed + paused) for e in names)
    counts = {"live": max(live - failed - paused, 0), "failed": failed, "paused": paused}
    for status in ("aborting", *ENDED):
        counts[status] = sum(count(_in_index(name, status)) for name in names)
    return {status: min(number, MOST_COUNTED) for status, number in counts.items()}


def _times(store: Store, registry: Registry, names: Sequence[str]) -> list[StepTimes]:
    groups: defaultdict[tuple[str, str], list[Step]] = defaultdict(list)
    for name in names:
        for status in _SAMPLED_STATUSES:
            for step in _sample(store, registry, name, status):
                if step.ended_at and step.status != "withdrawn":
                    groups[step.kind, step.name].append(step)
    commonest = sorted(groups, key=lambda group: -len(groups[group]))[:_MOST_NAMES]
    return [
        StepTimes(
            *group,
            len(steps := groups[group]),
            _spread([each.queue_seconds for each in steps]),
            _spread([each.run_seconds for each in steps]) or Spread(0, 0),
        )
        for group in sorted(commonest, key=lambda group: min(e.number for e in groups[group]))
    ]


def _sample(store: Store, registry: Registry, name: str, status: str) -> Iterator[Step]:
    latest = _in_index(name, status).with_only_columns(*columns_of(sagas, SagaRow))
    latest = latest.order_by(_s.started_at.desc())
    rows = rows_as(SagaRow, store.sql.execute(latest.limit(SAMPLED)).all())
    wanted = _ENOUGH_STEPS
    while rows and wanted > 0:
        some, rows = rows[:_READ_AT_ONCE], rows[_READ_AT_ONCE:]
        if status in ENDED:
            found = list(ended.read(store.sql, some).values())
        else:
            short = [e for e in some if (s := record_in(e.state)) and s.flow_size < _LONGEST_RECORD]
            found = [Reading(registry, turns).steps for _, turns in repair.records_of(store, short)]
        for steps in found:
            wanted -= len(steps)
            yield from steps


def _spread(seconds: list[float | None]) -> Spread | None:
    """Return the nearest ranks, or None if no length is known."""
    known = sorted(each for each in seconds if each is not None)
    return Spread(*(known[ceil(len(known) * e / 100) - 1] for e in (50, 95))) if known else None
