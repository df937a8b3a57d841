"""A saga's story: one entry for each input, failure and operator's act, with what it caused."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from celery_sagas.api import codec
from celery_sagas.core import effects as fx
from celery_sagas.core import reports
from celery_sagas.core.draft import Draft
from celery_sagas.core.rows import Address, Cause, JournalRow, MessageRow, SagaRow

ENDINGS = ("completed", "aborted", "terminated")
MOST_ENTRIES, MOST_EFFECTS = 10_000, 100
# What an input is called, if no handler's entry in the history says otherwise.
_NAMED = {"started", "triggered", "late", "ignored", "expired"}


def is_full(draft: Draft, saga_type: str) -> bool:
    """Whether bodies and values are kept, and not only events."""
    definition = draft.setup.registry.saga(saga_type)
    return ((definition and definition.journal) or draft.setup.settings.journal) == "full"


def note(
    draft: Draft,
    address: Address,
    event: str,
    cause: Cause,
    *,
    saga_id: str | None = None,
    body: bytes | None = None,
    **details: Any,
) -> None:
    """Add one entry. It is about the key's present instance, unless it names another."""
    saga = draft.sagas.get(address) or next(iter(draft.reader.read_sagas([address])), None)
    own = saga.id if saga and saga.status != "new" else None
    details |= {"actor": cause.actor, "reason": cause.reason}
    details = {name: value for name, value in details.items() if value}
    body = body if body is not None and is_full(draft, address.saga_type) else None
    what = cause.type, cause.message_id, body, details
    row = JournalRow(event, draft.now, address.saga_type, address.key, saga_id or own, *what)
    if not (saga and saga.status in ("live", "aborting") and row.saga_id == own):
        definition, retention = (
            draft.setup.registry.saga(address.saga_type),
            draft.setup.settings.retention,
        )
        row.expires_at = draft.now + timedelta(
            seconds=(definition and definition.retention) or retention
        )
    draft.add(fx.Note(row))


def note_step(
    draft: Draft,
    address: Address,
    before: SagaRow,
    since: int,
    cause: Cause,
    event: str,
    row: MessageRow | None = None,
) -> None:
    """Tell of the effects from ``since`` on, which an input's row or an operator has caused."""
    details: dict[str, Any] = {}
    effects, ending, state = draft.effects[since:], None, None
    for effect in effects:
        kind = type(effect)
        if kind is fx.Record or kind is fx.SetTimeout:
            change = effect.change  # type: ignore[attr-defined]
            event = change.event if event == "handled" and change.event in _NAMED else event
        elif isinstance(effect, fx.Post) and effect.row.held:
            event = "held"
        elif isinstance(effect, fx.Save):
            state = effect.state
        elif isinstance(effect, fx.Abort):
            ending, cause = "aborting", cause._replace(reason=effect.why or cause.reason)
        elif isinstance(effect, fx.Complete):
            ending = effect.ending
    full = is_full(draft, address.saga_type)
    if caused := list(_caused(draft, effects, row)):
        more = [{"effect": "more", "count": len(caused) - MOST_EFFECTS}]
        details["effects"] = caused[:MOST_EFFECTS] + more * (len(caused) > MOST_EFFECTS)
    if full and state is not None:
        saga = draft.setup.registry.saga(address.saga_type)
        details["changes"] = _changes(before.state, state, saga.cls.__unjournaled__ if saga else ())
    if row and row.kind == "outcome":
        details |= _outcome(row, full)
    saga_id, body = row.saga_id if row else None, row.body if row and event != "held" else None
    if ending and event not in ("handled", "aborting", ending):
        note(
            draft,
            address,
            event,
            cause._replace(reason=None),
            saga_id=saga_id,
            body=body,
            **details,
        )
        note(draft, address, ending, cause)
    else:
        note(draft, address, ending or event, cause, saga_id=saga_id, body=body, **details)


def error_line(draft: Draft, saga_type: str, error: str) -> str:
    """Only a full journal keeps an error's text, since that may quote a message."""
    line = error.strip().partition("\n")[0][:500]
    return line if is_full(draft, saga_type) else line.partition(": ")[0]


def _caused(
    draft: Draft, effects: Sequence[fx.Effect], row: MessageRow | None
) -> Iterator[dict[str, Any]]:
    called: set[str] = set()
    if row and row.type == reports.CHILD_STARTED:
        yield _relative("child", codec.parse(row.type, row.body)["child"])
    for effect in effects:
        if isinstance(effect, fx.SetTimeout):
            change = effect.change
            if change.event != "triggered":
                what = {"effect": f"timeout {change.event}", "type": change.type}
                yield what | {"id": change.timeout_id, "due_at": str(change.due_at)}
        elif isinstance(effect, fx.Start) and "parent" in effect.meta:
            yield _relative("parent", effect.meta["parent"])
        elif isinstance(effect, fx.Sent):
            how = "sent" if effect.endpoints else "published to nobody"
            yield {"effect": how, "type": effect.type, "id": effect.message_id}
        elif isinstance(effect, fx.Publish) and effect.row.kind == "task":
            yield {"effect": "enqueued", "type": effect.row.type, "id": effect.row.message_id}
        elif isinstance(effect, fx.StartJob) and effect.job.call_id is None:
            yield {"effect": "enqueued", "type": effect.job.type, "id": effect.job.id}
        elif isinstance(effect, fx.SaveCall):
            call = effect.row
            if call.since is draft.now and call.id not in called:
                called.add(call.id)
                how = "undo called" if call.status == "undoing" else "called"
                yield {"effect": how, "type": call.task, "id": call.id}


def _relative(role: str, saga: dict[str, Any]) -> dict[str, Any]:
    """Once either has ended, only this ties a parent to its child."""
    where = {name: saga[name] for name in ("endpoint", "key", "saga_id")}
    return {"effect": role, "type": saga["saga_type"], **where}


def _changes(before: bytes | None, after: bytes, left_out: Sequence[str]) -> dict[str, Any]:
    old = codec.parse("The state", before) if before else {}
    new = codec.parse("The state", after)
    changed = (name for name in new if name not in old or old[name] != new[name])
    return {name: new[name] for name in changed if name not in left_out}


def _outcome(row: MessageRow, full: bool) -> dict[str, Any]:
    try:
        body = codec.parse("The outcome", row.body)
        task, error = body["task"], str(body.get("error", "")).partition("\n")[0][:500]
    except (ValueError, LookupError, TypeError):
        return {}  # An operator has edited it.
    return {"task": task, "error": error if full else None}
