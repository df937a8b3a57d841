"""Storing what arrives from the broker. Once one of these returns, it is safe to acknowledge."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.ids import new_id, time_of
from celery_sagas.api.times import EARLIEST, utc_now
from celery_sagas.engine import crash, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Post
from celery_sagas.engine.recovery import park_new
from celery_sagas.engine.rows import MessageRow, StoredMessage
from celery_sagas.engine.writes import in_lane
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks import publishing
from celery_sagas.tasks.statements import TaskRows

_GATHERING = timedelta(seconds=0.1)

# Handles a row that has been claimed under a token.
Handle = Callable[[str, StoredMessage], None]


def accept_message(runtime: Runtime, row: MessageRow) -> None:
    _store(runtime, Post(row, once=True))


def accept_result(
    runtime: Runtime, address: ReportTo, result: Any, exact_result: str, shapes: Any = None
) -> None:
    """``result`` is plain JSON data. ``exact_result`` is the text that an undo is given back."""
    row = reports.success(address, result, exact_result, shapes).row if "call" in address else None
    accept_outcomes(runtime, [(address, row)])


def accept_lost_result(runtime: Runtime, address: ReportTo, problem: str) -> None:
    row = reports.lost_result(address, problem).row if "call" in address else None
    accept_outcomes(runtime, [(address, row)])


def accept_outcomes(
    runtime: Runtime, ended: Sequence[tuple[ReportTo, MessageRow | None]], token: str | None = None
) -> list[StoredMessage]:
    """End the jobs of tasks that have returned, and store the outcomes of those that were called.

    With a ``token``, the outcomes are claimed and returned, and the caller must handle them.
    A repeat needs no deduplication record: it finds that its call has moved on.
    """
    rows = [row for _, row in ended if row]
    jobs = [address["job"] for address, _ in ended if "job" in address]
    claimed: list[StoredMessage] = []
    crash.reach("received", rows)
    with runtime.at_once() as store:
        TaskRows(store.sql).end(dict.fromkeys(jobs, "done"))
        if token:
            claimed = store.messages.add_claimed_now(rows, token)
        else:
            for row in rows:
                store.messages.add_now(row, in_lane(row))
    crash.reach("stored", rows)
    stream, (address, _) = _stream_of(runtime), ended[-1]
    if token is None and (rows or "limit" in address):
        stream.announce(runtime, address)
    stream.last = utc_now()
    crash.reach("before_acknowledge", rows)
    return claimed


def has_backlog(runtime: Runtime, address: ReportTo) -> bool:
    """Return whether the task that has just returned is one of a stream in this process."""
    return _stream_of(runtime).is_busy(address)


def accept_request(runtime: Runtime, handle: Handle, row: MessageRow) -> None:
    """Store a satellite request and apply it at once, so that requests keep their order."""
    token = new_id()

    def store_claimed(store: Store) -> StoredMessage | None:
        now = store.now()
        if not store.messages.unseen({row.message_id: now}):
            return None
        found = store.sagas.locate(str(row.saga_id))
        if found and found.saga_type in runtime.registry.saga_names(str(row.saga_type)):
            row.saga_type, row.key = found
        return store.messages.add_claimed(row, token, now)

    crash.reach("received", [row])
    stored = runtime.transact_in_worker(store_claimed)
    crash.reach("stored", [row])
    if stored is None:
        publishing.publish_due(runtime)
    else:
        handle(token, stored)
    crash.reach("before_acknowledge", [row])


def accept_unreadable(runtime: Runtime, row: MessageRow, fingerprint: str) -> None:
    """Keep bad input in the failed list, once however often the broker delivers it."""

    def park(draft: Draft, store: Store) -> None:
        if store.messages.unseen({fingerprint: draft.now}):
            park_new(draft, row, str(row.meta.problem))

    runtime.commit(park)


class _Stream:
    """The outcomes that this process stores. A wake-up for each would cost more than its task."""

    def __init__(self) -> None:
        self.last = EARLIEST
        self._wakes_at = 0.0

    def is_busy(self, address: ReportTo) -> bool:
        # A task that was called before the last one ended has queued, and others will follow it.
        has_queued = time_of(address.get("job") or new_id()) < self.last
        return has_queued and utc_now() - self.last < _GATHERING

    def announce(self, runtime: Runtime, address: ReportTo) -> None:
        if not self.is_busy(address) or runtime.clock is not None:
            runtime.publisher.wake("limit" in address)
        elif time.monotonic() > self._wakes_at:
            self._wakes_at = time.monotonic() + _GATHERING.total_seconds()
            runtime.publisher.wake_at(self._wakes_at)


def _stream_of(runtime: Runtime) -> _Stream:
    stream: _Stream = runtime.shared.setdefault(_Stream, _Stream())
    return stream


def _store(runtime: Runtime, post: Post) -> None:
    crash.reach("received", [post.row])
    add = partial(runtime.drafting, lambda draft, _: draft.add(post))
    _, written = runtime.transact_in_worker(add)
    crash.reach("stored", [post.row])
    runtime.announce(written)
    crash.reach("before_acknowledge", [post.row])
