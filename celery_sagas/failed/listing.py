"""``sagas.failed``: seeing, retrying and discarding failed messages."""

from __future__ import annotations

import builtins
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.api.limits import check_name, check_size
from celery_sagas.api.message import Message
from celery_sagas.engine import recovery
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Cause, StoredMessage
from celery_sagas.failed import causes, fates
from celery_sagas.failed.causes import Failure
from celery_sagas.failed.decisions import decide
from celery_sagas.failed.models import FailedFilter, FailedMessage, failed_message
from celery_sagas.failed.search import FailedSearch, entries
from celery_sagas.operations import names, paging
from celery_sagas.operations.base import Listing
from celery_sagas.operations.bulk import SELECTED_AT_ONCE
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import MASK, masked
from celery_sagas.store.store import Store


class FailedList(Listing):
    """Lists, retries and discards the messages that have failed. You get it as ``sagas.failed``.

    As ``id``, pass the message's id. If one message failed for two sagas, it has two entries, and
    its id means both. To mean one of them, pass the ``FailedMessage`` itself.

    A timeout whose handler failed also stays in ``sagas.timeouts``. Its entry here goes away when
    the timeout is moved or cancelled, or when its saga ends.
    """

    def list(
        self, *, limit: int | None = None, after: FailedMessage | None = None
    ) -> builtins.list[FailedMessage]:
        """Return the failed messages, in the order in which they were stored."""
        names.check_limit(limit)
        with self._runtime.connect() as store:
            return [self._shown(row) for row in store.failed.page(after.seq if after else 0, limit)]

    def page(
        self, where: FailedFilter, *, limit: int = 50, after: str | None = None
    ) -> Page[FailedMessage]:
        """Return a page of the entries that match, latest failure first."""
        start, most = paging.position(after, paging.TIME_AND_SERIAL), paging.with_one_more(limit)
        if where.error is None and where.kind is None:
            with self._runtime.connect() as store:
                found = FailedSearch(self._names, where).page(store.sql, start, most)
        else:
            later = (each for each in self._scan(where) if not start or each[:2] < tuple(start))
            found = self._whole(heapq.nlargest(most, later))
        return paging.page_of(found, limit, self._shown, lambda row: (row.failed_at, row.seq))

    def count(self, where: FailedFilter, *, up_to: int | None = None) -> int:
        """Count the entries that match. It stops at ``up_to``, which bounds the cost."""
        if where.error is not None or where.kind is not None:
            return sum(1 for _ in islice(self._scan(where), up_to))
        with self._runtime.connect() as store:
            return FailedSearch(self._names, where).count(store.sql, up_to)

    def get(self, id: FailedMessage | str) -> FailedMessage | None:
        """Return the failed message that has this id, or None."""
        with self._runtime.connect() as store:
            return next(iter(self._in_full(store, find(store, id))), None)

    def retry(
        self,
        id: FailedMessage | str,
        *,
        body: Message | Mapping[str, Any] | str | bytes | None = None,
        actor: str | None = None,
        force: bool = False,
        reason: str | None = None,
    ) -> None:
        """Handle a failed message again, with all its automatic retries.

        ``body`` replaces the message first. It is a message, a dict of its fields, or JSON.

        If the message's saga has ended and would drop it, ``ChangeRejected`` is raised, unless you
        give ``force=True``.

        A failed workflow goes on from the await that raised. That needs ``force=True`` if the
        workflow's clean-up has run since, if the task may have succeeded, or if an aborted child
        would be given the same ``flow.uuid()``. A warning is logged if the saga has handled later
        messages, because the retry may overwrite their work.
        """
        edited = None if body is None else _as_body(body, self._runtime.settings.max_bytes)
        with self._runtime.connect() as store:
            entries = self._in_full(store, find(store, id))
        self._decide(id, "retry", edited, self._cause(actor, reason), force)
        for entry in (each for each in entries if each.order_warning):
            recovery.logger.warning(
                "%s %s is retried. %s", entry.type, entry.id, entry.order_warning
            )

    def discard(
        self, id: FailedMessage | str, *, actor: str | None = None, reason: str | None = None
    ) -> None:
        """Delete a failed message for good.

        A timeout is cancelled, and a task or undo is skipped.
        """
        self._decide(id, "discard", None, self._cause(actor, reason), False)

    def _decide(
        self,
        id: FailedMessage | str,
        action: str,
        body: bytes | None,
        by: Cause,
        force: bool,
    ) -> None:
        def work(draft: Draft, store: Store) -> None:
            if not decide(draft, store, find(store, id), action, body, by, force=force):
                raise NotFound(
                    f"The failed list has no message {getattr(id, 'id', id)!r}. It may have been "
                    "retried or discarded already."
                )

        self._transact(None, work)

    def _shown(self, row: StoredMessage) -> FailedMessage:
        return failed_message(row, self._runtime.registry)

    def _in_full(self, store: Store, rows: Sequence[StoredMessage]) -> builtins.list[FailedMessage]:
        """Show the rows with what a retry would come to, which costs too much for a list."""
        registry = self._runtime.registry
        return [
            replace(
                self._shown(row),
                dropped_by=saga,
                needs_force=fates.needs_force(store, row),
                handled_since=fates.handled_since(store, registry, row),
            )
            for row, saga in zip(rows, fates.dropped_by(store, registry, rows), strict=True)
        ]

    def _scan(self, where: FailedFilter, as_of: datetime | None = None) -> Iterator[Failure]:
        """Yield the matches in the order in which they were stored."""
        if where.error is not None and not where.error.strip():
            raise InvalidArgument(
                "The error text to look for is empty, so it would match every message."
            )
        search = FailedSearch(self._names, where, as_of)
        whole = where.error is not None and where.in_traceback
        # The database narrows the search by one word. `_matches` has the last say.
        words = (where.error or "").replace(MASK, " ").replace(":", " ").split()
        word, after = max(filter(str.isascii, words), key=len, default=None), 0
        while True:
            with self._runtime.connect() as store:
                found = search.failures(
                    store.sql, after, SELECTED_AT_ONCE, whole=whole, containing=word
                )
            yield from (each for each in found if _matches(each, where))
            if len(found) < SELECTED_AT_ONCE:
                return
            after = found[-1].seq

    def _whole(self, failures: Sequence[Failure]) -> builtins.list[StoredMessage]:
        with self._runtime.connect() as store:
            found = entries(store.sql, [each.seq for each in failures])
        return sorted(found, key=lambda row: (row.failed_at, row.seq), reverse=True)


