"""``sagas.failed``: seeing, retrying and discarding failed messages."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from dataclasses import replace

from celery_sagas.api.errors import InvalidArgument, NotFound
from celery_sagas.api.failures import FailedMessage
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name, check_size
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.core import journal, recovery, reports
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Finish, Revive
from celery_sagas.core.rows import Address, Cause, StoredMessage, but
from celery_sagas.features import callers, naming, outbox, timeout_list
from celery_sagas.features.timeouts import SagaTimeouts
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store


class FailedList:
    """An id is the message's own. If two sagas' shares of one message failed, it means both.

    Pass the entry itself to mean one. A failed timeout also stays in ``sagas.timeouts``, and its
    entry here goes when it is moved or cancelled, or its saga ends.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def list(
        self, *, limit: int | None = None, after: FailedMessage | None = None
    ) -> builtins.list[FailedMessage]:
        """Failed messages, in the order in which they were stored."""
        naming.check_limit(limit)
        with self._runtime.connect() as store:
            return [row.as_failed() for row in store.failed.page(after.seq if after else 0, limit)]

    def get(self, id: FailedMessage | str) -> FailedMessage | None:
        with self._runtime.connect() as store:
            return next((row.as_failed() for row in find(store, id)), None)

    def retry(
        self, id: FailedMessage | str, *, body: bytes | None = None, actor: str | None = None
    ) -> None:
        """Handle the message again with all its retries, after replacing its body if asked."""
        if body is not None:
            check_size("The body", len(body), self._runtime.settings.max_bytes)
        self._decide(id, "retry", body, actor)

    def discard(self, id: FailedMessage | str, *, actor: str | None = None) -> None:
        """Delete the message for good. A timeout is cancelled; a task or undo is skipped."""
        self._decide(id, "discard", None, actor)

    def _decide(
        self, id: FailedMessage | str, action: str, body: bytes | None, actor: str | None
    ) -> None:
        naming.operator(actor, None)

        def work(draft: Draft, store: Store) -> None:
            if not decide(draft, store, find(store, id), action, body, actor):
                raise NotFound(
                    f"The failed list has no message {getattr(id, 'id', id)!r}. It may have been "
                    "retried or discarded already."
                )

        callers.in_draft(self._runtime, None, work)


def decide(
    draft: Draft,
    store: Store,
    seen: Sequence[StoredMessage],
    action: str,
    body: bytes | None,
    actor: str | None,
    *,
    in_bulk: bool = False,
) -> int:
    """Retry or discard the entries that are still as they were seen. Returns how many were.

    One that cannot be discarded is refused; or, ``in_bulk``, passed over.
    """
    # A timeout's saga is locked before its entry, as a handler that cancels it does.
    draft.lock(row.address for row in seen if row.kind == "timeout" and row.address)
    wanted = {(row.seq, row.failed_at) for row in seen if row.seq not in draft.settled}
    locked = store.failed.with_ids({row.message_id for row in seen}, lock=True)
    rows = [row for row in locked if (row.seq, row.failed_at) in wanted]
    if action != "retry":
        awaited = [row for row in rows if _is_awaited(draft, row)]
        if awaited and not in_bulk:
            raise InvalidArgument(
                f"Without {awaited[0].type} {awaited[0].message_id}, the workflow "
                f"{awaited[0].saga_type} {awaited[0].key!r} would wait for ever. Retry it, "
                "retry or resolve its call, or abort or terminate the workflow."
            )
        rows = [row for row in rows if row not in awaited]
    for row in rows:
        for address in row.sagas:
            cause, event = (
                Cause(row.type, row.message_id, actor),
                "retried" if action == "retry" else "discarded",
            )
            journal.note(
                draft,
                address,
                "corrected" if body not in (None, row.body) else event,
                cause,
                saga_id=row.saga_id,
                body=body,
            )
        if action == "retry":
            _retry(draft, row, body, actor)
        else:
            _discard(draft, row, actor)
    return len(rows)


def find(store: Store, entry: FailedMessage | str) -> list[StoredMessage]:
    if isinstance(entry, FailedMessage):
        return [row for row in store.failed.with_ids([entry.id]) if row.seq == entry.seq]
    exact = check_name("A message id", str(entry))
    # Ids that we generate may be typed in any letter case; a caller's own id is exact.
    return store.failed.with_ids([exact]) or store.failed.with_ids([exact.strip().lower()])


def _retry(draft: Draft, row: StoredMessage, body: bytes | None, actor: str | None) -> None:
    edited = body is not None and body != row.body
    if edited and row.kind in ("unreadable", "outgoing"):
        raise InvalidArgument(
            f"Entry {row.message_id} is {row.kind}, so its body cannot be edited. Send a "
            "corrected one, and discard this."
        )
    if row.kind == "outgoing":
        draft.add(Finish(row))
        outbox.send_again(draft, row)
    elif row.kind == "timeout" and edited:
        _change_timeout(draft, row, ChangeRequest("Reschedule", None, payload=body, actor=actor))
    else:
        _revive(draft, row if body is None else but(row, body=body), "retry")


def _is_awaited(draft: Draft, row: StoredMessage) -> bool:
    """Whether it is what an await of a live workflow is to give."""
    if row.kind == "outcome":
        call = draft.find_call(str(row.saga_id), row.meta["call"])
        is_running = call and (call.status, call.attempt) == ("running", row.meta["attempt"])
        if not (call and is_running and "wait" in call.meta):
            return False
    elif row.type != reports.TIMEOUT_CANCELLED:
        return False
    return any(saga.is_live(row.saga_id) for saga in draft.reader.read_sagas(row.sagas))


def _discard(draft: Draft, row: StoredMessage, actor: str | None) -> None:
    if row.kind == "timeout":
        _change_timeout(draft, row, ChangeRequest("Cancel", None, actor=actor))
    elif row.kind == "outcome" and row.meta.get("decision") != "discard":
        # Its call has still to be closed, or an abort would wait for it for ever.
        _revive(draft, row, "discard")
    else:
        recovery.fail_parent(draft, row, f"{row.type} failed, and was discarded.")
        draft.add(Finish(row))


def _revive(draft: Draft, row: StoredMessage, decision: str) -> None:
    meta = row.meta | ({"decision": decision} if row.kind == "outcome" else {})
    draft.add(Revive(but(row, meta=meta)))


def _change_timeout(draft: Draft, row: StoredMessage, request: ChangeRequest) -> None:
    draft.add(Finish(row))
    for timeout in draft.reader.read_timeouts([row.meta["timeout_id"]]):
        signed = replace(request, timeout_id=timeout.id, operation_id=new_id())
        change, _ = timeout_list.apply(draft, timeout, signed)
        if change.event == "cancelled":
            # It is one occurrence that is discarded, and not the rule.
            SagaTimeouts(draft, Address(timeout.saga_type, timeout.key)).repeat(timeout)
