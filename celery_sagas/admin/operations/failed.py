"""The failed list: finding, retrying and discarding."""

from __future__ import annotations

import builtins
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice
from typing import Literal

from celery_sagas.admin.operations import causes, fates
from celery_sagas.admin.operations.base import Group, bound
from celery_sagas.admin.operations.errors import BadInput, NotFound
from celery_sagas.admin.operations.filters import FailedFilter
from celery_sagas.admin.operations.results import FailedPreview, StoredMessage
from celery_sagas.api import codec, times
from celery_sagas.api.errors import ChangeRejected
from celery_sagas.core import rows
from celery_sagas.core.draft import Draft
from celery_sagas.features import failed_list
from celery_sagas.operations import paging
from celery_sagas.operations.base import Writing
from celery_sagas.operations.bulk import BATCH, SAMPLE, Order, Target
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import MASK, masked
from celery_sagas.operations.payloads import typed_message, typed_object
from celery_sagas.store.bulk import BulkRow
from celery_sagas.store.search.messages import FailedQuery, Failure, MessageSearch
from celery_sagas.store.store import Store

Action = Literal["retry", "discard"]

_SCANNED_AT_ONCE = 1000
# A preview decodes this many bodies, to see whether their sagas have ended.
_MOST_ROUTED = 1000


