"""A saga's calls: starting them, running them again and stopping them."""

from collections.abc import Container
from dataclasses import replace
from datetime import timedelta
from typing import Any

from celery_sagas.api.addresses import ReportTo, holder_for
from celery_sagas.api.calls import CallOptions, stored_policy
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.scopes import Signature
from celery_sagas.api.times import NEVER
from celery_sagas.calls.descendants import abort_children, abort_workflows_in
from celery_sagas.calls.overruled import has_unseen_success
from celery_sagas.engine import lanes, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import CancelJob, DeleteCall, DropDeadline, EndJob, Post, SaveCall
from celery_sagas.engine.meta import CallMeta
from celery_sagas.engine.rows import (
    ENDED,
    PLACED,
    UNPLACED,
    Address,
    CallRow,
    SagaRow,
    TaskRow,
    but,
)
from celery_sagas.engine.sender import Sender, is_child
from celery_sagas.tasks.queues import may_have_had_effect


class SagaCalls:
    """The calls of one locked saga."""

    def __init__(self, draft: Draft, address: Address) -> None:
        self._draft = draft
        self._address = address

    @property
    def _saga(self) -> SagaRow:
        return self._draft.sagas[self._address]

    def start(
        self,
        sender: Sender,
        target: Signature | Message,
        options: CallOptions,
        task_id: str | None = None,
        *,
        on_success: str | None = None,
        on_failure: str | None = None,
        wait: tuple[int, int] | None = None,
        is_clean_up: bool = False,
    ) -> str:
        meta = CallMeta(
            timeout=None if options.timeout is None else options.timeout.total_seconds(),
            retry=None if options.retry is None else stored_policy(options.retry),
            raises=tuple([each.__module__, each.__qualname__] for each in options.raises),
            if_unknown=options.if_unknown,
            is_inline=options.is_inline,
            on_success=on_success,
            on_failure=on_failure,
            wait=wait,
            is_clean_up=is_clean_up,
            **sender.place(options.limit, options.share),
        )
        captured = sender.capture_called(target)
        undo = None if options.undo is None else sender.capture_called(options.undo, is_undo=True)
        if is_child(captured) and (options.retry or options.raises):
            raise InvalidArgument(
                "retry= and raises= are for a task, and this call starts a child saga. Give them "
                "to the calls that the child makes."
            )
        if is_child(captured) and options.is_inline:
            raise InvalidArgument(
                "inline= is for a task, and this call starts a child saga, which needs no trip "
                "through the broker. Give it to the calls that the child makes."
            )
        if options.if_unknown == "undo" and undo and self.takes_result(undo):
            raise InvalidArgument(
                'With if_unknown="undo" there may be no result to give the undo. Make it '
                "immutable, and give it what it needs: refund.si(order)."
            )
        if self._saga.meta.calls_made:
            self._count(sender.name_of(captured))
        content = captured, undo, meta, sender.headers(None)
        return self.run(CallRow(new_id(), self._saga.id, "running", 0, *content), task_id)

    def run(self, call: CallRow, task_id: str | None = None) -> str:
        """Publish the call's task.

        If an earlier run may have succeeded, or may yet, that success will be ignored. So the task
        starts out in doubt, and keeps its id unless workers would drop it for having that id.
        """
        is_first = call.attempt == 0 and task_id is None
        call = self.bar_unless_started(call)
        ended = self._draft.lock_jobs([call.job_id], ENDED) if call.job_id else []
        has_returned = has_unseen_success(self._draft, call)
        earlier = None if is_first else self._cancel_earlier(call, task_id)
        if (earlier or has_returned or call.meta.is_unknown) and not is_child(call.signature):
            call = but(call, meta=replace(call.meta, is_unknown=True))
            if not any(job.not_before == NEVER for job in ended):
                task_id = task_id or (earlier.message_id if earlier else call.task_id or call.id)
        return self._post(but(call, status="running"), call.signature, None, task_id, earlier)

    def run_again(self, call: CallRow, *, may_have_succeeded: bool) -> None:
        """Run a workflow's failed call again. A child that is still live is waited for instead."""
        if may_have_succeeded and call.child:
            self._set_deadline(call)
            return
        is_unknown = may_have_succeeded and not is_child(call.signature)
        call = self.bar_unless_started(call)
        if call.job_id:
            self._draft.add(CancelJob(call.job_id))
        self.drop_deadline(call)
        self.run(but(call, meta=replace(call.meta, is_unknown=True)) if is_unknown else call)

    def takes_result(self, undo: bytes) -> bool:
        return not (is_child(undo) or self._draft.setup.tasks.is_immutable(undo))

    def undo(self, call: CallRow) -> None:
        assert call.undo is not None
        earlier = self._cancel_earlier(call, None) if call.status.startswith("undo") else None
        task_id = earlier.message_id if earlier else None
        self._post(but(call, status="undoing"), call.undo, call.result, task_id, earlier)

    def resend(self, call: CallRow) -> None:
        """Send the message that starts a child again. Its endpoint drops a second copy."""
        headers = self._headers(call)
        self._sender(call).post_called(captured_of(call), headers, self.address_of(call), {})

    def save(self, call: CallRow, **changes: Any) -> None:
        self._draft.add(SaveCall(self._address, but(call, **changes)))

    def delete(self, call: CallRow) -> None:
        self._draft.add(DeleteCall(call))

    def having(self, *statuses: str, most: int | None = None) -> list[CallRow]:
        saga = self._saga
        return self._draft.calls_of(saga.id, *statuses, most=most) if saga.meta.has_calls else []

    def next_position(self, call: CallRow) -> int:
        newest = self._draft.calls_of(call.saga_id, "succeeded", most=1)
        return newest[0].position + 1 if newest else 1

    def address_of(self, call: CallRow) -> ReportTo:
        is_undo = call.status.startswith("undo")
        address: ReportTo = {
            "endpoint": self._draft.setup.settings.endpoint,
            "saga_type": self._address.saga_type,
            "key": self._address.key,
            "saga_id": call.saga_id,
            "call": call.id,
            "attempt": call.attempt,
            "task": call.task,
            "task_id": call.task_id or call.id,
            "keep_result": not is_undo and call.undo is not None,
        }
        if call.meta.retry and not is_undo:
            address["retry"] = call.meta.retry
        if call.meta.raises and not is_undo:
            address["raises"] = call.meta.raises
        return address

    # Giving calls up

    def cancel(self, call_id: str) -> bool:
        """Cancel a call. Returns True if it had not started; otherwise an outcome is to come."""
        call = self._draft.find_call(self._saga.id, call_id)
        if call is None or call.status != "running" or call.job_id is None:
            return False
        if is_child(call.signature):
            return bool(self.withdraw([call]))
        for job in self._draft.lock_jobs([call.job_id], (*UNPLACED, *PLACED)):
            is_running = self._draft.reader.is_running(job.id)
            is_unknown = may_have_had_effect(self._draft, job)
            if not (is_running or job.started_at or job.failures or is_unknown):
                self.stop([call])
                return True
            abort_workflows_in(self._draft, job)
            self._draft.add(CancelJob(job.id))
            if not is_running:
                address = self.address_of(call)
                self._draft.add(reports.failure(address, reports.STOPPED, unknown=is_unknown))
        return False

    def withdraw(self, calls: list[CallRow]) -> set[str]:
        """Delete the calls that still wait for a place in their limit. Returns their ids."""
        limited = {call.job_id: call for call in calls if call.job_id and call.meta.limit}
        jobs = self._draft.lock_jobs(limited, UNPLACED)
        waiting = [limited[job.id] for job in jobs if not (job.is_in_doubt or job.path)]
        for call in waiting:
            self._draft.add(EndJob(str(call.job_id)))
            self.drop_deadline(call)
            self.delete(call)
        return {call.id for call in waiting}

    def stop(self, calls: list[CallRow], ended: Container[str | None] = ()) -> None:
        """Stop calls that no code waits for: a child is aborted, and a task does not start.

        A call stays "running" while an outcome is bound to come, as it is for those that ``ended``.
        """
        abort_children(self._draft, self._address, calls, (e.job_id for e in calls if e.job_id))
        withdrawn = self.withdraw(calls)
        for call in calls:
            if call.id in withdrawn:
                continue
            call = but(call, meta=replace(call.meta, is_disowned=True))
            if not is_child(call.signature) and call.id not in ended and call.job_id:
                for job in self._draft.lock_jobs([call.job_id], (*UNPLACED, *PLACED)):
                    call = self._bar(call, job)
            if call.status == "running" or call.undo is not None:
                self.save(call)
            else:
                self.delete(call)

    def cancel_given_up(self) -> None:
        """Cancel the tasks of calls that no longer wait for them, as after a time-out."""
        if not self._saga.meta.has_calls:
            return
        if jobs := self._jobs():
            awaited = {call.job_id for call in self.having("running", "undoing", "undo_parked")}
            self._draft.extend(CancelJob(job.id) for job in jobs if job.id not in awaited)

    def _cancel_earlier(self, call: CallRow, task_id: str | None) -> TaskRow | None:
        """Cancel what is left of a call's earlier runs. Returns the one that is still running."""
        earlier = [
            e for e in self._jobs(call.saga_id) if e.call_id == call.id or e.message_id == task_id
        ]
        self._draft.extend(CancelJob(job.id) for job in earlier)
        return next((job for job in earlier if self._draft.reader.is_running(job.id)), None)

    def _jobs(self, saga_id: str | None = None) -> list[TaskRow]:
        """Return the unfinished tasks that the saga has called, even if their calls are gone."""
        jobs, wanted = self._draft.reader.jobs_of_calls(self._address), saga_id or self._saga.id
        return [job for job in jobs if (to := job.meta.report_to) and to["saga_id"] == wanted]

    def _bar(self, call: CallRow, job: TaskRow) -> CallRow:
        """Cancel the call's job, and return the call, as given up unless its task is running.

        If the job still waits for an earlier run to stop, the call goes back to that run.
        A worker that takes no lease may yet report a call that was given up.
        """
        is_running = self._draft.reader.is_running(job.id)
        self._draft.add(CancelJob(job.id))
        if is_running:
            return call
        self.drop_deadline(call)
        after = job.meta.report_to.get("after") if job.meta.report_to else None
        for earlier in self._draft.reader.lock_jobs([after]) if after else ():
            to = earlier.meta.report_to
            if to and to["call"] == call.id and self._draft.reader.is_running(earlier.id):
                return but(call, attempt=to["attempt"], job_id=earlier.id)
        call = but(call, status="given_up")
        return self.as_unknown(call) if may_have_had_effect(self._draft, job) else call

    def bar_unless_started(self, call: CallRow) -> CallRow:
        """Cancel the task of a call that timed out, if that shows that it has had no effect."""
        if call.meta.has_succeeded or not (call.meta.is_unknown and self._is_harmless(call)):
            return call
        self._draft.add(CancelJob(str(call.job_id)))
        self.save(call := but(call, meta=replace(call.meta, is_unknown=False)))
        return call

    def _is_harmless(self, call: CallRow) -> bool:
        """Whether its task is still to start, and no earlier run of it may have had its effect."""
        draft, ids = self._draft, [call.job_id] if call.job_id else []
        return not is_child(call.signature) and any(
            not (draft.reader.is_running(job.id) or may_have_had_effect(draft, job))
            for job in draft.lock_jobs(ids, (*UNPLACED, *PLACED))
        )

    def is_unstarted(self, call: CallRow) -> bool:
        """Whether its child, or its task's next run, is still to start."""
        if is_child(call.signature):
            return call.child is None
        jobs = self._draft.lock_jobs([call.job_id] if call.job_id else [], (*UNPLACED, *PLACED))
        return any(not self._draft.reader.is_running(job.id) for job in jobs)

    def as_unknown(self, call: CallRow) -> CallRow:
        """Return the call, marked as one that may have had its effect."""
        position = self.next_position(call) if call.meta.if_unknown != "ignore" else 0
        return but(call, meta=replace(call.meta, is_unknown=True), position=position)

    def time_out(self, call: CallRow) -> bool:
        """Take back a timed-out call's place in its limit, or its next attempt.

        Returns whether the task may have had its effect.
        """
        if not (call.job_id and (call.meta.limit or call.meta.retry)):
            return True
        for job in self._draft.lock_jobs([call.job_id], UNPLACED):
            self._draft.add(CancelJob(job.id))
            return job.is_in_doubt or job.path != ""
        if call.meta.limit and not is_child(captured_of(call)):
            is_harmless = call.status == "running" and self._is_harmless(call)
            self._draft.add(CancelJob(call.job_id))
            return not is_harmless
        return True

    def drop_deadline(self, call: CallRow, *, failed: bool = False) -> None:
        if call.meta.timeout is not None:
            self._draft.add(DropDeadline(deadline_id(call), failed))

    def abort_child(self, call: CallRow) -> bool:
        """Abort the call's child. Returns whether there is one, which is then bound to report."""
        abort_children(self._draft, self._address, [call])
        return call.child is not None

    # Publishing

    def _sender(self, call: CallRow) -> Sender:
        origin = self._address.instance(call.saga_id)
        return Sender(self._draft.setup, self._draft.add, {}, origin)

    def _headers(self, call: CallRow) -> dict[str, str]:
        if call.status.startswith("undo"):
            return self._sender(call).undo_headers(call.signature, call.headers)
        return call.headers

    def _count(self, task: str) -> None:
        """Count a call of the task, so that an abandoned call's undo can tell it was repeated."""
        meta = self._saga.meta
        if task in meta.calls_made:
            counts = {**meta.calls_made, task: meta.calls_made[task] + 1}
            self._draft.set_meta(self._address, replace(meta, calls_made=counts))

    def _post(
        self,
        call: CallRow,
        captured: bytes,
        argument: bytes | None,
        task_id: str | None,
        earlier: TaskRow | None,
    ) -> str:
        sender = self._sender(call)
        follows_unknown = call.status == "running" and call.meta.is_unknown
        call.attempt, call.abandoned_at, call.since = call.attempt + 1, None, self._draft.now
        meta = replace(call.meta, is_unknown=False, has_succeeded=False, error=None)
        call.meta = replace(meta, is_overruled=False, has_late_success=False, late_undo=None)
        call.child = None
        call.saga_type, call.key = self._address
        call.task = sender.name_of(captured)
        call.task_id = task_id or (None if call.attempt == 1 else new_id())
        address = self.address_of(call)
        if earlier:
            address["after"] = earlier.id
        task_id, call.job_id = sender.post_called(
            *(captured, self._headers(call), address, call.meta.place, argument),
            is_in_doubt=follows_unknown,
            is_inline=call.meta.is_inline and call.status == "running" and not earlier,
            holder=self._holder(call),
        )
        call.task_id = None if task_id == call.id else task_id
        self._set_deadline(call)
        self.save(call)
        return task_id

    def _holder(self, call: CallRow) -> str | None:
        """Return the job that holds a place for the call's saga, or for its nearest ancestor."""
        meta, parent = self._saga.meta, self._saga.meta.parent
        if self._saga.id != call.saga_id:
            return None
        is_here = parent and parent["endpoint"] == self._draft.setup.settings.endpoint
        return holder_for(parent) if parent and is_here else meta.job or meta.holder

    def _set_deadline(self, call: CallRow) -> None:
        """Post the call's deadline. An undo has one too, or losing it would stall the abort."""
        if (seconds := call.meta.timeout) is None:
            return
        error = f"The task gave no outcome within {seconds:g} s."
        row = reports.deadline(self.address_of(call), error)
        # By the hash, its outcome finds it among all the saga's other deadlines.
        row.message_id, row.key_hash = deadline_id(call), lanes.hash_of(deadline_id(call))
        self._draft.add(Post(row, timedelta(seconds=seconds)))


def captured_of(call: CallRow) -> bytes:
    """Return the signature that the call is running now: its task or its undo."""
    return call.undo if call.undo and call.status.startswith("undo") else call.signature


def deadline_id(call: CallRow) -> str:
    """Return the id of the message that times out the call's present attempt."""
    return f"{call.id}.{call.attempt}"
