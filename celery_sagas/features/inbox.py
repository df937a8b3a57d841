"""Storing what arrives from the broker. Once one of these returns, it is safe to acknowledge."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery_sagas.api import results
from celery_sagas.api.ids import new_id
from celery_sagas.api.scopes import ReplyTo
from celery_sagas.core import crash
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Post
from celery_sagas.core.rows import MessageRow, StoredMessage
from celery_sagas.features import outbox
from celery_sagas.features.calls import outcome_row
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

# Handles a row that has been claimed under a token.
Handle = Callable[[str, StoredMessage], None]


def accept_message(runtime: Runtime, row: MessageRow) -> None:
    _store(runtime, Post(row, once=True))


def accept_success(
    runtime: Runtime,
    address: ReplyTo,
    task_id: str,
    result: Any,
    exact_result: str,
    shapes: Any = None,
) -> None:
    """``result`` is plain JSON data. ``exact_result`` is the text that an undo is given back."""
    body = {"task": address["task"], "task_id": task_id, "result": result}
    if shapes:
        body[results.SHAPES] = shapes
    row = outcome_row(address, "TaskSucceeded", body)
    if address["keep_result"]:
        row.meta["result"] = exact_result
    # A repeat needs no deduplication record: it finds that its call has moved on.
    _store(runtime, Post(row))


def accept_failure(runtime: Runtime, address: ReplyTo, task_id: str, error: str) -> None:
    body = {"task": address["task"], "task_id": task_id, "error": error}
    _store(runtime, Post(outcome_row(address, "TaskFailed", body)))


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
        outbox.publish_due(runtime)
    else:
        handle(token, stored)
    crash.reach("before_acknowledge", [row])


def accept_unreadable(runtime: Runtime, row: MessageRow, fingerprint: str) -> None:
    """Keep bad input in the failed list, once however often the broker delivers it."""

    def park(draft: Draft, store: Store) -> None:
        if store.messages.unseen({fingerprint: draft.now}):
            outbox.park_new(draft, store, row, row.meta["problem"], 1)

    runtime.commit(park)


def _store(runtime: Runtime, post: Post) -> None:
    crash.reach("received", [post.row])
    add = partial(runtime.drafting, lambda draft, _: draft.add(post))
    _, written = runtime.transact_in_worker(add)
    crash.reach("stored", [post.row])
    runtime.announce(written)
    crash.reach("before_acknowledge", [post.row])
