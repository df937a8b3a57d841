"""A saga's story: one entry for each input, failure and operator's act, with what it caused."""

from collections.abc import Mapping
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
_CAUSES = {fx.SetTimeout, fx.Start, fx.Sent, fx.Publish, fx.SaveCall}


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
    kept = body if body is not None and is_full(draft, address.saga_type) else None
    _add(draft, address, event, cause, saga_id, kept, {k: v for k, v in details.items() if v})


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
    effects: list[Any] = draft.effects[since:]
    ending = state = None
    for effect in effects:
        kind = type(effect)
        if kind is fx.Record or kind is fx.SetTimeout:
            if event == "handled" and effect.change.event in _NAMED:
                event = effect.change.event
        elif kind is fx.Save:
            state = effect.state
        elif kind is fx.Complete:
            ending = effect.ending
        elif kind is fx.Post and effect.row.held:
            event = "held"
        elif kind is fx.Abort:
            ending, cause = "aborting", cause._replace(reason=effect.why or cause.reason)
    details: dict[str, Any] = {}
    full, caused = is_full(draft, address.saga_type), _caused(draft, effects, row)
    if len(caused) > MOST_EFFECTS:
        caused[MOST_EFFECTS:] = [{"effect": "more", "count": len(caused) - MOST_EFFECTS}]
    if caused:
        details["effects"] = caused
    if full and state is not None and (changes := _changes(draft, before, state)):
        details["changes"] = changes
    if row and row.kind == "outcome":
        details |= _outcome(row, full)
    saga_id, body = row.saga_id if row else None, row.body if row and full else None
    body = None if event == "held" else body
    if ending and event not in ("handled", "aborting", ending):
        _add(draft, address, event, Cause(*cause[:3]), saga_id, body, details)
        _add(draft, address, ending, cause, None, None, {})
    else:
        _add(draft, address, ending or event, cause, saga_id, body, details)


def error_line(draft: Draft, saga_type: str, error: str) -> str:
    """Only a full journal keeps an error's text, since that may quote a message."""
    line = error.strip().partition("\n")[0][:500]
    return line if is_full(draft, saga_type) else line.partition(": ")[0]


def _add(
    draft: Draft,
    address: Address,
    event: str,
    cause: Cause,
    saga_id: str | None,
    body: bytes | None,
    details: dict[str, Any],
) -> None:
    saga = draft.sagas.get(address) or next(iter(draft.reader.read_sagas([address])), None)
    own = saga.id if saga and saga.status != "new" else None
    (saga_type, key), (type_name, message_id, actor, reason, _) = address, cause
    if actor:
        details["actor"] = actor
    if reason:
        details["reason"] = reason
    row = JournalRow(
        event, draft.now, saga_type, key, saga_id or own, type_name, message_id, body, details
    )
    if not (saga and saga.status in ("live", "aborting") and row.saga_id == own):
        definition = draft.setup.registry.saga(saga_type)
        retention = (definition and definition.retention) or draft.setup.settings.retention
        row.expires_at = draft.now + timedelta(0, retention)
    draft.add(fx.Note(row))


def _caused(draft: Draft, effects: list[fx.Effect], row: MessageRow | None) -> list[dict[str, Any]]:
    found = []
    called: set[str] = set()
    if row and row.type == reports.CHILD_STARTED:
        found.append(_relative("child", codec.parse(row.type, row.body)["child"]))
    for effect in effects:
        if type(effect) not in _CAUSES:
            continue
        if type(effect) is fx.SetTimeout:
            if (change := effect.change).event != "triggered":
                found.append(_effect(f"timeout {change.event}", change.type, change.timeout_id))
                found[-1]["due_at"] = str(change.due_at)
        elif type(effect) is fx.Start and effect.meta.parent:
            found.append(_relative("parent", effect.meta.parent))
        elif type(effect) is fx.Sent:
            how = "sent" if effect.endpoints else "published to nobody"
            found.append(_effect(how, effect.type, effect.message_id))
        elif type(effect) is fx.Publish:
            if effect.row.kind == "task" and effect.row.call_id is None:
                found.append(_effect("enqueued", effect.row.type, effect.row.message_id))
        elif type(effect) is fx.SaveCall:
            call = effect.row
            if call.since is draft.now and call.id not in called:
                called.add(call.id)
                how = "undo called" if call.status == "undoing" else "called"
                found.append(_effect(how, call.task, call.id))
    return found


def _effect(how: str, type_name: str | None, id: str | None) -> dict[str, Any]:
    return {"effect": how, "type": type_name, "id": id}


def _relative(role: str, saga: Mapping[str, Any]) -> dict[str, Any]:
    """Once either has ended, only this ties a parent to its child."""
    where = {name: saga[name] for name in ("endpoint", "key", "saga_id")}
    return {"effect": role, "type": saga["saga_type"], **where}


def _changes(draft: Draft, before: SagaRow, after: bytes) -> dict[str, Any]:
    saga = draft.setup.registry.saga(before.saga_type)
    left_out = saga.cls.__unjournaled__ if saga else ()
    old = codec.parse("The state", before.state) if before.state else {}
    new = codec.parse("The state", after)
    changed = (name for name in new if name not in old or old[name] != new[name])
    return {name: new[name] for name in changed if name not in left_out}


def _outcome(row: MessageRow, full: bool) -> dict[str, Any]:
    try:
        body = codec.parse("The outcome", row.body)
        task, error = body["task"], str(body.get("error", "")).partition("\n")[0][:500]
    except (ValueError, LookupError, TypeError):
        return {}  # An operator has edited it.
    return {k: v for k, v in (("task", task), ("error", full and error)) if v}
