"""The one path by which a timeout changes, for handlers, ``sagas.timeouts`` and the satellite."""

from dataclasses import fields, replace
from datetime import datetime
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.cron import Cron
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument, subclasses
from celery_sagas.api.events import Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.stored import stored_name
from celery_sagas.api.timeouts import OVERDUE_AFTER, SLEEP, ChangeRequest, Timeout, timeout_id
from celery_sagas.api.times import When, resolve
from celery_sagas.engine import journal, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Effect, EndTimeouts, Log, SetTimeout
from celery_sagas.engine.route import known
from celery_sagas.engine.rows import Address, StoredMessage, TimeoutRow, but
from celery_sagas.messages import failures
from celery_sagas.store.store import Store
from celery_sagas.timeouts.statements import TimeoutRows

_SHOWN = {each.name for each in fields(Timeout)}
_ONCE = {"cron": None, "zone": None, "occurs_at": None}


class SagaTimeouts:
    """The timeouts of one locked saga. ``cause`` is the id of the message being handled."""

    def __init__(self, draft: Draft, address: Address, cause: str | None = None) -> None:
        self._draft = draft
        self._address = address
        self._cause = cause
        self._definition = draft.setup.registry.saga(address.saga_type)

    def request(
        self, message: Message, due: When | Cron, name: str | None, headers: dict[str, str]
    ) -> Timeout:
        draft, (type_name, payload, copy) = self._draft, self._capture(message)
        rule: dict[str, Any] = _ONCE
        pending = None if name is None else self.get(self._target(None, name))
        if name is None and isinstance(due, Cron):
            # A handler that asks for its own rule again would double the timeouts each time.
            others = draft.timeouts_of(draft.sagas[self._address], [type_name])
            twins = (e for e in others if (e.name, e.cron, e.zone) == (None, *due))
            pending = next((each for each in twins if each.payload == payload), None)
        when: When | None
        if not isinstance(due, Cron):
            when = due
        elif pending and (pending.cron, pending.zone) == due:
            if (pending.type, pending.payload) == (type_name, payload):
                return self._view(pending, copy)
            when, rule = None, {}
        else:
            when = due.after(draft.now)
            rule = {"cron": due.rule, "zone": due.zone, "occurs_at": when}
        if pending:
            request = ChangeRequest("Reschedule", pending.id, when, payload, type=type_name)
            return self._view(self._move(pending, request, headers, **rule)[1], copy)
        assert when is not None
        saga = draft.sagas[self._address]
        due_at = draft.setup.settings.due(type_name, when, draft.now)
        content = type_name, payload, codec.JSON, headers
        row = TimeoutRow(
            new_id(), saga.saga_type, saga.key, saga.id, name, *content, 1, new_id(), due_at
        )
        row = row if rule is _ONCE else but(row, **rule)
        self._set("requested", None, row)
        return self._view(row, copy)

    def reschedule(
        self, timeout: object, name: str | None, due: When | None, message: Message | None
    ) -> Timeout | None:
        check_reschedule(due, message)
        type_name, payload, copy = (None, None, None) if message is None else self._capture(message)
        target = self._target(timeout, name)
        _, row = self.apply(ChangeRequest("Reschedule", target, due, payload, type=type_name))
        return self._view(row, copy) if row else None

    def cancel(self, timeout: object, name: str | None) -> bool:
        change, _ = self.apply(ChangeRequest("Cancel", self._target(timeout, name)))
        return not change.rejection

    def find(self, cls: type[Message] | None) -> list[Timeout]:
        types = (
            None if cls is None else {n for each in subclasses(cls) for n in each.__stored_names__}
        )
        found = self._draft.timeouts_of(self._draft.sagas[self._address], types)
        return [self._view(row) for row in sorted(found, key=lambda row: (row.due_at, row.id))]

    def get(self, timeout_id: str | None) -> TimeoutRow | None:
        saga = self._draft.sagas[self._address]
        is_live = saga.status == "live" or saga.meta.clean_up
        return self._draft.timeout(saga, timeout_id) if timeout_id and is_live else None

    def apply(self, request: ChangeRequest) -> tuple[Event, TimeoutRow | None]:
        """Apply or reject a request. Returns what happened, and the timeout if it is pending."""
        row = self.get(request.timeout_id)
        if row is None or request.expected_version not in (None, row.version):
            locked = self._draft.sagas[self._address]
            saga_id = None if locked.status == "new" else locked.id
            blank = Event("rejected", self._draft.now, *self._address, saga_id, None, self._cause)
            reason = "TimeoutNotFound" if row is None else "VersionMismatch"
            return reject(self._draft, blank, request, reason), row
        if request.change == "Cancel":
            if row.type == SLEEP and request.operation_id is not None:
                saga = self._address.instance(row.saga_id)
                self._draft.add(reports.control(saga, reports.TIMEOUT_CANCELLED, {"id": row.id}))
            for moved in self._moved_out_of(row):
                self._set("cancelled", moved, None, replace(request, operation_id=None))
            return self._set("cancelled", row, None, request), None
        if self._leaves_its_rule(row, request):
            change, moved = self._move(row, request, row.headers, cron=None, zone=None)
            self.repeat(but(moved, cron=row.cron, zone=row.zone))
            return change, moved
        return self._move(row, request, row.headers)

    def fire(self, row: TimeoutRow) -> None:
        """Remove the timeout before its handler runs, which may then request its name again.

        If it repeats, the handler finds the next occurrence pending. Missed ones are passed over.
        """
        self._set("triggered", row, None)
        self.repeat(row)

    def repeat(self, row: TimeoutRow) -> None:
        """Request the occurrence after that one, if it repeats."""
        if at := self._next_occurrence(row):
            draft = self._draft
            following = but(row, id=new_id(), version=1, trigger_id=new_id(), status="waiting")
            following.occurs_at = at
            following.due_at = draft.setup.settings.due(row.type, at, draft.now)
            self._set("requested", None, following)

    def end(self, start: int) -> bool:
        """End them all with the saga, whose last handler began at that place in the effects.

        What that handler recorded of the saga is dropped. Returns whether the saga had any before.
        """
        draft = self._draft
        later = draft.effects[start:]
        kept = [effect for effect in later if not self._is_own(effect)]
        if len(kept) < len(later):
            draft.undo(start)
            draft.extend(kept)
        saga = draft.sagas[self._address]
        if saga.pending_timeouts:
            draft.add(EndTimeouts(self._address, saga.id))
        return saga.pending_timeouts > 0

    def _next_occurrence(self, row: TimeoutRow) -> datetime | None:
        if not (row.cron and row.zone and row.occurs_at):
            return None
        return Cron(row.cron, row.zone).after(max(self._draft.now, row.occurs_at))

    def _leaves_its_rule(self, row: TimeoutRow, request: ChangeRequest) -> bool:
        """Whether an operator moves an occurrence past the next. A handler puts the series off."""
        if request.operation_id is None or request.due is None:
            return False
        following = self._next_occurrence(row)
        return following is not None and resolve(request.due, self._draft.now) >= following

    def _moved_out_of(self, rule: TimeoutRow) -> list[TimeoutRow]:
        """Find the occurrences of a named rule that an operator has moved past later ones."""
        if not (rule.cron and rule.name):
            return []
        others = self._draft.timeouts_of(self._draft.sagas[self._address], [rule.type])
        return [e for e in others if e.name == rule.name and not e.cron and e.status != "failed"]

    def _is_own(self, effect: Effect) -> bool:
        """Whether it logs this saga's step, or a change that the step made to a timeout."""
        if isinstance(effect, Log) and (not effect.in_journal or effect.entry.event == "handled"):
            return (effect.entry.saga_type, effect.entry.key) == self._address
        return False

    def _move(
        self, old: TimeoutRow, request: ChangeRequest, headers: dict[str, str], **rule: Any
    ) -> tuple[Event, TimeoutRow]:
        draft = self._draft
        row = but(old, version=old.version + 1, trigger_id=new_id(), status="waiting", **rule)
        row.headers = headers
        if request.payload is not None:
            row.type = request.type or row.type
            row.payload, row.content_type = request.payload, request.content_type
        if request.due is not None and request.operation_id is not None:
            # An operator's time is kept as given, even where tests shorten timeouts.
            row.due_at = resolve(request.due, draft.now)
        elif request.due is not None:
            row.due_at = draft.setup.settings.due(row.type, request.due, draft.now)
        return self._set("rescheduled", old, row, request), row

    def _set(
        self,
        event: str,
        before: TimeoutRow | None,
        after: TimeoutRow | None,
        request: ChangeRequest | None = None,
    ) -> Event:
        row = after or before
        assert row is not None
        saga, version = (*self._address, row.saga_id), (row.id, row.version, row.trigger_id)
        change = Event(event, self._draft.now, *saga, row.type, self._cause, *version, row.due_at)
        if request is not None:
            vars(change).update(_who(request))
        if after is not None:
            change.payload, change.content_type = row.payload, row.content_type
        is_by_operator = change.operation_id is not None
        if request and is_by_operator and journal.is_full(self._draft, row.saga_type):
            change.body = request.payload
        in_journal = is_by_operator or event == "triggered"
        self._draft.add(SetTimeout(change, before, after, in_journal=in_journal, is_reported=True))
        if before is not None:
            failures.forget(self._draft, self._address, [before.trigger_id])
        return change

    def _target(self, timeout: object, name: str | None) -> str | None:
        if (timeout is None) == (name is None):
            raise InvalidArgument("Say which timeout: give a Timeout or its id, or else name=.")
        if name is None:
            return timeout_id(timeout)
        saga = self._draft.sagas[self._address]
        return self._draft.timeout_named(saga, check_name("A timeout's name", name))

    def _capture(self, message: Message) -> tuple[str, bytes, Message]:
        check_message(message)
        known(self._definition, self._address.saga_type).check_timeout(message)
        payload, copy = codec.capture(message, self._draft.setup.settings.max_bytes)
        return stored_name(type(message)), payload, copy

    def _view(self, row: TimeoutRow, message: Message | None = None) -> Timeout:
        return view(row, self._draft.now, self._definition, message)


