"""A saga's called tasks: starting them, and undoing them when it aborts."""

from base64 import b64decode, b64encode
from datetime import timedelta
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.scopes import ReplyTo, Signature
from celery_sagas.core import lanes
from celery_sagas.core.decide import Attempt
from celery_sagas.core.effects import Complete, DeleteCall, Post, Record, SaveCall
from celery_sagas.core.rows import Address, CallRow, MessageRow, but
from celery_sagas.core.sender import Sender


class SagaCalls:
    def __init__(self, attempt: Attempt, address: Address) -> None:
        self._attempt = attempt
        self._draft = attempt.draft
        self._address = address

    def start(
        self,
        signature: Signature,
        handlers: dict[str, str],
        undo: Signature | None,
        timeout: timedelta | None,
    ) -> str:
        """``handlers`` names what takes its outcome, under "on_success" and "on_failure"."""
        if timeout is not None and timeout <= timedelta(0):
            raise InvalidArgument("timeout= must be more than zero. For no limit, leave it out.")
        meta = {"timeout": None if timeout is None else timeout.total_seconds(), **handlers}
        sender, saga_id = self._attempt.sender(), self._draft.sagas[self._address].id
        captured = sender.capture(signature, called=True)
        undoing = None if undo is None else sender.capture(undo, called=True)
        headers = sender.headers(None)
        return self.run(CallRow(new_id(), saga_id, "running", 0, captured, undoing, meta, headers))

    def run(self, call: CallRow) -> str:
        return self._post(but(call, status="running"), call.signature, None)

    def undo(self, call: CallRow) -> None:
        assert call.undo is not None
        self._post(but(call, status="undoing"), call.undo, call.result)

    def save(self, call: CallRow, **changes: Any) -> None:
        self._draft.add(SaveCall(self._address, but(call, **changes)))

    def delete(self, call: CallRow) -> None:
        self._draft.add(DeleteCall(call))

    def farewell(self, message: Message) -> dict[str, Any]:
        """The stored form of the message that an abort publishes when its undos are done."""
        sender = self._attempt.sender()
        names, body = sender.encode(message)
        return {
            "names": list(names),
            "body": b64encode(body).decode(),
            "headers": sender.headers(None),
            "wanted": bool(self._draft.setup.registry.receivers(type(message))),
        }

    def complete(self, *, report: bool) -> None:
        for call in self._calls("succeeded", "silent", "running"):
            if call.status == "running":
                # A failure that nothing handles still belongs in the failed list.
                self.save(call, abandoned_at=self._draft.now)
            else:
                self.delete(call)
        self._finish(report=report)

    def continue_abort(self) -> None:
        """Start the next undo, or end the saga, unless a task has yet to report."""
        draft, saga = self._draft, self._draft.sagas[self._address]
        if any(self._calls(each, most=1) for each in ("running", "undoing", "undo_parked")):
            return
        if newest := self._calls("succeeded", most=1):
            self.undo(newest[0])
            return
        # These were given up, but one that does succeed must still be undone.
        for call in self._calls("silent", "parked"):
            self.save(call, status="silent", abandoned_at=draft.now)
        if then := saga.meta.get("then"):
            origin = {"saga_type": saga.saga_type, "key": saga.key, "saga_id": saga.id}
            Sender(draft.setup, draft.add, {}, origin).publish_encoded(
                tuple(then["names"]), b64decode(then["body"]), then["wanted"], then["headers"]
            )
        self._finish(report=False)

    def _calls(self, *statuses: str, most: int | None = None) -> list[CallRow]:
        saga = self._draft.sagas[self._address]
        return self._draft.calls_of(saga.id, *statuses, most=most) if "calls" in saga.meta else []

    def _finish(self, *, report: bool) -> None:
        draft, address, row = self._draft, self._address, self._attempt.row
        change = draft.change("completed", address, type=row.type, message_id=row.message_id)
        draft.add(Record(change, report))
        draft.add(Complete(address, aborted=draft.sagas[address].status == "aborting"))

    def _post(self, call: CallRow, captured: bytes, argument: bytes | None) -> str:
        call.attempt, call.abandoned_at = call.attempt + 1, None
        setup = self._draft.setup
        report_to = {
            "endpoint": setup.settings.endpoint,
            "saga_type": self._address.saga_type,
            "key": self._address.key,
            "saga_id": call.saga_id,
            "call": call.id,
            "attempt": call.attempt,
            "task": setup.tasks.name(captured),
            "keep_result": call.status == "running" and call.undo is not None,
        }
        task_id = self._attempt.sender().post_task(
            captured, call.headers, report_to=report_to, argument=argument
        )
        if call.meta["timeout"] is not None:
            call.meta = call.meta | {"hashed": call.attempt}
            self._set_deadline(call, report_to, task_id)
        self.save(call)
        return task_id

    def _set_deadline(self, call: CallRow, report_to: ReplyTo, task_id: str) -> None:
        """An undo has one too, or its loss would leave the abort waiting, unseen, for ever."""
        seconds = call.meta["timeout"]
        error = f"The task gave no outcome within {seconds:g} s."
        body = {"task": report_to["task"], "task_id": task_id, "error": error, "timed_out": True}
        row = outcome_row(report_to, "TaskFailed", body)
        row.message_id, row.meta["deadline"] = deadline_id(call), True
        # So that its outcome finds it among all the saga's other deadlines.
        row.key_hash = lanes.hash_of(row.message_id)
        self._draft.add(Post(row, timedelta(seconds=seconds)))


def deadline_id(call: CallRow) -> str:
    return f"{call.id}.{call.attempt}"


def outcome_row(report_to: ReplyTo, type_name: str, body: dict[str, Any]) -> MessageRow:
    """The row that tells a saga how the call at that address ended."""
    return MessageRow(
        body["task_id"],
        "outcome",
        type_name,
        codec.plain_json(body),
        {},
        {"call": report_to["call"], "attempt": report_to["attempt"]},
        saga_type=report_to["saga_type"],
        key=report_to["key"],
        saga_id=report_to["saga_id"],
        routed=True,
    )
