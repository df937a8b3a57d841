"""Storing what arrives from the broker. Once one of these returns, it is safe to acknowledge."""

import time
from collections.abc import Callable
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


def accept_success(
    runtime: Runtime, address: ReportTo, result: Any, exact_result: str, shapes: Any = None
) -> None:
    """``result`` is plain JSON data. ``exact_result`` is the text that an undo is given back."""
    # A repeat needs no deduplication record: it finds that its call has moved on.
    _end(runtime, address, partial(reports.success, address, result, exact_result, shapes))


def accept_lost_result(runtime: Runtime, address: ReportTo, problem: str) -> None:
    _end(runtime, address, partial(reports.lost_result, address, problem))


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


def _end(runtime: Runtime, address: ReportTo, outcome: Callable[[], Post]) -> None:
    """It needs no draft: the outcome is ready at once, and its job ends with it."""
    row = outcome().row if "call" in address else None
    job = address.get("job")
    crash.reach("received", [row] if row else [])
    with runtime.at_once() as store:
        TaskRows(store.sql).end({job: "done"} if job else {})
        if row:
            store.messages.add_now(row, in_lane(row))
    crash.reach("stored", [row] if row else [])
    if row or "limit" in address:
        runtime.shared.setdefault(_Stream, _Stream()).announce(runtime, address)
    crash.reach("before_acknowledge", [row] if row else [])


class _Stream:
    """The outcomes that this process stores. A wake-up for each would cost more than its task."""

    def __init__(self) -> None:
        self._last = EARLIEST
        self._wakes_at = 0.0

    def announce(self, runtime: Runtime, address: ReportTo) -> None:
        last, self._last = self._last, utc_now()
        # A task that was called before the last one ended has queued, and others will follow it.
        is_busy = self._last - last < _GATHERING and time_of(address.get("job") or new_id()) < last
        if not is_busy or runtime.clock is not None:
            runtime.publisher.wake("limit" in address)
        elif time.monotonic() > self._wakes_at:
            self._wakes_at = time.monotonic() + _GATHERING.total_seconds()
            runtime.publisher.wake_at(self._wakes_at)


def _store(runtime: Runtime, post: Post) -> None:
    crash.reach("received", [post.row])
    add = partial(runtime.drafting, lambda draft, _: draft.add(post))
    _, written = runtime.transact_in_worker(add)
    crash.reach("stored", [post.row])
    runtime.announce(written)
    crash.reach("before_acknowledge", [post.row])
