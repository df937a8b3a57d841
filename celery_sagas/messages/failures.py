"""A workflow that has failed. Its inputs wait until its entry leaves the failed list."""

from collections.abc import Container
from dataclasses import replace

from celery_sagas.api.outcomes import Conclusion
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Amend, Continue, DeleteFailedEntry, EndJob, Open, Park
from celery_sagas.engine.meta import WorkflowFailure
from celery_sagas.engine.rows import Address, Cause, SagaRow, StoredMessage
from celery_sagas.messages import mailbox


def mark(draft: Draft, address: Address, entry: str, failure: WorkflowFailure) -> None:
    meta = replace(draft.sagas[address].meta, failure=replace(failure, entry=entry))
    draft.add(Amend(address, {"failed_at": draft.now, "meta": meta}))
    if meta.is_awaited:
        parked = (each.row for each in reversed(draft.effects) if isinstance(each, Park))
        error = next((row.error for row in parked if row.message_id == entry), None)
        conclusion = Conclusion("failed", address.key, error and error.partition("\n")[0])
        draft.add(Continue(conclusion, saga_id=draft.sagas[address].id))


def caused_by(saga: SagaRow, row: StoredMessage) -> WorkflowFailure | None:
    """The workflow's failure, if this entry of the failed list is the one that stopped it."""
    failure = saga.meta.failure
    is_its = failure and failure.entry == row.message_id and row.saga_id in (None, saga.id)
    return failure if is_its else None


def why_force(failure: WorkflowFailure) -> str | None:
    """Why a retry may do harm, and so is refused unless it is forced."""
    reasons = {
        "clean-up has run since the error, and would not be undone": failure.has_cleaned_up,
        "the task may have succeeded": failure.may_have_succeeded,
        "its aborted child would be given the same flow.uuid(), which a rewind would renew": (
            failure.repeats_key
        ),
    }
    return " and ".join(text for text, holds in reasons.items() if holds) or None


def forget(draft: Draft, address: Address, entries: Container[str]) -> None:
    """Let a locked workflow go on, if one of these entries of the failed list had stopped it."""
    saga = draft.sagas.get(address)
    if not (saga and saga.meta.failure and saga.meta.failure.entry in entries):
        return
    draft.add(Amend(address, {"failed_at": None, "meta": replace(saga.meta, failure=None)}))
    draft.add(Open(address))
    if saga.state is None:
        # It failed in its first turn, which is to be taken from the beginning.
        draft.add(Amend(address, {"status": "new"}))
        if saga.meta.job:
            draft.add(EndJob(saga.meta.job))
        journal.note(draft, address, "unstarted", Cause(), saga_id=saga.id)
        if summary := saga.meta.mail:
            mailbox.hand_on(draft, address, saga.id, summary, may_start=True)


def end(draft: Draft, address: Address) -> None:
    """Clear an ending workflow's failure, and delete an entry that only served to retry it."""
    meta = draft.sagas[address].meta
    if failure := meta.failure:
        draft.set_meta(address, replace(meta, failure=None))
        if failure.is_own:
            draft.add(DeleteFailedEntry(failure.entry))
