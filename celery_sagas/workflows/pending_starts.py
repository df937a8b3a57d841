"""Messages that were sent through a handle before its run had begun."""

from dataclasses import replace
from datetime import timedelta

from celery_sagas.engine import journal
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.effects import Post
from celery_sagas.engine.rows import Address, but
from celery_sagas.messages.mailbox import list_accepted


def awaited_start(attempt: Attempt) -> str | None:
    """Return the id of the start whose run the row is for. A retried entry is for any run."""
    meta = attempt.row.meta
    return None if meta.was_accepted else meta.for_start


def keep_from_other_runs(attempt: Attempt, address: Address) -> bool:
    """Hold, list or drop a row that is not for the key's present run. Returns whether it did."""
    draft, row, saga = attempt.draft, attempt.row, attempt.draft.sagas[address]
    if (id := awaited_start(attempt)) is None or id in (saga.id, saga.meta.handle_id):
        return False
    changed = (each for each in draft.starts.values() if each.message_id == id)
    start = next(changed, None) or draft.reader.read_start(id)
    if start and start.saga_id == saga.id:
        return False
    patience = timedelta(seconds=max(draft.setup.settings.early_wait, 1))
    # A start that has no row may be in a transaction that is still open.
    may_begin = (
        start.status in ("waiting", "queued") if start else draft.now < row.ordered_at + patience
    )
    if start and start.saga_id:
        journal.note(draft, address, "late", attempt.cause, saga_id=start.saga_id)
    elif may_begin:
        draft.add(Post(but(row.share_for(address), held=True, available_at=draft.now + patience)))
        if saga.status == "live":
            newest = max(row.ordered_at, saga.meta.passed_over or row.ordered_at)
            draft.set_meta(address, replace(saga.meta, passed_over=newest))
    else:
        why = (
            f"{row.type} was sent to a start of {address.saga_type} {address.key!r} that began no "
            "run. Retry it if it is meant for another run, or discard it."
        )
        list_accepted(draft, row.share_for(address), why)
    return True
