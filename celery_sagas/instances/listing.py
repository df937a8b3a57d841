"""``sagas.instances``: finding sagas, and seeing what has happened to one."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

from celery_sagas.api.errors import (
    InvalidArgument,
    NotFound,
    NotIndexed,
    suggestion,
)
from celery_sagas.api.events import Event
from celery_sagas.api.limits import escape
from celery_sagas.api.lookups import lock_name, text_of, why_not_declared
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.events.statements import LAST, EventRows
from celery_sagas.instances import repair
from celery_sagas.instances.exports import Export
from celery_sagas.instances.models import (
    Instance,
    InstanceFilter,
    InstanceStatus,
    WantedStatus,
    instance_of,
)
from celery_sagas.instances.search import InstanceSearch, has_key, holding
from celery_sagas.lookups import indexing
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.operations import callers, paging
from celery_sagas.operations.base import Listing
from celery_sagas.operations.names import (
    check_choice,
    check_limit,
    key_texts,
    saga_names,
    type_and_lookup,
)
from celery_sagas.operations.paging import Condition, Page
from celery_sagas.sagas import starts
from celery_sagas.steps.models import RewindPreview, Step
from celery_sagas.store.store import Store

_NO_LIMIT = 2**31 - 1
# If a key has rows under several of a saga's names, the first of these statuses wins.
_PRECEDENCE = ("live", "aborting", "completed")


class InstanceList(Listing):
    """The half of ``sagas.instances`` that only reads. ``InstanceControl`` adds the changes."""

    _lists_state = True

    def list(
        self,
        *,
        saga: object = None,
        status: WantedStatus | None = None,
        limit: int | None = None,
        after: Instance | None = None,
    ) -> builtins.list[Instance]:
        """Return the instances that match, in the order of their keys."""
        check_limit(limit)
        check_choice("status", status, get_args(WantedStatus))
        where = InstanceFilter(saga=saga, status=status)
        place = after.address[::-1] if after else None
        return self._instances(where, place, limit, only_started=status is None)

    def page(
        self, where: InstanceFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[Instance]:
        """Return a page of the instances that match, by key, including those yet to start."""
        start = paging.position(after, paging.TWO_NAMES)
        found = self._instances(where, start, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda saga: saga, lambda saga: saga.address[::-1])

    def count(self, where: InstanceFilter, *, up_to: int | None = None) -> int:
        """Count the instances that match and have started. Counting stops at ``up_to``."""
        with self._runtime.connect() as store:
            return self._search(store, where).count(store.sql, up_to)

    def get(self, saga: object, key: object) -> Instance | None:
        """Return the instance that has this key.

        It is None if the instance has not started, or ended longer ago than its retention.
        """
        with self._runtime.connect() as store:
            row = self._find(store, saga, key)
        return self._view(row) if row else None

    def journal(
        self,
        saga: object,
        key: object,
        *,
        limit: int | None = None,
        after: Event | int | None = None,
        before: Event | int | None = None,
    ) -> builtins.list[Event]:
        """Return what has happened to the instances with this key, oldest first.

        With ``before``, it returns the last ``limit`` entries before that one.
        """
        check_limit(limit)
        registry, mark = self._runtime.registry, before if after is None else after
        place = mark.seq if isinstance(mark, Event) else min(mark or 0, LAST)
        backwards = after is None and before is not None
        most = _NO_LIMIT if limit is None else limit
        names = saga_names(registry, saga)
        with self._runtime.connect() as store:
            found = [
                entry
                for text in key_texts(registry, saga, key)
                for entry in EventRows(store.sql).journal(
                    names, text, place, most, backwards=backwards
                )
            ]
        found.sort(key=lambda entry: entry.seq)
        return found[-most:] if backwards else found[:most]

    def steps(self, workflow: object, key: object) -> builtins.list[Step]:
        """Return a ``Step`` for each await of a workflow's present run, oldest first.

        After the workflow has ended, the last 1,000 are kept for its retention. They then have
        their arguments and results only if the workflow's journal is ``"full"``.
        """
        with self._runtime.connect() as store:
            return repair.Steps(self._runtime, store, self._existing(store, workflow, key)).all

    def preview_rewind(self, workflow: object, key: object, *, to: int | str) -> RewindPreview:
        """Return what ``rewind`` would forget and what it could undo, and change nothing."""
        with self._runtime.connect() as store:
            row = self._existing(store, workflow, key)
            return repair.Steps(self._runtime, store, row).preview(to)

    def export(self, saga: object, key: object) -> bytes:
        """Return a copy of an instance, with its timeouts, calls and waiting messages.

        Pass the copy to ``Harness.load`` to reproduce a problem in a test. Nothing in the copy is
        masked, and ``erase`` cannot reach it.
        """

        def read(draft: Draft, store: Store) -> bytes:
            row = self._existing(store, saga, key)
            draft.lock([address := Address(row.saga_type, row.key)])
            return Export.of(draft, store, address).dump()

        return callers.in_draft(self._runtime, None, read)

    def _existing(self, store: Store, saga: object, key: object) -> SagaRow:
        if (row := self._find(store, saga, key)) is None:
            raise self._not_found(saga, key)
        return row

    def _not_found(self, saga: object, key: object) -> NotFound:
        registry = self._runtime.registry
        name = saga_names(registry, saga)[0]
        guess = "" if registry.saga(name) else suggestion(name, [e.name for e in registry.sagas])
        return NotFound(f"There is no {name} {key!r:.100}.{guess}")

    def _find(self, store: Store, saga: object, key: object) -> SagaRow | None:
        if saga is None:
            raise InvalidArgument("Say which saga: give its class, its workflow or its name.")
        # A key of None is a value that no saga has, where a filter would take it for any.
        named = has_key(key_texts(self._runtime.registry, saga, key))
        search = InstanceSearch(self._names, InstanceFilter(saga=saga), named)
        rows = search.page(store.sql, None, None, with_state=True)
        rows.sort(key=lambda row: row.id, reverse=True)  # The newest, if it has had several names.
        return min(rows, key=lambda row: _PRECEDENCE.index(row.status), default=None)

    def _view(self, row: SagaRow) -> Instance:
        state, definition = None, self._runtime.registry.saga(row.saga_type)
        if definition and row.state:
            with suppress(Exception):
                state = definition.load(row.state, row.state_version)
        return instance_of(row, state)

    def _instances(
        self,
        where: InstanceFilter,
        after: Sequence[Any] | None,
        limit: int | None,
        *,
        only_started: bool = False,
    ) -> builtins.list[Instance]:
        # A saga that has not started has no lookups, but messages may wait under one's value.
        typed = _conditions(where)
        status = where.status
        absent = not only_started and (not typed or (len(typed) == 1 and where.key is None))
        found: dict[Address, Instance] = {}
        with self._runtime.connect() as store:
            search, sql = self._search(store, where), store.sql
            if absent and typed:
                values = self._values(store, where.saga, typed[0])
                search.await_only([Address(lock_name(n, field), text) for n, field, text in values])
            if absent and status is None:
                found |= _absent(search.unstarted(sql, after, limit), "unstarted")
            if absent and status in (None, "pending"):
                types = set[str]().union(*map(starts.start_types, self._runtime.registry.sagas))
                found |= _absent(search.pending(sql, types, after, limit), "pending")
            for row in search.page(sql, after, limit, with_state=self._lists_state):
                found[Address(row.saga_type, row.key)] = self._view(row)
            if absent and where.key is not None and not (found or after or status):
                found = _absent(search.in_journal(sql), "unstarted")
        # In the order of the stored text, which is the database's.
        return [found[ref] for ref in sorted(found, key=lambda r: (escape(r.key), r[0]))][:limit]

    def _search(self, store: Store, where: InstanceFilter, *more: Condition) -> InstanceSearch:
        values = (self._values(store, where.saga, each) for each in _conditions(where))
        index = LookupRows(store.sql)
        held = [
            holding([index.entry(*e) for e in each], [index.ended_entry(*e) for e in each])
            for each in values
        ]
        return InstanceSearch(self._names, where, *held, *more)

    def _values(
        self, store: Store, saga: object, condition: str
    ) -> builtins.list[tuple[str, str, str]]:
        """Return each saga type, field and value that a condition such as invoice=A-1 means."""
        field, equals, value = (part.strip() for part in condition.partition("="))
        wanted = self._names.sagas(saga)
        among = [e for e in self._runtime.registry.sagas if wanted is None or e.name in wanted]
        known = ", ".join(sorted({name for each in among for name in each.lookups})) or "none"
        if not (equals and field and value):
            raise InvalidArgument(
                f'Write "{condition:.100}" as field=value. The lookups are: {known}.'
            )
        if not (declaring := [each for each in among if field in each.lookups]):
            named = why_not_declared(among[0].cls, field) if wanted and among else None
            raise InvalidArgument(
                named or f'No saga has the lookup "{field:.100}". There are: {known}.'
            )
        entries, refusals = [], []
        for each in declaring:
            if not indexing.is_indexed(self._runtime, store, each, field):
                raise NotIndexed(indexing.not_indexed(each, field))
            try:
                text = text_of(each.cls, field, value)
                entries += [(name, field, text) for name in each.names]
            except InvalidArgument as refusal:
                refusals.append(refusal)
        if not entries:
            raise refusals[0]
        return entries


def _conditions(where: InstanceFilter) -> Sequence[str]:
    return [where.where] if isinstance(where.where, str) else where.where or ()


def _absent(refs: Sequence[Address], status: InstanceStatus) -> dict[Address, Instance]:
    named = ((ref, *type_and_lookup(ref.saga_type)) for ref in refs)
    return {ref: Instance(name, ref.key, None, status, lookup=by) for ref, name, by in named}
