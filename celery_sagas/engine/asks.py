"""Answering those who wait for a message's reply, and the handles that follow a start."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.handle import ENDED
from celery_sagas.api.message import Message
from celery_sagas.api.outcomes import Conclusion, RunOutcome
from celery_sagas.api.times import NEVER
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Answer, Continue, EndJob, EndStarts, SetStart
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.rows import START, Address, AnswerRow, SagaRow, but


def is_withdrawn(draft: Draft, ask: Ask) -> bool:
    stored = draft.loaded.answers.get(ask["id"])
    return bool(stored and (stored.status in ("withdrawn", *ENDED) or stored.token != ask["token"]))


def is_answered(draft: Draft, ask: Ask) -> bool:
    row = draft.answers.get(ask["id"]) or draft.loaded.answers.get(ask["id"])
    return row is not None and row.status in ("replied", "rejected")


def reply(draft: Draft, ask: Ask, message: Message, saga: Address | None) -> bool:
    """Returns whether the message was the answer, and so is not to be sent."""
    classes = type(message).__mro__
    if is_answered(draft, ask) or not any(
        ask["reply"] in getattr(cls, "__stored_names__", ()) for cls in classes
    ):
        return False
    body = codec.dump(message, draft.setup.settings.max_bytes)
    answer(draft, ask, "replied", message.__stored_names__[0], body, saga)
    return True


def conclude(draft: Draft, ask: Ask, what: str) -> None:
    """Answer or fail an ask that is still open, since nothing more will handle its message."""
    if is_answered(draft, ask) or _start_of(draft, ask):
        return
    if "starts" in ask:
        fail(draft, ask, "was skipped by middleware.")
    elif ask["reply"] is None:
        answer(draft, ask, "replied")
    else:
        fail(draft, ask, f"{what} without a reply of the class {ask['reply']}.")


def reject(draft: Draft, ask: Ask, cls: type[Exception], reason: str, saga: Address | None) -> None:
    text = reason.encode("utf-8", "backslashreplace")
    answer(draft, ask, "rejected", cls.__qualname__[:255], text, saga)


def fail(draft: Draft, ask: Ask | None, why: str, saga: Address | None = None) -> None:
    if ask:
        answer(draft, ask, "failed", None, why.encode("utf-8", "backslashreplace"), saga)


def fail_for_now(draft: Draft, ask: Ask | None, why: str, saga: Address | None = None) -> None:
    """Fail the ask of a message in the failed list. A handle's row is kept while it is there."""
    fail(draft, ask, why, saga)
    if ask and (start := _start_of(draft, ask)):
        draft.add(SetStart(but(start, at=NEVER)))


def answer(
    draft: Draft,
    ask: Ask,
    status: Any,
    name: str | None = None,
    body: bytes | None = None,
    saga: Address | None = None,
) -> None:
    """Give the asker its answer. ``saga`` is the one whose data that may hold."""
    if "starts" not in ask:
        row = AnswerRow(ask["id"], ask["token"], status, draft.now, name, body, *saga or ())
        draft.add(Answer(row))
        return
    if status != "queued":
        _free_place(draft, ask)
    # A start that fails in its first turn has a run all the same.
    earlier, address = _start_of(draft, ask), Address(*ask["starts"])
    at = NEVER if status == "queued" else _ages_from(draft, address)
    row = but(new_start(ask), status=status, at=at, body=body)
    draft.add(SetStart(but(row, saga_id=earlier and earlier.saga_id)))
    if ask.get("is_awaited") and status in ("failed", "rejected"):
        draft.add(Continue(Conclusion("failed", address.key, why_refused(row)), ask["id"]))


# Handles


def new_start(ask: Ask) -> AnswerRow:
    return AnswerRow(ask["id"], ask["token"], "waiting", NEVER, START, None, *ask["starts"])


def why_refused(start: AnswerRow) -> str:
    how = "was rejected: " if start.status == "rejected" else ""
    return f"Its start {how}{(start.body or b'').decode()}"


def follow(draft: Draft, ask: Ask | None, address: Address) -> bool:
    """If the ask is a handle's, tie it to the saga's present run. Returns whether it is."""
    if not (ask and "starts" in ask):
        return False
    saga = draft.sagas[address]
    draft.add(SetStart(but(new_start(ask), status="begun", saga_id=saga.id)))
    _free_place(draft, ask)
    if saga.meta.handle_id is None:
        draft.set_meta(address, replace(saga.meta, handle_id=ask["id"]))
    if ask.get("is_awaited"):
        draft.set_meta(address, replace(draft.sagas[address].meta, is_awaited=True))
    return True


def queue(draft: Draft, ask: Ask | None) -> bool:
    """If the ask is a handle's, note that its start is to be handled later. Returns the same."""
    if not (ask and "starts" in ask):
        return False
    if not _start_of(draft, ask):
        answer(draft, ask, "queued")
    return True


def withdraw_start(draft: Draft, start: AnswerRow, outcome: RunOutcome) -> None:
    """Abort a start that has no run. Its row is kept until its message has been dropped."""
    draft.add(SetStart(but(start, status="aborted", at=NEVER, body=outcome.dump(), saga_id=None)))
    draft.add(Continue(Conclusion.of("aborted", str(start.saga_key), outcome), start.message_id))


def end_starts(draft: Draft, address: Address) -> None:
    """Tell the handles that follow a run, which has just ended."""
    saga = draft.sagas[address]
    if saga.meta.handle_id is not None:
        ending: Any = saga.ending
        at = _ages_from(draft, address)
        draft.add(EndStarts(AnswerRow("", "", ending, at, START, saga.outcome, *address, saga.id)))
        if saga.meta.is_awaited:
            conclusion = Conclusion.of(ending, address.key, RunOutcome.load(saga.outcome))
            draft.add(Continue(conclusion, saga_id=saga.id))


def run_in_place(draft: Draft, ask: Ask) -> SagaRow | None:
    """Return the unfinished run that holds the place of a limited start."""
    name, key = ask["starts"]
    addresses = [Address(each, key) for each in draft.setup.registry.saga_names(name)]
    rows = [draft.sagas[each] for each in addresses if each in draft.sagas]
    rows = rows or draft.reader.read_sagas(addresses)
    return next((e for e in rows if e.meta.job == ask["job"] and e.status != "new"), None)


def _free_place(draft: Draft, ask: Ask) -> None:
    """Give up a limited start's place, unless the start has begun a run of its own."""
    if "job" in ask and run_in_place(draft, ask) is None:
        draft.add(EndJob(ask["job"]))


def _start_of(draft: Draft, ask: Ask) -> AnswerRow | None:
    """Return a handle's row, if this transaction has changed it."""
    return draft.starts.get((ask["id"], ask["token"]))


def _ages_from(draft: Draft, address: Address) -> datetime:
    """Return the time from which ``sagas_retention`` ends when the saga's own retention does."""
    extra = draft.setup.retention_of(address.saga_type) - draft.setup.settings.retention
    return draft.now + timedelta(seconds=extra)
