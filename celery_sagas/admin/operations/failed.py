"""The failed list: finding, retrying and discarding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from celery_sagas.admin.operations import paging
from celery_sagas.admin.operations.base import SAMPLE, Group, bound, message_of
from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.filters import FailedFilter
from celery_sagas.admin.operations.payloads import typed_message, typed_object
from celery_sagas.admin.operations.results import Page, Preview, Progress, StoredMessage
from celery_sagas.api import codec, times
from celery_sagas.core import rows
from celery_sagas.features.failed_list import FailedList
from celery_sagas.store.search.messages import FailedQuery, MessageSearch

_BATCH = 200


class FailedOperations(Group):
    def list(
        self, where: FailedFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[StoredMessage]:
        """Latest failure first."""
        start = paging.position(after, paging.TIME_AND_SERIAL)
        with self._runtime.connect() as store:
            now = store.now()
            found = MessageSearch(store.sql).failed(
                self._query(where), start, paging.with_one_more(limit)
            )
        return paging.page_of(
            found, limit, lambda r: message_of(r, now), lambda r: (r.failed_at, r.seq)
        )

    def count(self, where: FailedFilter, *, up_to: int | None = None) -> int:
        with self._runtime.connect() as store:
            return MessageSearch(store.sql).count_failed(self._query(where), up_to)

    def get(self, id: str) -> StoredMessage:
        row = self._row(id)
        return message_of(row, row.ordered_at)

    def retry(self, id: str, *, body: str | None = None) -> None:
        """`body` is edited JSON, which is validated first."""
        edited = None if body is None else self._checked(self._row(id), body)
        FailedList(self._runtime).retry(id, body=edited, actor=self._actor)

    def discard(self, id: str) -> None:
        FailedList(self._runtime).discard(id, actor=self._actor)

    def preview(self, where: FailedFilter) -> Preview[StoredMessage]:
        with self._runtime.connect() as store:
            now, search = store.now(), MessageSearch(store.sql)
            query = self._query(where, now)
            sample = [message_of(row, now) for row in search.failed(query, None, SAMPLE)]
            return Preview(search.count_failed(query), sample, now)

    def retry_all(self, where: FailedFilter, *, as_of: datetime) -> Iterator[Progress]:
        """Yields the totals so far. A message that fails again is not retried again."""
        return self._each(self._query(where, as_of), FailedList(self._runtime).retry)

    def discard_all(self, where: FailedFilter, *, as_of: datetime) -> Iterator[Progress]:
        return self._each(self._query(where, as_of), FailedList(self._runtime).discard)

    def _each(self, query: FailedQuery, change: Callable[..., None]) -> Iterator[Progress]:
        done, after = Progress(), None
        yield done
        while True:
            # Oldest first, so that workers meet a saga's messages in the order they came.
            with self._runtime.connect() as store:
                found = MessageSearch(store.sql).failed_in_stored_order(query, after, _BATCH)
            if not found:
                return
            for row in found:
                try:
                    change(row.as_failed(), actor=self._actor)
                    done = replace(done, changed=done.changed + 1)
                except NotFound:
                    done = replace(done, skipped=done.skipped + 1)
                yield done
            after = found[-1].seq

    def _query(self, where: FailedFilter, as_of: datetime | None = None) -> FailedQuery:
        if where.error is not None and not where.error.strip():
            raise BadInput("The error text to look for is empty, so it would match every message.")
        ends = [bound(where.failed_before, "failed_before")]
        ends.append(as_of and times.instant(as_of, "as_of") + timedelta.resolution)
        return FailedQuery(
            types=self._names.types(where.type),
            error=where.error,
            failed_from=bound(where.failed_after, "failed_after"),
            failed_before=min(filter(None, ends), default=None),
        )

    def _row(self, id: str) -> rows.StoredMessage:
        entry = FailedList(self._runtime).get(id)
        with self._runtime.connect() as store:
            found = store.messages.get([entry.seq]) if entry else []
        if not found:
            raise NotFound(
                f'The failed list has no message "{id}". It may have been retried or discarded.'
            )
        return found[0]

    def _checked(self, row: rows.StoredMessage, body: str) -> bytes:
        max_bytes = self._runtime.settings.max_bytes
        if cls := self._runtime.registry.message_class(row.type):
            return codec.dump(typed_message(cls, body, max_bytes), max_bytes)
        # With no class here to check it against, the worker that retries it will.
        return codec.plain_json(typed_object(body, max_bytes))
