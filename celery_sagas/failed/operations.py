"""What the command line and the console need of the failed list, beyond ``sagas.failed``."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Literal

from celery_sagas.api import codec
from celery_sagas.api.errors import ChangeRejected, NotFound
from celery_sagas.engine import rows
from celery_sagas.engine.draft import Draft
from celery_sagas.failed import causes, fates
from celery_sagas.failed.causes import Failure
from celery_sagas.failed.decisions import decide
from celery_sagas.failed.listing import FailedList, find
from celery_sagas.failed.models import FailedFilter, FailedMessage, FailedPreview, without_passwords
from celery_sagas.failed.search import entries
from celery_sagas.operations.base import ForOperator, Writing
from celery_sagas.operations.bulk import BATCH, CHANGED, SAMPLE, LeftAlone, Order, Target
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.payloads import as_typed, typed_message, typed_object
from celery_sagas.store.store import Store

Action = Literal["retry", "discard"]

# A preview decodes this many bodies, to see whether their sagas have ended.
_MOST_ROUTED = 1000


class FailedOperations(ForOperator, FailedList):
    """A message that failed for several sagas has an entry for each. An `entry` picks one."""

    def kinds(self, where: FailedFilter, *, among: int | None = None) -> list[causes.FailureKind]:
        """The kinds of failure `among` that many of the oldest matches, or among all."""
        return causes.kinds_of(islice(self._scan(where), among))

    def entries(self, id: str, entry: int | None = None) -> list[FailedMessage]:
        with self._runtime.connect() as store:
            return self._in_full(store, _found(store, id, entry))

    def decide(
        self,
        action: Action,
        id: str,
        entry: int | None = None,
        *,
        body: str | None = None,
        failed_at: datetime | None = None,
        force: bool = False,
        reason: str | None = None,
    ) -> None:
        """Retry or discard a message.

        `body` is edited JSON, which is validated first. With `failed_at`, the change is refused if
        the message has failed again since that time.
        """

        def work(draft: Draft, store: Store) -> None:
            found = _found(store, id, entry)
            if failed_at is not None and any(row.failed_at != failed_at for row in found):
                raise ChangeRejected("VersionMismatch", _OVERTAKEN)
            edited = None if body is None else self._checked(found[0], body)
            if not decide(
                draft, store, found, action, edited, self._cause(None, reason), force=force
            ):
                raise ChangeRejected("VersionMismatch", "It has just been retried or discarded.")

        self._transact(None, work)

    def preview(self, where: FailedFilter, action: Action, as_of: datetime) -> FailedPreview:
        """What `order` would select. `as_of` is a moment ago, by the database's clock."""
        latest: list[Failure] = []

        def noting_the_latest() -> Iterator[Failure]:
            for each in self._scan(where, as_of):
                (heapq.heappush if len(latest) < _MOST_ROUTED else heapq.heappushpop)(latest, each)
                yield each

        kinds = causes.kinds_of(noting_the_latest())
        latest.sort(reverse=True)
        dropped, overtaken = self._count_risks(latest if action == "retry" else [])
        return FailedPreview(
            count=sum(kind.count for kind in kinds),
            sample=[self._shown(row) for row in self._whole(latest[:SAMPLE])],
            as_of=as_of,
            kinds=kinds,
            dropped=dropped,
            overtaken=overtaken,
            checked=len(latest),
        )

    def order(self, where: FailedFilter, action: Action, as_of: datetime) -> Order:
        # Oldest first, so that workers meet a saga's messages in the order they came.
        targets = ((each.seq, each.failed_at.isoformat()) for each in self._scan(where, as_of))
        kinds = self.kinds(where, among=1) if where.kind else []
        about = {"failure": f"{kinds[0].type}: {kinds[0].cause:.250}"} if kinds else {}
        return Order("failed messages", action, where, as_of, targets, about=about)

    def name_of(self, entry: str) -> str | None:
        """Say what the entry of that number is, if it is still in the list."""
        with self._runtime.connect() as store:
            found = entries(store.sql, [int(entry)] if re.fullmatch("[0-9]{1,18}", entry) else [])
        return next(
            (
                f"{e.subject} {e.id}" + f" for {e.owner}" * bool(e.owner)
                for e in map(self._shown, found)
            ),
            None,
        )

    def _count_risks(self, failures: Sequence[Failure]) -> tuple[int, int]:
        """Count the entries that a saga would drop, and those that it would take out of order."""
        registry, dropped, overtaken = self._runtime.registry, 0, 0
        for start in range(0, len(failures), BATCH):
            found = self._whole(failures[start : start + BATCH])
            with self._runtime.connect() as store:
                for row, saga in zip(found, fates.dropped_by(store, registry, found), strict=True):
                    dropped += bool(saga)
                    overtaken += bool(not saga and fates.handled_since(store, registry, row))
        return dropped, overtaken

    def _shown(self, row: rows.StoredMessage) -> FailedMessage:
        return without_passwords(super()._shown(row))

    def _checked(self, row: rows.StoredMessage, body: str) -> bytes:
        max_bytes = self._runtime.settings.max_bytes
        if cls := self._runtime.registry.message_class(row.type):
            return codec.dump(typed_message(cls, body, max_bytes), max_bytes)
        # With no class here to check it against, the worker that retries it will.
        return as_typed(typed_object(body, max_bytes)).encode("utf-8", "surrogatepass")


_OVERTAKEN = "Someone has retried it since, perhaps with a new body, and it has failed again."


def decide_failed(writing: Writing, row: BulkRow, targets: list[Target]) -> list[LeftAlone]:
    (draft, store), seen = writing, dict(targets)
    found = entries(store.sql, list(seen))
    same = [
        each for each in found if each.failed_at and each.failed_at.isoformat() == seen[each.seq]
    ]
    by = rows.Cause(actor=row.actor, reason=row.reason)
    refusals = decide(draft, store, same, row.action, None, by, in_bulk=True)
    return [LeftAlone(str(seq), why) for seq in seen if (why := refusals.get(seq, CHANGED))]


def _found(store: Store, id: str, entry: int | None) -> list[rows.StoredMessage]:
    if entry is None:
        found = find(store, id)
    else:
        found = entries(store.sql, [entry])
        found = [row for row in found if _alike(row.message_id) == _alike(id)]
    if not found:
        raise NotFound(
            f'The failed list has no message "{id}". It may have been retried or discarded.'
        )
    return found


def _alike(id: str) -> bytes:
    """Return an id for comparing with one from a URL, which spells out a lone surrogate."""
    return id.strip().lower().encode(errors="backslashreplace")
