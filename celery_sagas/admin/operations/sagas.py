"""Finding sagas, and everything about one."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_sagas.admin.operations import workflows
from celery_sagas.admin.operations.base import Group
from celery_sagas.admin.operations.calls import CallOperations, awaited_by_abort
from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.filters import SagaFilter
from celery_sagas.admin.operations.results import SagaDetail, SagaSummary, StoredMessage
from celery_sagas.api.errors import NotIndexed, suggestion
from celery_sagas.api.limits import escape
from celery_sagas.api.lookups import text_of, why_not_declared
from celery_sagas.core.journal import MOST_ENTRIES
from celery_sagas.core.rows import Address, MailRow, SagaRow
from celery_sagas.features import lookups
from celery_sagas.features.instance_list import status_of
from celery_sagas.operations import names, paging
from celery_sagas.operations.events import event_of
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import masked_body, masked_headers, masked_state
from celery_sagas.operations.plain import as_text
from celery_sagas.store.search.calls import CallQuery
from celery_sagas.store.search.history import HistoryQuery, HistorySearch
from celery_sagas.store.search.messages import MessageSearch
from celery_sagas.store.search.sagas import SagaQuery, SagaSearch
from celery_sagas.store.store import Store
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.operations import TimeoutOperations

_STORED = {None: None, "live": ("live", "aborting"), "completed": ("completed",)}
# A saga may have any number of messages and events.
_SHOWN = 200


class SagaOperations(Group):
    def types(self) -> builtins.list[str]:
        return sorted(saga.name for saga in self._runtime.registry.sagas)

    def lookups(self) -> builtins.list[str]:
        return sorted({field for saga in self._runtime.registry.sagas for field in saga.lookups})

    def list(
        self, where: SagaFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[SagaSummary]:
        """By key, then type."""
        start = paging.position(after, paging.TWO_NAMES)
        found = self._find(where, start, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda saga: saga, lambda saga: saga.address[::-1])

    def count(self, where: SagaFilter) -> int:
        """Of those that have started."""
        with self._runtime.connect() as store:
            return SagaSearch(store.sql).count(self.query(store, where))

    def lookups_holding(self, where: SagaFilter) -> Iterator[str]:
        """The conditions that find a saga if the filter's key is taken for a lookup's value."""
        typed = where.key or ""
        for condition in (typed, *(f"{field}={typed}" for field in self.lookups())):
            with suppress(BadInput, NotIndexed):
                if self._find(replace(where, key=None, where=(condition,)), None, 1):
                    yield condition

    def find(self, saga: str, key: str | None = None, lookup: str | None = None) -> SagaSummary:
        """By type and key; or, with no key, by id."""
        if key is None:
            with self._runtime.connect() as store:
                rows = SagaSearch(store.sql).page(SagaQuery(ids=names.ids(saga)), None, 1)
            if not rows:
                raise NotFound(
                    f'No saga has the id "{saga}". Its key may be in use by a newer one. A saga '
                    "can also be named by its type and its key."
                )
            return summary_of(rows[0])
        where = SagaFilter(saga=saga, key=key)
        with self._runtime.connect() as store:
            rows = (
                [] if lookup else SagaSearch(store.sql).page(self.query(store, where), None, _SHOWN)
            )
        found = [*map(summary_of, rows)] or self._find(where, None, _SHOWN)
        if not (found := [each for each in found if lookup in (None, each.lookup)]):
            known = self._runtime.registry.saga((self._names.sagas(saga) or [saga])[0])
            hint = "" if known else f" This code has no such saga.{suggestion(saga, self.types())}"
            raise NotFound(f'No {saga} has the key "{key}".{hint}')
        # After a rename, a key may have a completed row under the old name and a live one too.
        return min(found, key=lambda s: (bool(s.lookup), s.key != key, s.status == "completed"))

    def get(self, saga: str, key: str) -> SagaDetail:
        return self.detail(self.find(saga, key))

    def get_by_id(self, id: str) -> SagaDetail:
        return self.detail(self.find(id))

    def detail(self, saga: SagaSummary, *, timeline: bool = True) -> SagaDetail:
        ref, registry = saga.address, self._runtime.registry
        history = HistoryQuery(saga_types=registry.saga_names(ref.saga_type), keys=[saga.key])
        calls = CallOperations(self._runtime, self._actor)
        with self._runtime.connect() as store:
            now = store.now()
            row = next(iter(store.sagas.read([ref])), None)
            workflow = workflows.place_of(store, row) if row else None
            messages = MessageSearch(store.sql).of_saga(ref, _SHOWN + 1)
            mail = store.mail.oldest(ref, None, 0, _SHOWN + 1)
            events = HistorySearch(store.sql).page(history, None, _SHOWN + 1) if timeline else []
            called = calls.page(store, CallQuery(saga_id=saga.id)) if saga.id else Page([])
        timeouts, definition = (
            TimeoutOperations(self._runtime, self._actor),
            registry.saga(saga.type),
        )
        awaited = map(awaited_by_abort, called.items if saga.status == "aborting" else ())
        waiting = [
            *(self._stored_message(each, now) for each in messages),
            *map(self._untaken, mail),
        ]
        return SagaDetail(
            saga=saga,
            state=masked_state(as_text(row.state)) if row and row.state and not workflow else None,
            timeouts=timeouts.page(TimeoutFilter(saga_id=saga.id)) if saga.id else Page([]),
            messages=waiting[:_SHOWN],
            timeline=[event_of(change) for _, change in reversed(events[:_SHOWN])],
            more_messages=len(waiting) > _SHOWN,
            more_events=len(events) > _SHOWN,
            calls=called,
            waits_for=[*dict.fromkeys(filter(None, awaited))],
            workflow=workflow,
            journal=(definition and definition.journal) or self._runtime.settings.journal,
            trimmed=saga.version > MOST_ENTRIES,
        )

    def _untaken(self, row: MailRow) -> StoredMessage:
        content = (
            masked_headers(row.headers),
            masked_body(row.type, row.body),
            row.saga_type,
            row.key,
        )
        return StoredMessage(
            row.message_id, row.type, "untaken", row.ordered_at, None, 0, None, *content
        )

    def query(self, store: Store, where: SagaFilter) -> SagaQuery:
        """For the sagas that have started."""
        return SagaQuery(
            statuses=_STORED.get(where.status),
            saga_types=self._names.sagas(where.saga),
            keys=self._names.keys(where.saga, where.key),
            standing=None if where.status in _STORED else where.status,
            holding=[self._entries(store, where.saga, each) for each in where.where],
        )

    def _find(
        self, where: SagaFilter, after: Sequence[Any] | None, limit: int
    ) -> builtins.list[SagaSummary]:
        found: dict[Address, SagaSummary] = {}
        with self._runtime.connect() as store:
            search, query = SagaSearch(store.sql), self.query(store, where)
            early = replace(query, saga_types=self._names.sagas_and_lookups(where.saga))
            if where.status is None and not where.where:
                found |= _absent(_unstarted(store, early, after, limit), "unstarted")
            if where.status in (None, "waiting") and not where.where:
                found |= _absent(search.awaited(early, after, limit), "waiting")
            if where.status != "waiting":
                found |= {e.address: e for e in map(summary_of, search.page(query, after, limit))}
            if query.keys and not (found or after or where.status or where.where):
                found = _absent(search.in_journal(query), "unstarted")
        # In the order of the stored text, which is the database's.
        return [found[ref] for ref in sorted(found, key=lambda r: (escape(r.key), r[0]))][:limit]

    def _entries(self, store: Store, saga: str | None, condition: str) -> builtins.list[str]:
        """What the index holds for the sagas that meet a condition such as invoice=A-1."""
        field, equals, value = (part.strip() for part in condition.partition("="))
        wanted = self._names.sagas(saga)
        among = [e for e in self._runtime.registry.sagas if wanted is None or e.name in wanted]
        known = ", ".join(sorted({name for each in among for name in each.lookups})) or "none"
        if not (equals and field and value):
            raise BadInput(f'Write "{condition:.100}" as field=value. The lookups are: {known}.')
        if not (declaring := [each for each in among if field in each.lookups]):
            named = why_not_declared(among[0].cls, field) if wanted and among else None
            raise BadInput(named or f'No saga has the lookup "{field:.100}". There are: {known}.')
        entries, refusals = [], []
        for each in declaring:
            if not lookups.is_indexed(self._runtime, store, each, field):
                raise NotIndexed(lookups.not_indexed(each, field))
            try:
                text = text_of(each.cls, field, value)
                entries += [store.lookups.entry(name, field, text) for name in each.names]
            except BadInput as refusal:
                refusals.append(refusal)
        if not entries:
            raise refusals[0]
        return entries


def summary_of(row: SagaRow) -> SagaSummary:
    parent: Any = row.meta.parent
    status = status_of(row) if row.status == "live" else row.status
    called_by = parent and {n: parent[n] for n in ("endpoint", "saga_type", "key", "saga_id")}
    rest = row.started_at, row.updated_at, row.ending, row.version, row.paused_at, called_by
    return SagaSummary(row.id, row.saga_type, row.key, status, *rest)


def _absent(refs: Sequence[Address], status: str) -> dict[Address, SagaSummary]:
    named = ((ref, *names.type_and_lookup(ref.saga_type)) for ref in refs)
    return {
        ref: SagaSummary(None, name, ref.key, status, None, None, lookup=lookup)
        for ref, name, lookup in named
    }


def _unstarted(
    store: Store, query: SagaQuery, after: Sequence[Any] | None, limit: int
) -> list[Address]:
    """Keys whose early messages have failed or, in a search by key, expired or were dropped."""
    found = SagaSearch(store.sql).awaited(query, after, limit, in_vain=True)
    if query.keys:
        lost = HistoryQuery(False, query.saga_types, query.keys, events=["expired", "ignored"])
        for _, change in HistorySearch(store.sql).page(lost, None, _SHOWN):
            key = change.key or ""
            if not after or (escape(key), change.saga_type) > (escape(after[0]), after[1]):
                found.append(Address(change.saga_type, key))
    return found
