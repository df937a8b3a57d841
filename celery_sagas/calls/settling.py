"""An operator's retrying, resolving or failing of calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message, TaskSucceeded
from celery_sagas.calls.calling import SagaCalls, captured_of
from celery_sagas.calls.descendants import abort_workflows_in
from celery_sagas.calls.models import Call
from celery_sagas.calls.overruled import why_not_again, why_not_replaced
from celery_sagas.calls.search import outcomes_of
from celery_sagas.engine import journal, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import CancelJob, Finish, Post
from celery_sagas.engine.rows import UNPLACED, Address, CallRow, Cause, StoredMessage
from celery_sagas.engine.sender import is_child
from celery_sagas.messages import failures
from celery_sagas.operations.payloads import exactly
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.jobs import Job
from celery_sagas.tasks.statements import TaskRows


class LockedCalls:
    """Locks the sagas of some calls, so that each can be changed in one transaction."""

    def __init__(
        self, runtime: Runtime, draft: Draft, store: Store, seen: Sequence[Call], cause: Cause
    ) -> None:
        self.runtime, self.draft, self.store, self.cause = runtime, draft, store, cause
        owned = [e for e in seen if e.saga_id and e.saga_type is not None and e.key is not None]
        draft.lock(Address(str(each.saga_type), str(each.key)) for each in owned)
        found = (draft.find_call(str(each.saga_id), each.id) for each in owned)
        self._calls = {call.id: call for call in found if call}
        self.outcomes = outcomes_of(store.sql, list(self._calls.values()), draft.now)
        self._awaited: dict[Address, Mapping[int, Any]] = {}

    def settler_for(self, seen: Call) -> "Settler | None":
        """Return what changes one of the calls, or None if that call is gone."""
        call = self._calls.get(seen.id)
        return Settler(self, seen, call) if call or seen.saga_id is None else None

    def success_class(self, call: CallRow, address: Address) -> type[Message]:
        """Return what its saga reads a success as. Any result fits if this code cannot tell."""
        saga, meta = self.draft.sagas[address], call.meta
        definition = self.runtime.registry.saga(address.saga_type)
        is_awaited = call.status in ("running", "parked") and not meta.is_disowned
        if not (definition and is_awaited and meta.on_success and saga.runs_code(call.saga_id)):
            return TaskSucceeded
        if meta.wait is None:
            try:
                return definition.outcome_handler("on_success", meta.on_success)[1]
            except InvalidArgument:
                return TaskSucceeded
        if address not in self._awaited:
            self._awaited[address] = self.runtime.awaited_results(
                self.runtime.registry, self.store, saga
            )
        cls: Any = TaskSucceeded.__class_getitem__(self._awaited[address].get(meta.wait[1], Any))
        return cls  # type: ignore[no-any-return]


class Settler:
    """An operator's change to one call, whose saga is locked. A plain task has no ``call``."""

    def __init__(self, locked: LockedCalls, seen: Call, call: CallRow | None) -> None:
        draft, store, self._locked = locked.draft, locked.store, locked
        self._draft, self._store, self._seen, self._call = draft, store, seen, call
        self._cause = locked.cause._replace(type=seen.task, message_id=seen.id)
        self._address = Address(str(seen.saga_type), str(seen.key))
        self._calls = SagaCalls(draft, self._address)
        job_id = call.job_id if call else seen.id
        self._job = next(iter(TaskRows(store.sql).lock([job_id] if job_id else [])), None)
        # Its outcomes that are in the failed list.
        self._failed: list[StoredMessage] = [
            row
            for row in (store.failed.of_saga(self._address) if call else ())
            if call and row.call_id == call.id
        ]

    def retry(self) -> None:
        call, job = self._call, self._job
        self._refuse_if_settled()
        if call and call.status == "given_up":
            raise self._refusal("was given up by its saga")
        if call and (why := why_not_again(self._draft, call)):
            raise self._refusal(f"is not retried, since {why}")
        if job and job.state == "waiting":
            raise self._refusal("still waits until its limit has room")
        if job and job.state in UNPLACED and not (job.was_published or job.started_at):
            raise self._refusal("still waits for its time")
        if job and self._store.is_running(job.id):
            raise self._refusal("is running. If its worker dies, it runs again by itself")
        if (
            call
            and call.status in ("running", "undoing")
            and is_child(captured_of(call))
            and not self._has_failed()
        ):
            self._retry_child(call)
        elif job and job.state == "scheduled" and not self._failed:
            Job(self._draft, self._store, job).retry_now()
        elif job and not job.has_ended and job.kind == "task" and not self._failed:
            Job(self._draft, self._store, job).publish_again()
        elif call is None:
            raise self._refusal("has ended")
        else:
            self._close()
            self._calls.drop_deadline(call)
            (self._calls.undo if call.status.startswith("undo") else self._calls.run)(call)
        self._note("call retried")

    def _retry_child(self, call: CallRow) -> None:
        """Resend a child's start as the same attempt, since the first copy may yet start it."""
        if call.child:
            raise self._refusal("has a live child saga. Look at what that waits for")
        endpoint = codec.parse("The call", captured_of(call))["endpoint"]
        if endpoint == self._draft.setup.settings.endpoint:
            raise self._refusal(
                "has yet to start its child saga. Its message waits here, or is in the failed list"
            )
        if self._job is None:
            self._calls.resend(call)
        else:
            Job(self._draft, self._store, self._job).publish_again()

    def resolve(self, result: object) -> None:
        self._refuse_if_settled()
        call = self._call
        if call and (why := why_not_replaced(self._draft, call)):
            raise self._refusal(f"is not resolved, since {why}")
        cls = self._locked.success_class(call, self._address) if call else TaskSucceeded
        result = exactly(result, cls.model_fields["result"].annotation)
        given = reports.result_of(result, self._draft.setup.settings.max_bytes)
        if call is not None:
            try:
                codec.load(
                    cls, reports.given_result(self._calls.address_of(call), **given).row.body
                )
            except InvalidArgument as error:
                raise self._refusal(f"needs another result. {str(error).rstrip('.')}") from None
        self._tell(lambda address: reports.given_result(address, **given))
        if call and call.meta.is_overruled and call.status in ("running", "parked"):
            meta = replace(call.meta, is_overruled=False, has_late_success=False)
            self._calls.save(call, meta=meta)
        self._note("call resolved")

    def fail(self, error: str) -> None:
        self._refuse_if_settled()
        if self._call and self._call.status in ("parked", "undo_parked"):
            raise self._refusal("has failed already. Retry or discard it in the failed list")
        if self._has_failed():
            raise self._refusal("has failed already, and its failure is in the failed list")
        if (job := self._job) and not job.has_ended:
            if job.kind == "message" and self._call and (child := self._call.child):
                name = f"{child['saga_type']} {child['key']!r}"
                raise self._refusal(
                    f"has a running child that counts against a limit. Abort {name} instead"
                )
            abort_workflows_in(self._draft, job)
        self._tell(lambda address: reports.failure(address, error))
        if (call := self._call) and call.status == "running":
            self._calls.save(call, meta=replace(call.meta, is_overruled=True))
        self._note("call failed")

    def _has_failed(self) -> bool:
        """Whether the failed list has an outcome of the task itself, and not only its deadline."""
        return any(row.meta.outcome and not row.meta.outcome.is_deadline for row in self._failed)

    def _tell(self, outcome: Callable[[ReportTo], Post]) -> None:
        self._close()
        if self._call is not None:
            self._draft.add(outcome(self._calls.address_of(self._call)))
        elif (job := self._job) and job.state == "scheduled" and not job.first_published_at:
            # It leaves the schedules, whose history must say who took it out.
            now = self._draft.now
            self._draft.add(journal.of_schedule("cancelled", job, now, None, self._cause, new_id()))

    def _close(self) -> None:
        call, job = self._call, self._job
        awaited = call is not None and call.status in ("running", "undoing")
        if awaited and job and job.state in ("done", "failed") and not self._failed:
            raise self._refusal("has just ended, and its saga is about to be told")
        self._draft.extend(map(Finish, self._failed))
        failures.forget(self._draft, self._address, {row.message_id for row in self._failed})
        if job is not None:
            self._draft.add(CancelJob(job.id))

    def _refuse_if_settled(self) -> None:
        """Raise if the call has an outcome already, since only its first one counts."""
        call, job = self._call, self._job
        if call is None:
            if job is None or job.has_ended or job.is_cancelled:
                raise self._refusal("has ended, or an operator has already resolved or failed it")
            return
        if call.status == "succeeded":
            raise self._refusal("has succeeded")
        if (first := self._locked.outcomes.get(call.id)) and not first.failed_at:
            how = "succeeded" if first.type == "TaskSucceeded" else "failed"
            raise self._refusal(f"has {how} already, and its saga has yet to handle that")
        if any(row.type == "TaskSucceeded" for row in self._failed):
            raise self._refusal(
                "has succeeded. Retry its outcome in the failed list, with a corrected body if "
                "the result does not fit"
            )
        if call.status == "given_up" and not call.meta.is_unknown:
            how = "has failed" if call.meta.error else "was cancelled before it started"
            raise self._refusal(f"{how}, and its saga has gone on")

    def _refusal(self, why: str) -> InvalidArgument:
        return InvalidArgument(f"The call of {self._seen.task}, {self._seen.id}, {why}.")

    def _note(self, event: str) -> None:
        if self._call is not None:
            journal.note(self._draft, self._address, event, self._cause, saga_id=self._call.saga_id)
