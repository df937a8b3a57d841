"""Making the events of a saga's journal: each input, failure and operator's act."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.events import Event
from celery_sagas.engine import effects as fx
from celery_sagas.engine import reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Address, Cause, MessageRow, SagaRow, TaskRow

ENDINGS = ("completed", "aborted", "terminated")
MOST_ENTRIES, MOST_EFFECTS = 10_000, 100
# The events that a step logs for itself while it runs.
_STEPS = ("started", "handled", "triggered", "late", "ignored")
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
    **fields: Any,
) -> fx.Log:
    """Add one entry. It is about the key's present instance, unless it names another."""
    saga = draft.sagas.get(address) or next(iter(draft.reader.read_sagas([address])), None)
    own = saga.id if saga and saga.status != "new" else None
    entry = Event(
        event, draft.now, *address, saga_id or own, cause.type, cause.message_id, **fields
    )
    entry.actor, entry.reason = cause.actor or None, cause.reason or None
    if body is not None and is_full(draft, address.saga_type):
        entry.body = body
    log = fx.Log(entry)
    if not (saga and saga.status in ("live", "aborting") and entry.saga_id == own):
        log.expires_at = draft.now + timedelta(seconds=draft.setup.retention_of(address.saga_type))
    draft.add(log)
    return log


def note_step(
    draft: Draft,
    address: Address,
    before: SagaRow,
    since: int,
    cause: Cause,
    event: str,
    row: MessageRow | None = None,
) -> None:
    """Sum up, in a step's entry, the effects from ``since`` on.

    The entry is the one that the step logged, or else that of the saga's ending or of the message's
    refusal, or else a new one. ``event`` names it, unless it already says more than "handled".
    """
    effects: list[Any] = draft.effects[since:]
    step = ending = refusal = state = None
    for effect in effects:
        kind = type(effect)
        if kind is fx.Log or kind is fx.SetTimeout:
            if (name := effect.entry.event) in _STEPS:
                step = step or effect
            elif name == "aborting" or name in ENDINGS:
                ending = effect
            elif name in ("parked", "untaken") and effect.entry.message_id == cause.message_id:
                refusal = effect
        elif kind is fx.Save:
            state = effect.state
        elif kind is fx.Post and effect.row.held:
            event = "held"
    if step and step.entry.event == "handled":
        step.entry.event = event
        if ending and event == "handled":
            step.is_stored, step = False, None
    log = step or ending or refusal
    log = log or note(draft, address, event, cause, saga_id=row.saga_id if row else None)
    entry, full = log.entry, is_full(draft, address.saga_type)
    entry.message_id, entry.effects = cause.message_id, _caused(draft, effects, row)
    if (more := len(entry.effects) - MOST_EFFECTS) > 0:
        entry.effects[MOST_EFFECTS:] = [{"effect": "more", "count": more}]
    if full and state is not None:
        entry.changes = _changes(draft, before, state)
    if row and row.kind == "outcome":
        entry.task, entry.error = _outcome(row, full)
    if row and full and entry.event != "held":
        entry.body = row.body


def of_schedule(
    event: str,
    row: TaskRow,
    now: datetime,
    due_at: datetime | None,
    cause: Cause | None = None,
    operation_id: str | None = None,
) -> fx.Log:
    """Return the effect that logs a change to a scheduled task. It belongs to no saga."""
    name = row.message_id if row.key is None else row.key
    entry = Event(event, now, "", name, None, row.type, row.message_id, due_at=due_at)
    entry.version, entry.operation_id = row.version, operation_id
    if cause:
        entry.actor, entry.reason = cause.actor, cause.reason
    return fx.Log(entry, in_journal=False)


def error_line(draft: Draft, saga_type: str, error: str) -> str:
    """Only a full journal keeps an error's text, since that may quote a message."""
    line = error.strip().partition("\n")[0][:500]
    return line if is_full(draft, saga_type) else line.partition(": ")[0]


def _caused(draft: Draft, effects: list[fx.Effect], row: MessageRow | None) -> list[dict[str, Any]]:
    found = []
    called: set[str] = set()
    if row and row.type == reports.CHILD_STARTED:
        found.append(_relative("child", codec.parse(row.type, row.body)["child"]))
    for effect in effects:
        if type(effect) not in _CAUSES:
            continue
        if type(effect) is fx.SetTimeout:
            if (change := effect.entry).event != "triggered":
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


def _outcome(row: MessageRow, full: bool) -> tuple[str | None, str | None]:
    """Return the task that an outcome is from and, for a full journal, its error."""
    try:
        body = codec.parse("The outcome", row.body)
        task, error = body["task"], str(body.get("error", "")).partition("\n")[0][:500]
    except (ValueError, LookupError, TypeError):
        return None, None  # An operator has edited it.
    return task, error if full and error else None
