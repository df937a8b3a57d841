"""``sagas.failed``: seeing, retrying and discarding failed messages."""

from __future__ import annotations

import builtins
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any, Literal

from pydantic_core import PydanticSerializationError, to_json

from celery_sagas.api import codec
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name, check_size
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.engine import asks, journal, recovery, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Finish, Publish, Revive
from celery_sagas.engine.meta import WorkflowFailure
from celery_sagas.engine.rows import Address, Cause, StoredMessage, but
from celery_sagas.engine.sender import as_job
from celery_sagas.failed import causes, fates
from celery_sagas.failed.causes import Failure
from celery_sagas.failed.models import FailedFilter, FailedMessage, failed_message
from celery_sagas.failed.search import FailedSearch, entries
from celery_sagas.messages import failures
from celery_sagas.operations import names, paging
from celery_sagas.operations.base import Listing
from celery_sagas.operations.bulk import SELECTED_AT_ONCE
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import MASK, masked
from celery_sagas.store.store import Store
from celery_sagas.tasks import publishing
from celery_sagas.timeouts import changes
from celery_sagas.timeouts.changes import SagaTimeouts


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
        workflow's clean-up has run since, or if the task may have succeeded. A warning is logged if
        the saga has handled later messages, because the retry may overwrite their work.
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


