"""A saga's calls: starting and withdrawing them, and the next step of undoing them."""

from datetime import timedelta
from typing import Any

from celery_sagas.api.calls import CallOptions
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.scopes import ReplyTo, Signature
from celery_sagas.core import lanes, reports
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import (
    BarJob,
    DeleteCall,
    DropDeadline,
    EndJob,
    Moot,
    Post,
    Revive,
    SaveCall,
)
from celery_sagas.core.rows import Address, CallRow, but
from celery_sagas.core.sender import Sender, is_child

_UNPLACED = ("delayed", "waiting")


class SagaCalls:
    """The calls of one locked saga."""

    def __init__(self, draft: Draft, address: Address) -> None:
        self._draft = draft
        self._address = address

    def start(
        self, sender: Sender, target: Signature | Message, options: CallOptions, **handlers: Any
    ) -> str:
        """``handlers`` names what takes its outcome, under "on_success" and "on_failure"."""
        meta = {"timeout": options.timeout and options.timeout.total_seconds(), **handlers}
        meta |= sender.place(options.limit, options.share)
        captured = sender.capture_called(target)
        undo = None if options.undo is None else sender.capture_called(options.undo)
        if options.if_unknown != "ignore":
            meta["if_unknown"] = options.if_unknown
        takes_result = undo and not (is_child(undo) or self._draft.setup.tasks.is_immutable(undo))
        if options.if_unknown == "undo" and takes_result:
            raise InvalidArgument(
                'With if_unknown="undo" there may be no result to give the undo. Make it '
                "immutable, and give it what it needs: refund.si(order)."
            )
        saga_id, headers = self._draft.sagas[self._address].id, sender.headers(None)
        return self.run(CallRow(new_id(), saga_id, "running", 0, captured, undo, meta, headers))

    def run(self, call: CallRow) -> str:
        return self._post(but(call, status="running"), call.signature, None)

    def undo(self, call: CallRow) -> None:
        assert call.undo is not None
        self._post(but(call, status="undoing"), call.undo, call.result)

    def resend(self, call: CallRow) -> None:
        """Send the message that starts a child again. Its endpoint drops a second copy."""
        self._sender(call).post_called(captured_of(call), call.headers, self.address_of(call), {})

    def save(self, call: CallRow, **changes: Any) -> None:
        self._draft.add(SaveCall(self._address, but(call, **changes)))

    def delete(self, call: CallRow) -> None:
        self._draft.add(DeleteCall(call))

    def having(self, *statuses: str, most: int | None = None) -> list[CallRow]:
        saga = self._draft.sagas[self._address]
        return self._draft.calls_of(saga.id, *statuses, most=most) if "calls" in saga.meta else []

    def next_position(self, call: CallRow) -> int:
        newest = self._draft.calls_of(call.saga_id, "succeeded", most=1)
        return newest[0].position + 1 if newest else 1

    def address_of(self, call: CallRow) -> ReplyTo:
        return {
            "endpoint": self._draft.setup.settings.endpoint,
            **self._address._asdict(),
            "saga_id": call.saga_id,
            "call": call.id,
            "attempt": call.attempt,
            "task": call.task,
            "task_id": call.task_id or call.id,
            "keep_result": not call.status.startswith("undo") and call.undo is not None,
        }

    # Giving calls up

    def cancel(self, call_id: str) -> bool:
        call = self._draft.find_call(self._draft.sagas[self._address].id, call_id)
        return call is not None and call.status == "running" and bool(self.withdraw([call]))

    def withdraw(self, calls: list[CallRow]) -> set[str]:
        """Delete those that still wait for a place. Returns their ids."""
        limited = {call.job_id: call for call in calls if call.job_id and "limit" in call.meta}
        waiting = [limited[job.id] for job in self._draft.lock_jobs(limited, _UNPLACED)]
        for call in waiting:
            self._draft.add(EndJob(str(call.job_id)))
            self.drop_deadline(call)
            self.delete(call)
        return {call.id for call in waiting}

    def time_out(self, call: CallRow) -> bool:
        """Take back its place in its limit. Returns whether it may have started."""
        if not (call.job_id and "limit" in call.meta):
            return True
        if self._draft.lock_jobs([call.job_id], _UNPLACED):
            self._draft.add(EndJob(call.job_id))
            return False
        if not is_child(captured_of(call)):
            self._draft.add(BarJob(call.job_id))
        return True

    def drop_deadline(self, call: CallRow, *, failed: bool = False) -> None:
        if call.meta["timeout"] is not None:
            self._draft.add(DropDeadline(_deadline_id(call), failed))

    def abort_child(self, call: CallRow) -> bool:
        """Returns whether it has a child, which is then bound to report."""
        if (child := call.meta.get("child")) is None:
            return False
        here = self._draft.setup.settings.endpoint
        self._draft.add(reports.addressed(reports.control(child, reports.ABORT, {}), child, here))
        return True

    def disown(self, call: CallRow) -> None:
        """Nothing waits for it any more. A task runs on, and a child is aborted."""
        if call.status == "running" and is_child(call.signature):
            self.save(call, meta=call.meta | {"disowned": True})
            self.abort_child(call)

    # Aborting

    def begin_abort(self) -> None:
        running = self.having("running")
        withdrawn = self.withdraw(running)
        for call in running:
            if call.id not in withdrawn:
                self.abort_child(call)
        # A workflow's code is told no more outcomes, so those that it failed on can now pass.
        awaited = {call.id for call in running if "wait" in call.meta}
        for row in self._draft.reader.lock_failed(self._address) if awaited else ():
            if row.meta.get("call") in awaited and row.seq not in self._draft.settled:
                self._draft.add(Revive(row))
        for call in self._doubtful():
            if self.abort_child(call):
                self.save(call, status="running")

    def undo_next(self) -> bool:
        """Returns False when nothing is left to wait for or to undo."""
        if any(self.having(each, most=1) for each in ("running", "undoing", "undo_parked")):
            return True
        doubtful = [call for call in self._doubtful() if "if_unknown" in call.meta]
        candidates = [*self.having("succeeded", most=1), *doubtful]
        if call := max(candidates, key=lambda each: each.position, default=None):
            (self.undo if call.status == "succeeded" else self._take_precaution)(call)
        return call is not None

    def drop_precaution(self, call: CallRow) -> None:
        """Its outcome is known now, so no operator need decide whether to undo it."""
        twin_id = call.meta.get("precaution")
        twin = twin_id and self._draft.find_call(call.saga_id, twin_id)
        if twin and twin.meta["if_unknown"] == "park" and twin.attempt == 1:
            self._draft.add(Moot(twin.id))
            self.delete(twin)

    def _doubtful(self) -> list[CallRow]:
        """Calls that were given up, though they may have had their effect."""
        if "doubts" not in self._draft.sagas[self._address].meta:
            return []
        return [call for call in self.having("silent", "parked") if "unknown" in call.meta]

    def _take_precaution(self, call: CallRow) -> None:
        """The undo is a call of its own, so that a late success is still undone after it."""
        if call.job_id:
            running = self._draft.reader.is_running(call.job_id)
            self._draft.add(BarJob(call.job_id))
            if running:
                self.save(call, status="running")
                return
        twin = but(call, id=new_id(), attempt=0, result=b"null", status="undoing", task_id=None)
        twin.meta = without(call.meta, "unknown", "child")
        self.save(call, meta=without(call.meta, "if_unknown") | {"precaution": twin.id})
        if call.meta["if_unknown"] == "undo":
            self.undo(twin)
            return
        assert twin.undo is not None
        twin.attempt, twin.job_id, twin.since = 1, None, self._draft.now
        twin.task = self._sender(call).name_of(twin.undo)
        self.save(twin)
        problem = (
            f"It was not run, since it is not known whether {call.task} {call.id} had its effect "
            '(if_unknown="park").'
        )
        self._draft.add(reports.failure(self.address_of(twin), problem))

    # Publishing

    def _sender(self, call: CallRow) -> Sender:
        origin = {**self._address._asdict(), "saga_id": call.saga_id}
        return Sender(self._draft.setup, self._draft.add, {}, origin)

    def _post(self, call: CallRow, captured: bytes, argument: bytes | None) -> str:
        sender = self._sender(call)
        call.attempt, call.abandoned_at, call.since = call.attempt + 1, None, self._draft.now
        call.meta = without(call.meta, "unknown", "child")
        call.saga_type, call.key = self._address
        call.task, call.task_id = sender.name_of(captured), None if call.attempt == 1 else new_id()
        place: dict[str, str] = {
            name: call.meta[name] for name in ("limit", "share") if name in call.meta
        }
        task_id, call.job_id = sender.post_called(
            captured, call.headers, self.address_of(call), place, argument
        )
        call.task_id = None if task_id == call.id else task_id
        if call.meta["timeout"] is not None:
            self._set_deadline(call)
        self.save(call)
        return task_id

    def _set_deadline(self, call: CallRow) -> None:
        """An undo has one too, or its loss would leave the abort waiting for ever."""
        seconds = call.meta["timeout"]
        error = f"The task gave no outcome within {seconds:g} s."
        row = reports.deadline(self.address_of(call), error)
        # By the hash, its outcome finds it among all the saga's other deadlines.
        row.message_id, row.key_hash = _deadline_id(call), lanes.hash_of(_deadline_id(call))
        self._draft.add(Post(row, timedelta(seconds=seconds)))


def captured_of(call: CallRow) -> bytes:
    """What it is running now: its task or its undo."""
    return call.undo if call.undo and call.status.startswith("undo") else call.signature


def without(meta: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in meta.items() if name not in names}


def _deadline_id(call: CallRow) -> str:
    return f"{call.id}.{call.attempt}"
