"""The one path by which a timeout changes, for handlers, ``sagas.timeouts`` and the satellite."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.history import Change, Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message, check_message, family
from celery_sagas.api.stored import stored_name
from celery_sagas.api.timeouts import ChangeRequest, Timeout, timeout_id, view
from celery_sagas.api.times import When, resolve
from celery_sagas.core.rows import TimeoutRow

if TYPE_CHECKING:
    from celery_sagas.engine.instance import Instance


class SagaTimeouts:
    """One saga's timeouts. It reads only those that are asked for: there may be 100,000."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._unit = instance.unit
        self._any_stored = instance.row.timeout_count > 0
        # This transaction's changes, which reads see in place of the stored rows.
        self._changed: dict[str, TimeoutRow | None] = {}
        self._names: dict[str, str] = {}
        # The running handler's changes. They count only if it leaves the saga live.
        self._pending: list[tuple[Change, TimeoutRow | None]] = []

    def request(
        self, message: Message, due: When, name: str | None, headers: dict[str, str]
    ) -> Timeout:
        type_name, payload, copy = self._capture(message)
        if name is not None and (pending := self._named(check_name("A timeout's name", name))):
            request = ChangeRequest("Reschedule", pending.id, due, payload, type=type_name)
            return self._view(self._move(replace(pending, headers=headers), request), copy)
        saga = self._instance.row
        due_at = self._unit.runtime.settings.due(type_name, due, self._unit.now)
        row = TimeoutRow(
            new_id(),
            saga.saga_type,
            saga.key,
            saga.id,
            name,
            type_name,
            payload,
            codec.JSON,
            headers,
            1,
            new_id(),
            due_at,
        )
        if name is not None:
            self._names[name] = row.id
        self._note("requested", row, row)
        return self._view(row, copy)

    def reschedule(
        self, timeout: object, name: str | None, due: When | None, message: Message | None
    ) -> Timeout | None:
        check_reschedule(due, message)
        type_name, payload, copy = (None, None, None) if message is None else self._capture(message)
        target = self._target(timeout, name)
        change, row = self.apply(ChangeRequest("Reschedule", target, due, payload, type=type_name))
        return self._view(row, copy) if row and not change.rejection else None

    def cancel(self, timeout: object, name: str | None) -> bool:
        change, _ = self.apply(ChangeRequest("Cancel", self._target(timeout, name)))
        return not change.rejection

    def find(self, cls: type[Message] | None) -> list[Timeout]:
        types = None if cls is None else {n for each in family(cls) for n in each.__stored_names__}
        saga_id = self._instance.row.id
        stored = self._unit.store.timeouts.of_saga(saga_id, types) if self._any_stored else []
        rows = {row.id: row for row in stored} | self._changed
        found = [row for row in rows.values() if row and (types is None or row.type in types)]
        return [self._view(row) for row in sorted(found, key=lambda row: (row.due_at, row.id))]

    def apply(self, request: ChangeRequest) -> tuple[Change, TimeoutRow | None]:
        """Apply or reject a request. Returns what happened, and the timeout if it is pending."""
        row = self.get(request.timeout_id) if request.timeout_id else None
        if row is None or request.expected_version not in (None, row.version):
            reason = "TimeoutNotFound" if row is None else "VersionMismatch"
            change = rejection(self._instance.change("rejected"), request, reason)
            change.message_id = self._cause()
            self._pending.append((change, None))
        elif request.change == "Cancel":
            self._note("cancelled", row, None, request)
            row = None
        else:
            row = self._move(row, request)
        return self._pending[-1][0], row

    def get(self, timeout_id: str) -> TimeoutRow | None:
        if timeout_id in self._changed:
            return self._changed[timeout_id]
        row = self._unit.stored_timeout(timeout_id) if self._any_stored else None
        return row if row and row.saga_id == self._instance.row.id else None

    def fire(self, row: TimeoutRow) -> None:
        """Remove the timeout before its handler runs, which may then request its name again."""
        self._note("triggered", row, None)

    def keep_changes(self) -> None:
        pending, self._pending = self._pending, []
        saga = self._instance.row
        for change, row in pending:
            if change.timeout_id and change.event != "rejected":
                self._unit.set_timeout(change.timeout_id, row)
                if step := 1 if change.event == "requested" else -1 if row is None else 0:
                    saga.timeout_count += step
                    self._instance.changed = True
            self._unit.record(change, report=True)

    def end(self) -> bool:
        """End them all with the saga. Returns whether it had any when this message came."""
        saga = self._instance.row
        had_any = saga.timeout_count > 0
        self._pending = [entry for entry in self._pending if entry[0].event == "triggered"]
        self.keep_changes()
        if saga.timeout_count:
            self._unit.end_timeouts(saga.id)
        saga.timeout_count, self._any_stored, self._changed = 0, False, {}
        return had_any

    def _move(self, old: TimeoutRow, request: ChangeRequest) -> TimeoutRow:
        row = replace(old, version=old.version + 1, trigger_id=new_id(), status="waiting")
        if request.payload is not None:
            row.type = request.type or row.type
            row.payload, row.content_type = request.payload, request.content_type
        if request.due is not None and request.operation_id is not None:
            # An operator's time is kept as given, even where tests shorten timeouts.
            row.due_at = resolve(request.due, self._unit.now)
        elif request.due is not None:
            row.due_at = self._unit.runtime.settings.due(row.type, request.due, self._unit.now)
        self._note("rescheduled", row, row, request)
        return row

    def _note(
        self,
        event: Event,
        row: TimeoutRow,
        after: TimeoutRow | None,
        request: ChangeRequest | None = None,
    ) -> None:
        change = self._instance.change(
            event,
            type=row.type,
            message_id=self._cause(),
            timeout_id=row.id,
            version=row.version,
            trigger_id=row.trigger_id,
            due_at=row.due_at,
            **_who(request),
        )
        if after is not None:
            change.payload, change.content_type = row.payload, row.content_type
        self._changed[row.id] = after
        self._pending.append((change, after))

    def _cause(self) -> str | None:
        handling = self._unit.runtime.handling()
        return handling.row.message_id if handling else None

    def _named(self, name: str) -> TimeoutRow | None:
        if name not in self._names and self._any_stored:
            stored = self._unit.store.timeouts.named(self._instance.row.id, name)
            if stored is not None:
                self._unit.remember([stored])
                self._names[name] = stored.id
        return self.get(self._names[name]) if name in self._names else None

    def _target(self, timeout: object, name: str | None) -> str | None:
        if (timeout is None) == (name is None):
            raise InvalidArgument("Say which timeout: give a Timeout or its id, or else name=.")
        if name is None:
            return timeout_id(timeout)
        row = self._named(check_name("A timeout's name", name))
        return row.id if row else self._names.get(name)

    def _capture(self, message: Message) -> tuple[str, bytes, Message]:
        check_message(message)
        self._instance.definition.check_timeout(message)
        payload, copy = codec.capture(message, self._unit.runtime.settings.max_bytes)
        return stored_name(type(message)), payload, copy

    def _view(self, row: TimeoutRow, message: Message | None = None) -> Timeout:
        return view(row, self._unit.now, self._instance.definition, message)


def check_reschedule(due: When | None, message: object) -> None:
    if due is None and message is None:
        raise InvalidArgument("There is nothing to change: give at=, delay= or message=.")


def rejection(blank: Change, request: ChangeRequest, reason: str) -> Change:
    return replace(
        blank,
        timeout_id=request.timeout_id,
        due_at=None if request.due is None else resolve(request.due, blank.at),
        requested_change=request.change,
        rejection=reason,
        **_who(request),
    )


def _who(request: ChangeRequest | None) -> dict[str, Any]:
    if request is None:
        return {}
    return {"operation_id": request.operation_id, "actor": request.actor, "reason": request.reason}
