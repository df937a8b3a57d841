"""Finding the starts of a saga that are stored, and wait for a limit or for their time."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from celery_sagas.api import codec
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Remember
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.ports import Setup
from celery_sagas.engine.route import Received, intended
from celery_sagas.engine.rows import STARTABLE, UNPLACED, Address, MessageRow, TaskRow
from celery_sagas.engine.sender import as_message
from celery_sagas.sagas.starts import start_types
from celery_sagas.store.dialects.base import Part
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import tasks
from celery_sagas.tasks.statements import COLUMNS, as_tasks

# Where more starts than this must be read for their keys, any key is taken to be among them.
_MOST_READ = 1000

_t = tasks.c


def has_waiting_start(draft: Draft, input: Received) -> bool:
    """Return whether a start for the message's key has yet to be handled."""
    for start in draft.reader.starts_without_runs(input.addresses[0].key):
        if start.status in ("waiting", "queued") and start.saga_type in input.receiver.names:
            return True
    return bool(draft.setup.settings.limits) and _has_child_or_signature(draft, input)


def has_limited_start(draft: Draft, input: Received) -> bool:
    """Return whether a start for the message's key would have begun by now, but for its limit."""
    return bool(draft.setup.settings.limits) and (
        draft.reader.has_unplaced_start(input.addresses[0]) or _has_child_or_signature(draft, input)
    )


def _has_child_or_signature(draft: Draft, input: Received) -> bool:
    # The messages of one batch share a search.
    if (name := f"limited starts of {input.receiver.name}") not in draft.remembered:
        rows = draft.reader.limited_starts(draft.setup, input.receiver, _MOST_READ + 1)
        is_whole = len(rows) <= _MOST_READ
        found = {e for row in rows for e in started_by(draft.setup, row)} if is_whole else None
        draft.add(Remember(name, found, lambda: None))
    waiting = draft.remembered[name]
    return waiting is None or not waiting.isdisjoint(input.addresses)


def started_by(setup: Setup, row: TaskRow) -> set[Address]:
    """Return the sagas that a child or a workflow's signature would start."""
    message = _start_in(setup, row)
    inputs = intended(setup.registry, message) if message else ()
    starts = (e for e in inputs if isinstance(e, Received) and e.handler.mark.role == "starts")
    return {address for each in starts for address in each.addresses}


def _start_in(setup: Setup, row: TaskRow) -> MessageRow | None:
    if row.kind == "message":
        return as_message(row)
    if start := setup.tasks.start_in(row.body, setup.registry):
        with suppress(InvalidArgument):  # What cannot be stored starts nothing.
            name, body = start.__stored_names__[0], codec.dump(start, setup.settings.max_bytes)
            return MessageRow(row.message_id, "message", name, body, row.headers, MessageMeta())
    return None


class LimitedStarts(Part):
    """Children and signatures that may start a saga. Only their bodies hold their keys."""

    def in_states(
        self, setup: Setup, saga: SagaDefinition, states: Collection[str]
    ) -> list[TaskRow]:
        return as_tasks(self._sql.execute(self._select(setup, saga, states)))

    def unstarted(self, setup: Setup, saga: SagaDefinition, most: int) -> list[TaskRow]:
        """Find those that wait for a place, and the signatures that are on their way to workers."""
        is_child = (_t.kind == "message") & _t.call_id.is_not(None) & _t.state.in_(UNPLACED)
        is_signature = (_t.kind == "task") & _t.started_at.is_(None)
        select = self._select(setup, saga, (*UNPLACED, *STARTABLE)).where(is_child | is_signature)
        return as_tasks(self._sql.execute(select.limit(most)))

    def _select(
        self, setup: Setup, saga: SagaDefinition, states: Collection[str]
    ) -> sa.Select[Any]:
        limited = _t.endpoint == ENDPOINT, _t.limit_name.is_not(None), _t.state.in_(states)
        types = self._sql.execute(sa.select(_t.type).where(*limited).distinct())
        wanted = {name for (name,) in types if setup.tasks.is_workflow(name, setup.registry)}
        return sa.select(*COLUMNS).where(*limited, _t.type.in_(wanted | start_types(saga)))
