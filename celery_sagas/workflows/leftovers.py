"""What becomes of the messages that a workflow's run never took."""

from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.workflow import latest_version
from celery_sagas.engine import asks, expiry, journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Post, SetMail
from celery_sagas.engine.rows import Address, Cause, MessageRow
from celery_sagas.messages import mailbox

_MOST_AT_ONCE = 200


def hand_on(draft: Draft, box: Address, saga: SagaDefinition, word: dict[str, Any]) -> None:
    """List the oldest messages, up to one that starts the next run. The rest stay for that run."""
    current, summary = draft.sagas[box], word["mail"]
    if current.status != "new" and current.id != word["after"]:
        return
    restarts = latest_version(saga.cls).options.if_completed == "restart"
    first = datetime.fromisoformat(summary["before"])
    # Under a former name, the next run would not find the rest, so each is sent to it.
    is_renamed, has_started = box.saga_type != saga.name, False
    rows = list(islice(mailbox.stored_rows(draft, box, None, 0), _MOST_AT_ONCE))
    for row in rows:
        draft.add(SetMail(box, row.position, None))
        summary, share = summary and mailbox.counted(summary, row.type, -1), mailbox.as_share(row)
        can_start = starts(draft, saga, row.type)
        if expiry.has_expired(row, draft.now):
            expiry.record(draft, share, [box])
        elif has_started or (can_start and word["may_start"] and restarts):
            share.ordered_at, has_started = first, True
            share.meta = replace(share.meta, mail=None if is_renamed else summary, for_start=None)
            draft.add(Post(share))
            if not is_renamed:
                break
        else:
            turn_away(draft, saga, share, can_start=can_start)
    if summary and rows:
        mailbox.hand_on(draft, box, word["after"], summary, may_start=word["may_start"])


def turn_away(draft: Draft, saga: SagaDefinition, share: MessageRow, *, can_start: bool) -> None:
    assert share.address is not None
    why = f"was never taken: {saga.name} {share.key!r} ended first."
    if latest_version(saga.cls).options.if_untaken == "ignore" and not can_start:
        cause = Cause(share.type, share.message_id)
        journal.note(draft, share.address, "untaken", cause, body=share.body)
        asks.fail(draft, share.meta.ask, why)
    else:
        advice = "Retry it to start a new run" if can_start else "Retry it once a new run is live"
        mailbox.list_accepted(draft, share, f"{share.type} {why} {advice}, or discard it.")


def starts(draft: Draft, saga: SagaDefinition, type_name: str) -> bool:
    cls = draft.setup.registry.message_class(type_name)
    handler = saga.handler_for(cls) if cls else None
    return bool(handler and handler.mark.role == "starts")
