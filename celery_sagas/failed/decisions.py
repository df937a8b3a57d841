"""Retrying or discarding entries of the failed list, and refusing where that would do harm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from celery_sagas.api.errors import ChangeRejected, InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.timeouts import ChangeRequest
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.calls.overruled import why_not_again
from celery_sagas.engine import asks, journal, recovery, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Finish, Publish, Revive
from celery_sagas.engine.meta import WorkflowFailure
from celery_sagas.engine.rows import Address, Cause, StoredMessage, but
from celery_sagas.engine.sender import as_job
from celery_sagas.failed import fates
from celery_sagas.messages import failures
from celery_sagas.store.store import Store
from celery_sagas.tasks import publishing
from celery_sagas.timeouts import changes
from celery_sagas.timeouts.changes import SagaTimeouts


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
    """Retry or discard the entries that are still as they were seen.

    Returns a dict from each such entry's ``seq`` to why it was refused, or to None if it was
    changed. Unless ``in_bulk``, a refusal is raised instead.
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
        for address in _failures_caused_by(draft, row):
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


def _failures_caused_by(draft: Draft, row: StoredMessage) -> dict[Address, WorkflowFailure]:
    """Return the failure of each locked workflow that this entry has stopped."""
    sagas = {each: draft.sagas[each] for each in row.sagas if each in draft.sagas}
    return {at: found for at, saga in sagas.items() if (found := failures.caused_by(saga, row))}


def _refusal(
    draft: Draft, row: StoredMessage, action: str, body: bytes | None, force: bool, in_bulk: bool
) -> str | None:
    # A bulk change stores the refusal, where an erase would not find the key.
    name = str(row.saga_type) if in_bulk else f"{row.saga_type} {row.key!r}"
    stopped = _failures_caused_by(draft, row)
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
    failed = row.call_id and draft.find_call(str(row.saga_id), row.call_id)
    if failed and (why := why_not_again(draft, failed)):
        return f"{name} is not retried, since {why}."
    risks = filter(None, map(failures.why_force, stopped.values()))
    if body in (None, row.body) and not force and (why := next(risks, None)):
        return f"{name} is not retried, since {why}. To retry it all the same, use force."
    return None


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
    """Run the call again if its failure escaped a workflow's code. Returns whether it did."""
    for address, failure in _failures_caused_by(draft, row).items():
        if call := failure.call and draft.find_call(str(row.saga_id), failure.call):
            SagaCalls(draft, address).run_again(call, may_have_succeeded=failure.may_have_succeeded)
            return True
    return False


def _is_awaited(draft: Draft, row: StoredMessage) -> bool:
    """Whether a live workflow is suspended at an await that needs this entry."""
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