def find(store: Store, entry: FailedMessage | str) -> list[StoredMessage]:
    if isinstance(entry, FailedMessage):
        return [row for row in store.failed.with_ids([entry.id]) if row.seq == entry.seq]
    exact = check_name("A message id", str(entry))
    # Ids that we generate may be typed in any letter case; a caller's own id is exact.
    return store.failed.with_ids([exact]) or store.failed.with_ids([exact.strip().lower()])


def _as_body(given: object, max_bytes: int) -> bytes:
    if isinstance(given, Message):
        return codec.dump(given, max_bytes)
    if isinstance(given, str):
        given = given.encode("utf-8", "surrogatepass")
    elif isinstance(given, Mapping):
        try:
            given = to_json(dict(given))
        except PydanticSerializationError as error:
            raise InvalidArgument(f"body= cannot be written as JSON: {error}") from None
    if not isinstance(given, bytes):
        raise InvalidArgument(f"body= takes a message, a dict or JSON, not {type(given).__name__}.")
    check_size("The body", len(given), max_bytes)
    return given


def _matches(failure: Failure, where: FailedFilter) -> bool:
    """Test the filter's error and kind on masked text, so that no search reveals a password."""
    if where.error is not None:
        cause = causes.cause_of(failure.error)
        texts = (cause, failure.error) if where.in_traceback else (cause,)
        if not any(where.error.lower() in masked(text).lower() for text in texts):
            return False
    return where.kind is None or where.kind == causes.kind_of(failure)