def decide(
    draft: Draft,
    store: Store,
    seen: Sequence[StoredMessage],
    action: str,
    body: bytes | None,
    by: Cause,
    *,
    force: bool = False,
    in_bulk: bool = False,
) -> dict[int, str | None]:
    """Retry or discard the entries that are still as they were seen. Returns each one's ``seq``.

    One that it would do harm to retry or discard is refused; or, ``in_bulk``, passed over and
    returned with the reason.
    """
    # A saga is locked before its entry, as a handler that cancels a timeout does.
    timed = {row.address for row in seen if row.kind == "timeout" and row.address}
    sagas = draft.reader.read_sagas({address for row in seen for address in row.sagas})
    draft.lock(timed | {Address(each.saga_type, each.key) for each in sagas if each.failed_at})
    wanted = {(row.seq, row.failed_at) for row in seen if row.seq not in draft.settled}
    locked = store.failed.with_ids({row.message_id for row in seen}, lock=True)
    rows = [row for row in locked if (row.seq, row.failed_at) in wanted]
    refusals = {row.seq: _refusal(draft, row, action, body, force, in_bulk) for row in rows}
    for refusal in () if in_bulk else filter(None, refusals.values()):
        raise InvalidArgument(refusal)
    if action == "retry" and not force:
        refusals |= _refuse_dropped(draft, store, rows, body, in_bulk)
    rows = [row for row in rows if not refusals[row.seq]]
    for row in rows:
        for address in row.sagas:
            cause, event = (
                by._replace(type=row.type, message_id=row.message_id),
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
            _retry(draft, row, body, by)
        else:
            _discard(draft, row, by)
        for address in _failures(draft, row):
            failures.forget(draft, address, [row.message_id])
    return refusals


def _refuse_dropped(
    draft: Draft, store: Store, rows: Sequence[StoredMessage], body: bytes | None, in_bulk: bool
) -> dict[int, str]:
    """Refuse the entries whose sagas have ended and would drop them. In bulk, return why."""
    retried = [but(row, body=body or row.body) for row in rows]
    sagas = fates.dropped_by(store, draft.setup.registry, retried)
    if not in_bulk and (saga := next(filter(None, sagas), None)):
        raise ChangeRejected(
            "SagaEnded",
            f"{saga} has ended, and would drop this message unhandled. Discard the message or, to "
            "retry it all the same, use force.",
        )
    why = "Its saga has ended, and would drop it unhandled."
    return {row.seq: why for row, saga in zip(rows, sagas, strict=True) if saga}


def _failures(draft: Draft, row: StoredMessage) -> dict[Address, WorkflowFailure]:
    """Those of the workflows that the entry has stopped."""
    sagas = {each: draft.sagas[each] for each in row.sagas if each in draft.sagas}
    return {at: found for at, saga in sagas.items() if (found := failures.caused_by(saga, row))}


def _refusal(
    draft: Draft, row: StoredMessage, action: str, body: bytes | None, force: bool, in_bulk: bool
) -> str | None:
    # A bulk change stores the refusal, where an erase would not find the key.
    name = str(row.saga_type) if in_bulk else f"{row.saga_type} {row.key!r}"
    stopped = _failures(draft, row)
    if action != "retry":
        if not _is_awaited(draft, row):
            return None
        call = ", retry or resolve its call" * bool(row.call_id)
        how = ", with a corrected body if need be" if row.type == "TaskSucceeded" else call
        return (
            f"Without {row.type} {row.message_id}, the workflow {name} would wait for ever. Retry "
            f"it{how}, or abort or terminate the workflow."
        )
    if row.type == reports.WORKFLOW_FAILED and not stopped:
        return f"{name} was aborted, so its code cannot run again. Discard this entry."
    if row.type in reports.REWINDING and body not in (None, row.body):
        return f"Entry {row.message_id} is no message, so its body cannot be edited."
    risks = filter(None, map(failures.why_force, stopped.values()))
    if body in (None, row.body) and not force and (why := next(risks, None)):
        return f"{name} is not retried, since {why}. To retry it all the same, use force."
    return None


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


def _retry(draft: Draft, row: StoredMessage, body: bytes | None, by: Cause) -> None:
    edited = body is not None and body != row.body
    if edited and row.kind in ("unreadable", "outgoing"):
        raise InvalidArgument(
            f"Entry {row.message_id} is {row.kind}, so its body cannot be edited. Send a "
            "corrected one, and discard this."
        )
    if row.kind == "outgoing":
        draft.add(Finish(row))
        publishing.send_again(draft, row)
    elif not edited and _run_call_again(draft, row):
        draft.add(Finish(row))
    elif row.kind == "timeout" and edited:
        _change_timeout(draft, row, ChangeRequest("Reschedule", None, payload=body), by)
    else:
        _revive(draft, row if body is None else but(row, body=body), "retry")


def _run_call_again(draft: Draft, row: StoredMessage) -> bool:
    """Returns False unless the entry is a call's failure that escaped a workflow's code."""
    for address, failure in _failures(draft, row).items():
        if call := failure.call and draft.find_call(str(row.saga_id), failure.call):
            SagaCalls(draft, address).run_again(call, may_have_succeeded=failure.may_have_succeeded)
            return True
    return False


def _is_awaited(draft: Draft, row: StoredMessage) -> bool:
    """Whether it is what an await of a live workflow is to give."""
    if outcome := row.meta.outcome:
        call = draft.find_call(str(row.saga_id), outcome.call)
        is_running = call and (call.status, call.attempt) == ("running", outcome.attempt)
        if not (call and is_running and call.meta.wait):
            return False
    elif row.type not in (reports.TIMEOUT_CANCELLED, *reports.REWINDING):
        return False
    return any(saga.is_live(row.saga_id) for saga in draft.reader.read_sagas(row.sagas))


def _discard(draft: Draft, row: StoredMessage, by: Cause) -> None:
    if not row.sagas:  # No journal records it.
        text = "%s %s is being discarded by %s. Reason: %r."
        recovery.logger.info(text, row.type, row.message_id, by.actor or "a program", by.reason)
    if row.kind == "timeout":
        _change_timeout(draft, row, ChangeRequest("Cancel", None), by)
    elif row.meta.outcome and row.meta.outcome.decision != "discard":
        # Its call has still to be closed, or an abort would wait for it for ever.
        _revive(draft, row, "discard")
    else:
        recovery.fail_parent(draft, row, f"{row.type} failed, and was discarded.")
        if (ask := row.meta.ask) and "starts" in ask:
            asks.fail(draft, ask, "failed, and was discarded.")
        draft.add(Finish(row))


def _revive(draft: Draft, row: StoredMessage, decision: Literal["retry", "discard"]) -> None:
    outcome = row.meta.outcome and replace(row.meta.outcome, decision=decision)
    asks.queue(draft, ask := row.meta.ask)
    if ask and "place" in ask and not ((run := asks.run_in_place(draft, ask)) and run.state):
        # A limited start that has no run has given up its place.
        draft.extend([Finish(row), Publish(as_job(row, ask["place"]))])
        return
    draft.add(Revive(but(row, meta=replace(row.meta, outcome=outcome))))


def _change_timeout(draft: Draft, row: StoredMessage, request: ChangeRequest, by: Cause) -> None:
    request = replace(request, actor=by.actor, reason=by.reason)
    draft.add(Finish(row))
    for timeout in draft.reader.read_timeouts([str(row.meta.timeout_id)]):
        signed = replace(request, timeout_id=timeout.id, operation_id=new_id())
        change, _ = changes.apply(draft, timeout, signed)
        if change.event == "cancelled":
            # It is one occurrence that is discarded, and not the rule.
            SagaTimeouts(draft, Address(timeout.saga_type, timeout.key)).repeat(timeout)


def _matches(failure: Failure, where: FailedFilter) -> bool:
    """Only what an operator is shown can match, or a search would give a password away."""
    if where.error is not None:
        cause = causes.cause_of(failure.error)
        texts = (cause, failure.error) if where.in_traceback else (cause,)
        if not any(where.error.lower() in masked(text).lower() for text in texts):
            return False
    return where.kind is None or where.kind == causes.kind_of(failure)
