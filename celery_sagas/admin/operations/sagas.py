"""Finding sagas, and everything about one."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from celery_sagas.admin.operations import names, paging
from celery_sagas.admin.operations.base import Group, event_of
from celery_sagas.admin.operations.errors import NotFound
from celery_sagas.admin.operations.filters import SagaFilter, TimeoutFilter
from celery_sagas.admin.operations.passwords import masked_state
from celery_sagas.admin.operations.plain import as_text
from celery_sagas.admin.operations.results import Page, SagaDetail, SagaSummary
from celery_sagas.admin.operations.timeouts import TimeoutOperations
from celery_sagas.api.errors import suggestion
from celery_sagas.api.limits import escape
from celery_sagas.core.rows import Address, SagaRow
from celery_sagas.store.search.history import HistoryQuery, HistorySearch
from celery_sagas.store.search.messages import MessageSearch
from celery_sagas.store.search.sagas import SagaQuery, SagaSearch
from celery_sagas.store.store import Store

_STATUSES = {None: None, "live": ("live", "aborting"), "completed": ("completed",), "waiting": ()}
# A saga may have any number of messages and events.
_SHOWN = 200


class SagaOperations(Group):
    def types(self) -> builtins.list[str]:
        return sorted(saga.name for saga in self._runtime.registry.sagas)

    def list(
        self, where: SagaFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[SagaSummary]:
        """By key, then type."""
        start = paging.position(after, paging.TWO_NAMES)
        found = self._find(where, start, paging.with_one_more(limit))
        return paging.page_of(found, limit, lambda saga: saga, lambda saga: (saga.key, saga.type))

    def get(self, saga: str, key: str) -> SagaDetail:
        found = self._find(SagaFilter(saga=saga, key=key), None, _SHOWN)
        if not found:
            known = self._runtime.registry.saga((self._names.sagas(saga) or [saga])[0])
            hint = "" if known else f" This code has no such saga.{suggestion(saga, self.types())}"
            raise NotFound(f'No {saga} has the key "{key}".{hint}')
        # After a rename, a key may have a completed row under the old name and a live one too.
        return self._detail(min(found, key=lambda s: (s.key != key, s.status == "completed")))

    def get_by_id(self, id: str) -> SagaDetail:
        with self._runtime.connect() as store:
            refs = [ref for each in names.ids(id) or () if (ref := store.sagas.locate(each))]
            found = _summaries(store, store.sagas.read(refs))
        if not found:
            raise NotFound(f'No saga has the id "{id}". Its key may be in use by a newer one.')
        return self._detail(found[0])

    def _find(
        self, where: SagaFilter, after: Sequence[Any] | None, limit: int
    ) -> builtins.list[SagaSummary]:
        keys = self._names.keys(where.saga, where.key)
        query = SagaQuery(_STATUSES[where.status], self._names.sagas(where.saga), keys)
        found: dict[Address, SagaSummary] = {}
        with self._runtime.connect() as store:
            search = SagaSearch(store.sql)
            if where.status is None:
                for ref in _unstarted(store, query, after, limit):
                    found[ref] = SagaSummary(None, ref.saga_type, ref.key, "unstarted", None, None)
            if where.status in (None, "waiting"):
                for ref in search.awaited(query, after, limit):
                    found[ref] = SagaSummary(None, ref.saga_type, ref.key, "waiting", None, None)
            if where.status != "waiting":
                for saga in _summaries(store, search.page(query, after, limit)):
                    found[Address(saga.type, saga.key)] = saga
        # In the order of the stored text, which is the database's.
        return sorted(found.values(), key=lambda saga: (escape(saga.key), saga.type))[:limit]

    def _detail(self, saga: SagaSummary) -> SagaDetail:
        ref = Address(saga.type, saga.key)
        history = HistoryQuery(saga_types=self._names.sagas(saga.type), keys=[saga.key])
        with self._runtime.connect() as store:
            now = store.now()
            state = next((row.state for row in store.sagas.read([ref])), None)
            messages = MessageSearch(store.sql).of_saga(ref, _SHOWN + 1)
            events = HistorySearch(store.sql).page(history, None, _SHOWN + 1)
        timeouts = TimeoutOperations(self._runtime, self._actor)
        return SagaDetail(
            saga=saga,
            state=masked_state(as_text(state)) if state else None,
            timeouts=timeouts.list(TimeoutFilter(saga_id=saga.id)) if saga.id else Page([]),
            messages=[self._stored_message(row, now) for row in messages[:_SHOWN]],
            timeline=[event_of(change) for _, change in reversed(events[:_SHOWN])],
            more_messages=len(messages) > _SHOWN,
            more_events=len(events) > _SHOWN,
        )


def _summaries(store: Store, rows: list[SagaRow]) -> list[SagaSummary]:
    ended = {row.id: row.key for row in rows if row.status == "completed"}
    query = HistoryQuery(keys=[*ended.values()], saga_ids=[*ended], events=["aborted"])
    aborts = HistorySearch(store.sql).page(query, None, len(ended)) if ended else []
    endings = dict.fromkeys(ended, "completed") | {str(c.saga_id): "aborted" for _, c in aborts}
    return [
        SagaSummary(
            r.id, r.saga_type, r.key, r.status, r.started_at, r.updated_at, endings.get(r.id)
        )
        for r in rows
    ]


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