def continue_rule(draft: Draft, store: Store, failed: StoredMessage) -> None:
    """If a row that is about to be parked is a cron timeout's, request the next occurrence.

    The failed one no longer repeats, so retrying it does not double the rule.
    """
    if failed.kind != "timeout" or not (address := failed.address):
        return
    timeout_id = str(failed.meta.timeout_id)
    if not any(row.cron for row in draft.reader.read_timeouts([timeout_id])):
        return
    draft.lock([address])
    timeouts = SagaTimeouts(draft, address)
    if (row := timeouts.get(timeout_id)) and row.trigger_id == failed.message_id:
        timeouts.repeat(row)
        TimeoutRows(store.sql).stop_repeating(row)


def check_reschedule(due: When | None, message: object) -> None:
    if due is None and message is None:
        raise InvalidArgument("There is nothing to change: give at=, delay= or message=.")


def reject(draft: Draft, blank: Event, request: ChangeRequest, reason: str) -> Event:
    change = replace(
        blank,
        timeout_id=request.timeout_id,
        due_at=None if request.due is None else resolve(request.due, blank.at),
        requested_change=request.change,
        rejection=reason,
        **_who(request),
    )
    draft.add(Log(change, in_journal=False, is_reported=True))
    return change


def view(
    row: TimeoutRow,
    now: datetime,
    definition: SagaDefinition | None,
    message: Message | None = None,
) -> Timeout:
    """Return the row as users see it. A field of ``Timeout`` that the row has too is copied."""
    return Timeout(
        **{name: value for name, value in vars(row).items() if name in _SHOWN},
        message=_decoded(row, definition) if message is None else message,
        overdue=now - row.due_at >= OVERDUE_AFTER,
        failed=row.status == "failed",
    )


def _decoded(row: TimeoutRow, definition: SagaDefinition | None) -> Message | None:
    cls = definition.timeout_class(row.type) if definition else None
    try:
        return codec.load(cls, row.payload) if cls else None
    except InvalidArgument:
        return None


def _who(request: ChangeRequest) -> dict[str, Any]:
    return {"operation_id": request.operation_id, "actor": request.actor, "reason": request.reason}


def apply(
    draft: Draft, seen: TimeoutRow, request: ChangeRequest
) -> tuple[Event, TimeoutRow | None]:
    """Lock the saga of a timeout that was read without a lock, and apply an operator's change."""
    address = Address(seen.saga_type, seen.key)
    draft.lock([address])
    return SagaTimeouts(draft, address).apply(request)
