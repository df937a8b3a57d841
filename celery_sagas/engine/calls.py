"""A saga's called tasks: starting them, and undoing them when it aborts."""

from __future__ import annotations

from base64 import b64decode, b64encode
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from celery_sagas.api import codec
from celery_sagas.api.context import Signature
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.core.rows import CallRow, MessageRow
from celery_sagas.engine.instance import Instance
from celery_sagas.engine.sender import Address, Sender

if TYPE_CHECKING:
    from celery_sagas.engine.handling import Handling


class SagaCalls:
    def __init__(self, handling: Handling, instance: Instance) -> None:
        self._handling = handling
        self._unit = handling.unit
        self._instance = instance
        self._rows = handling.unit.store.calls

    def start(
        self,
        signature: Signature,
        on_success: Any,
        on_failure: Any,
        undo: Signature | None,
        timeout: timedelta | None,
    ) -> str:
        if timeout is not None and timeout <= timedelta(0):
            raise InvalidArgument("timeout= must be more than zero. For no limit, leave it out.")
        meta: dict[str, Any] = {"timeout": None if timeout is None else timeout.total_seconds()}
        for option, method in (("on_success", on_success), ("on_failure", on_failure)):
            if method is not None:
                meta[option] = getattr(method, "__name__", method)
                self._instance.definition.outcome_handler(option, meta[option])
        sender = self._handling.sender()
        captured = sender.capture(signature, called=True)
        undoing = None if undo is None else sender.capture(undo, called=True)
        saga = self._instance.row
        saga.meta["calls"] = True
        call = CallRow(
            new_id(), saga.id, "running", 0, captured, undoing, meta, sender.headers(None)
        )
        return self.run(call)

    def run(self, call: CallRow) -> str:
        call.status = "running"
        return self._post(call, call.signature, None)

    def undo(self, call: CallRow) -> None:
        assert call.undo is not None
        call.status = "undoing"
        self._post(call, call.undo, call.result)

    def publish_when_undone(self, message: Message) -> None:
        sender = self._handling.sender()
        names, body = sender.encode(message)
        self._instance.row.meta["then"] = {
            "names": list(names),
            "body": b64encode(body).decode(),
            "headers": sender.headers(None),
            "wanted": bool(self._unit.runtime.registry.receivers(type(message))),
        }

    def complete(self, *, report: bool) -> None:
        saga = self._instance.row
        if saga.meta.get("calls"):
            self._rows.delete_of_saga(saga.id, ["succeeded", "silent"])
            # A failure that nothing handles still belongs in the failed list.
            self._rows.abandon(saga.id, ["running"], "running", self._unit.now)
        self._finish(report=report)

    def continue_abort(self) -> None:
        """Start the next undo, or end the saga, unless a task has yet to report."""
        saga = self._instance.row
        if saga.meta.get("calls"):
            if self._rows.newest(saga.id, "running", "undoing", "undo_parked"):
                return
            if call := self._rows.newest(saga.id, "succeeded"):
                self.undo(call)
                return
            # These were given up, but one that does succeed must still be undone.
            self._rows.abandon(saga.id, ["silent", "parked"], "silent", self._unit.now)
        if then := saga.meta.get("then"):
            sender = Sender(self._unit.runtime, self._unit.mail, cause={}, saga=saga)
            names, body = tuple(then["names"]), b64decode(then["body"])
            sender.publish_encoded(names, body, then["wanted"], headers=then["headers"])
        self._finish(report=False)

    def _finish(self, *, report: bool) -> None:
        self._instance.note("completed", self._handling.row, report=report)
        self._instance.complete()

    def _post(self, call: CallRow, captured: bytes, argument: bytes | None) -> str:
        call.attempt += 1
        call.abandoned_at = None
        saga = self._instance.row
        address = {
            "endpoint": self._unit.runtime.settings.endpoint,
            "saga_type": saga.saga_type,
            "key": saga.key,
            "saga_id": call.saga_id,
            "call": call.id,
            "attempt": call.attempt,
            "task": self._unit.runtime.tasks.name(captured),
            "keep_result": call.status == "running" and call.undo is not None,
        }
        task_id = self._handling.sender().post_task(
            captured, call.headers, report_to=address, argument=argument
        )
        self._rows.save(call)
        if call.meta["timeout"] is not None:
            self._set_deadline(call, address, task_id)
        return task_id

    def _set_deadline(self, call: CallRow, address: Address, task_id: str) -> None:
        """An undo has one too, or its loss would leave the abort waiting, unseen, for ever."""
        seconds = call.meta["timeout"]
        error = f"The task gave no outcome within {seconds:g} s."
        body = {"task": address["task"], "task_id": task_id, "error": error, "timed_out": True}
        row = outcome_row(address, "TaskFailed", body)
        row.message_id, row.meta["deadline"] = deadline_id(call), True
        self._unit.mail.add(row, timedelta(seconds=seconds))


def deadline_id(call: CallRow) -> str:
    return f"{call.id}.{call.attempt}"


def outcome_row(address: Address, type_name: str, body: dict[str, Any]) -> MessageRow:
    """The row that tells a saga how the call at that address ended."""
    return MessageRow(
        body["task_id"],
        "outcome",
        type_name,
        codec.plain_json(body),
        {},
        {"call": address["call"], "attempt": address["attempt"]},
        saga_type=address["saga_type"],
        key=address["key"],
        saga_id=address["saga_id"],
        routed=True,
    )