class FailedOperations(Group):
    """An id is a message's own, which several sagas' shares may have. An `entry` picks one."""

    def list(
        self, where: FailedFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[StoredMessage]:
        """Latest failure first."""
        start, most = paging.position(after, paging.TIME_AND_SERIAL), paging.with_one_more(limit)
        if where.error is None and where.kind is None:
            with self._runtime.connect() as store:
                found = MessageSearch(store.sql).failed(self._query(where), start, most)
        else:
            later = (each for each in self._scan(where) if not start or each[:2] < tuple(start))
            found = self._whole(heapq.nlargest(most, later))
        return paging.page_of(found, limit, self._shown, lambda row: (row.failed_at, row.seq))

    def count(self, where: FailedFilter, *, up_to: int | None = None) -> int:
        if where.error is not None or where.kind is not None:
            return sum(1 for _ in islice(self._scan(where), up_to))
        with self._runtime.connect() as store:
            return MessageSearch(store.sql).count_failed(self._query(where), up_to)

    def kinds(
        self, where: FailedFilter, *, among: int | None = None
    ) -> builtins.list[causes.FailureKind]:
        """The kinds of failure `among` that many of the oldest matches, or among all."""
        return causes.kinds_of(islice(self._scan(where), among))

    def get(self, id: str, entry: int | None = None) -> StoredMessage:
        return self.entries(id, entry)[0]

    def entries(self, id: str, entry: int | None = None) -> builtins.list[StoredMessage]:
        with self._runtime.connect() as store:
            found = _found(store, id, entry)
            ended = fates.dropped_by(store, self._runtime.registry, found)
            risks = [fates.needs_force(store, row) for row in found]
        return [
            replace(self._shown(row), dropped_by=saga, needs_force=risk)
            for row, saga, risk in zip(found, ended, risks, strict=True)
        ]

    def decide(
        self,
        action: Action,
        id: str,
        entry: int | None = None,
        *,
        body: str | None = None,
        failed_at: datetime | None = None,
        allow_ended: bool = True,
        force: bool = False,
    ) -> None:
        """`body` is edited JSON, which is validated first. `failed_at` is of the failure seen."""

        def work(draft: Draft, store: Store) -> None:
            found = _found(store, id, entry)
            if failed_at is not None and any(row.failed_at != failed_at for row in found):
                raise ChangeRejected("VersionMismatch", _OVERTAKEN)
            edited = None if body is None else self._checked(found[0], body)
            if action == "retry" and not allow_ended:
                retried = [rows.but(row, body=edited or row.body) for row in found]
                for saga in filter(None, fates.dropped_by(store, self._runtime.registry, retried)):
                    raise ChangeRejected("SagaEnded", f"{saga} has ended, and would drop this.")
            if not failed_list.decide(
                draft, store, found, action, edited, self._actor, force=force
            ):
                raise ChangeRejected("VersionMismatch", "It has just been retried or discarded.")

        self._transact(None, work)

    def preview(self, where: FailedFilter, action: Action, as_of: datetime) -> FailedPreview:
        """What `order` would select. `as_of` is a moment ago, by the database's clock."""
        latest: builtins.list[Failure] = []

        def noting_the_latest() -> Iterator[Failure]:
            for each in self._scan(where, as_of):
                (heapq.heappush if len(latest) < _MOST_ROUTED else heapq.heappushpop)(latest, each)
                yield each

        kinds = causes.kinds_of(noting_the_latest())
        latest.sort(reverse=True)
        return FailedPreview(
            count=sum(kind.count for kind in kinds),
            sample=[self._shown(row) for row in self._whole(latest[:SAMPLE])],
            as_of=as_of,
            kinds=kinds,
            dropped=self._count_dropped(latest) if action == "retry" else 0,
            checked=len(latest),
        )

    def order(self, where: FailedFilter, action: Action, as_of: datetime) -> Order:
        # Oldest first, so that workers meet a saga's messages in the order they came.
        targets = ((each.seq, each.failed_at.isoformat()) for each in self._scan(where, as_of))
        return Order("failed messages", action, where, as_of, targets)

    def _scan(self, where: FailedFilter, as_of: datetime | None = None) -> Iterator[Failure]:
        """In the order in which they were stored."""
        query, whole = self._query(where, as_of), where.error is not None and where.in_traceback
        # The database narrows the search by one word. `_matches` has the last say.
        words = (where.error or "").replace(MASK, " ").replace(":", " ").split()
        word, after = max(filter(str.isascii, words), key=len, default=None), 0
        while True:
            with self._runtime.connect() as store:
                found = MessageSearch(store.sql).failures(
                    query, after, _SCANNED_AT_ONCE, whole=whole, containing=word
                )
            yield from (each for each in found if _matches(each, where))
            if len(found) < _SCANNED_AT_ONCE:
                return
            after = found[-1].seq

    def _whole(self, failures: Sequence[Failure]) -> builtins.list[rows.StoredMessage]:
        with self._runtime.connect() as store:
            found = MessageSearch(store.sql).entries([each.seq for each in failures])
        return sorted(found, key=lambda row: (row.failed_at, row.seq), reverse=True)

    def _count_dropped(self, failures: Sequence[Failure]) -> int:
        count = 0
        for start in range(0, len(failures), BATCH):
            found = self._whole(failures[start : start + BATCH])
            with self._runtime.connect() as store:
                count += sum(map(bool, fates.dropped_by(store, self._runtime.registry, found)))
        return count

    def _shown(self, row: rows.StoredMessage) -> StoredMessage:
        return self._stored_message(row, row.ordered_at)

    def _query(self, where: FailedFilter, as_of: datetime | None = None) -> FailedQuery:
        if where.error is not None and not where.error.strip():
            raise BadInput("The error text to look for is empty, so it would match every message.")
        ends = [bound(where.failed_before, "failed_before")]
        ends.append(as_of and times.instant(as_of, "as_of") + timedelta.resolution)
        return FailedQuery(
            types=self._names.types(where.type),
            failed_from=bound(where.failed_after, "failed_after"),
            failed_before=min(filter(None, ends), default=None),
            saga_types=self._names.sagas_and_lookups(where.saga),
            keys=self._names.keys(where.saga, where.key),
        )

    def _checked(self, row: rows.StoredMessage, body: str) -> bytes:
        max_bytes = self._runtime.settings.max_bytes
        if cls := self._runtime.registry.message_class(row.type):
            return codec.dump(typed_message(cls, body, max_bytes), max_bytes)
        # With no class here to check it against, the worker that retries it will.
        return codec.plain_json(typed_object(body, max_bytes))


_OVERTAKEN = "Someone has retried it since, perhaps with a new body, and it has failed again."


def decide_failed(writing: Writing, row: BulkRow, targets: list[Target]) -> int:
    (draft, store), seen = writing, dict(targets)
    found = MessageSearch(store.sql).entries(list(seen))
    same = [each for each in found if each.as_failed().failed_at.isoformat() == seen[each.seq]]
    return failed_list.decide(draft, store, same, row.action, None, row.actor, in_bulk=True)


def _found(store: Store, id: str, entry: int | None) -> list[rows.StoredMessage]:
    if entry is None:
        found = failed_list.find(store, id)
    else:
        found = MessageSearch(store.sql).entries([entry])
        found = [row for row in found if _alike(row.message_id) == _alike(id)]
    if not found:
        raise NotFound(
            f'The failed list has no message "{id}". It may have been retried or discarded.'
        )
    return found


def _alike(id: str) -> bytes:
    """An address cannot hold half a surrogate pair, so it spells one out."""
    return id.strip().lower().encode(errors="backslashreplace")


def _matches(failure: Failure, where: FailedFilter) -> bool:
    """Only what an operator is shown can match, or a search would give a password away."""
    if where.error is not None:
        cause = causes.cause_of(failure.error)
        texts = (cause, failure.error) if where.in_traceback else (cause,)
        if not any(where.error.lower() in masked(text).lower() for text in texts):
            return False
    return where.kind is None or where.kind == causes.kind_of(failure)
