"""A workflow that has failed. Its inputs wait until its entry leaves the failed list.

The saga's meta has "failure". Its "entry" is that entry's id, which ``is_own`` if it is of no use
without the workflow. "call" names a call whose failure escaped the code, and which a retry runs
again. "has_cleaned_up" and "is_unknown" are the reasons for which a retry needs force.
"""

from collections.abc import Container
from typing import Any

from celery_sagas.core import journal
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Amend, Moot, Open
from celery_sagas.core.rows import Address, Cause, SagaRow, StoredMessage
from celery_sagas.core.shares import without
from celery_sagas.features import mailbox

Failure = dict[str, Any]


def mark(draft: Draft, address: Address, entry: str, failure: Failure) -> None:
    meta = draft.sagas[address].meta | {"failure": {"entry": entry, **failure}}
    draft.add(Amend(address, {"failed_at": draft.now, "meta": meta}))


def caused_by(saga: SagaRow, row: StoredMessage) -> Failure | None:
    """The workflow's failure, if this entry of the failed list is the one that stopped it."""
    failure: Failure | None = saga.meta.get("failure")
    is_its = failure and failure["entry"] == row.message_id and row.saga_id in (None, saga.id)
    return failure if is_its else None


def why_force(failure: Failure) -> str | None:
    """Why a retry may do harm, and so is refused unless it is forced."""
    reasons = {
        "has_cleaned_up": "clean-up has run since the error, and would not be undone",
        "is_unknown": "the task may have succeeded",
    }
    return " and ".join(text for name, text in reasons.items() if failure.get(name)) or None


def forget(draft: Draft, address: Address, entries: Container[str]) -> None:
    """Let a locked workflow go on, if one of these entries of the failed list had stopped it."""
    saga = draft.sagas.get(address)
    if not (saga and saga.failed_at and saga.meta["failure"]["entry"] in entries):
        return
    draft.add(Amend(address, {"failed_at": None, "meta": without(saga.meta, "failure")}))
    draft.add(Open(address))
    if saga.state is None:
        # It failed in its first turn, which is to be taken from the beginning.
        draft.add(Amend(address, {"status": "new"}))
        journal.note(draft, address, "unstarted", Cause(), saga_id=saga.id)
        if summary := saga.meta.get("mail"):
            mailbox.hand_on(draft, address, saga.id, summary, may_start=True)


def end(draft: Draft, address: Address) -> None:
    """A failed workflow is ending, so an entry that only served to retry it goes."""
    meta = draft.sagas[address].meta
    if failure := meta.get("failure"):
        draft.add(Amend(address, {"meta": without(meta, "failure")}))
        if failure.get("is_own"):
            draft.add(Moot(failure["entry"]))
