"""How a saga ends: it completes, it aborts and undoes its calls, or an operator terminates it."""

from base64 import b64decode, b64encode
from dataclasses import replace
from typing import Any

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.message import Message
from celery_sagas.api.outcomes import RunOutcome
from celery_sagas.api.workflow import record_in
from celery_sagas.calls.undos import SagaUndos, is_awaited_clean_up
from celery_sagas.engine import asks, journal, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import (
    Abort,
    CancelJob,
    Complete,
    DropPages,
    EndJob,
    Log,
    Open,
    Post,
)
from celery_sagas.engine.meta import AbortMessage
from celery_sagas.engine.recovery import park_new
from celery_sagas.engine.rows import Address, Cause, SagaRow
from celery_sagas.engine.sender import Sender
from celery_sagas.lookups import indexing
from celery_sagas.messages import failures, format_2_mail, mailbox
from celery_sagas.steps import ended
from celery_sagas.timeouts.changes import SagaTimeouts


class SagaEnding:
    """Ends one locked saga.

    ``since`` is where the handler that asked for the ending began, in the draft's effects. The
    ending's event takes the place of what that handler logged.
    """

    def __init__(
        self, draft: Draft, address: Address, cause: Cause, since: int | None = None
    ) -> None:
        self._draft = draft
        self._address = address
        self._cause = cause
        self._since = len(draft.effects) if since is None else since
        self._calls = SagaUndos(draft, address)
        # Whether ``timeout_changing`` must be told, because the saga's timeouts end here.
        self._is_reported = False

    @property
    def _saga(self) -> SagaRow:
        return self._draft.sagas[self._address]

    def complete(self, result: dict[str, Any] | None) -> None:
        self._is_reported = self._wind_up()
        self._calls.leave_behind()
        if parent := self._saga.meta.parent:
            given = result or {"data": None, "shapes": None}
            self._tell_parent(parent, reports.given_result(parent, **given))
        self._finish("completed", RunOutcome(**result or {}))

    def abort(
        self,
        then: AbortMessage | None = None,
        whole_reason: str | None = None,
        *,
        from_outside: bool = False,
    ) -> None:
        """Begin an abort. If the saga is aborting already, its workflow's clean-up has ended."""
        before = self._saga
        if before.status == "aborting":
            self._set_meta(clean_up=None, abort_message=then)
            self.continue_abort()
            return
        self._is_reported = self._wind_up()
        self._draft.add(Abort(self._address, then, self._cause.reason, whole_reason))
        if before.is_stopped:
            self._draft.add(Open(self._address))
        if from_outside and (before.failed_at or record_in(before.state)):
            stage = None if before.failed_at else "due"
            self._set_meta(is_aborted_from_outside=True, clean_up=stage)
            if before.failed_at:
                format_2_mail.move_to_mailbox(self._draft, self._address)
                self._note_no_clean_up("The workflow had failed.")
        self._calls.begin_abort()
        self.continue_abort()
        if self._saga.status == "aborting":
            self._log("aborting")

    def give_up_clean_up(self, error: str, *, is_listed: bool) -> None:
        """Go on to the undos without the workflow's code, which has raised that error."""
        draft, (name, key) = self._draft, self._address
        SagaTimeouts(draft, self._address).end(len(draft.effects))
        self._release_outcomes_of_clean_up()
        self._set_meta(clean_up=None)
        format_2_mail.move_to_mailbox(draft, self._address)
        self._note_no_clean_up(journal.error_line(draft, name, error))
        if is_listed:
            saga = self._address.instance(self._saga.id)
            entry = reports.control(saga, reports.WORKFLOW_FAILED, {}).row
            advice = (
                "Its abort went on to the undos. Finish the clean-up by hand, and discard this."
            )
            park_new(draft, entry, f"The clean-up of {name} {key!r} failed. {advice}\n{error}")
        self._calls.begin_abort()
        self.continue_abort()

    def continue_abort(self) -> None:
        """Start the clean-up or the next undo, or end the saga, unless a task has yet to report."""
        if stage := self._saga.meta.clean_up:
            if stage == "due" and all(map(is_awaited_clean_up, self._calls.having("running"))):
                self._release_outcomes_of_clean_up()
                self._set_meta(clean_up="running")
                ours = self._address.instance(self._saga.id)
                self._draft.add(reports.control(ours, reports.CLEAN_UP, {}))
            return
        if self._calls.advance_undos():
            return
        draft, saga = self._draft, self._draft.sagas[self._address]
        # These were given up, but one that does succeed must still be undone.
        for call in self._calls.having("given_up", "parked"):
            self._calls.save(call, status="given_up", abandoned_at=draft.now)
        if then := saga.meta.abort_message:
            origin = self._address.instance(saga.id)
            Sender(draft.setup, draft.add, {}, origin).publish_encoded(
                tuple(then["names"]), b64decode(then["body"]), then["wanted"], then["headers"]
            )
        # A workflow's clean-up has saved its state, and so put its values back in the index.
        indexing.index(draft, self._address, None)
        self._fail_parent("was aborted", saga.meta.abort_reason)
        self._finish("aborted", RunOutcome(reason=saga.meta.journaled_reason))

    def terminate(self, *, is_stored: bool = True) -> None:
        """End it now. Nothing is undone, and none of its tasks starts any more.

        Without ``is_stored``, signals tell of it but its journal does not.
        """
        self._is_reported = self._wind_up()
        every = "running", "parked", "given_up", "succeeded", "undoing", "undo_parked"
        for call in self._calls.having(*every):
            if call.job_id and call.status != "succeeded":
                self._draft.add(CancelJob(call.job_id))
            self._calls.drop_deadline(call)
            self._calls.delete(call)
        self._calls.cancel_given_up()
        self._fail_parent("was terminated", self._cause.reason)
        self._finish("terminated", RunOutcome(reason=self._cause.reason)).is_stored = is_stored

    def _release_outcomes_of_clean_up(self) -> None:
        """Release the clean-up's outcomes that were set aside while other tasks were stopping."""
        if any(map(is_awaited_clean_up, self._calls.having("running"))):
            self._draft.add(Open(self._address))

    def _wind_up(self) -> bool:
        had_any = SagaTimeouts(self._draft, self._address).end(self._since)
        indexing.index(self._draft, self._address, None)
        failures.end(self._draft, self._address)
        return had_any or self._cause.is_timeout

    def _set_meta(self, **values: Any) -> None:
        self._draft.set_meta(self._address, replace(self._saga.meta, **values))

    def _note_no_clean_up(self, why: str) -> None:
        reason = f"The undos run without the workflow's clean-up. {why}"
        journal.note(self._draft, self._address, "no clean-up", self._cause._replace(reason=reason))

    def _fail_parent(self, how: str, why: str | None) -> None:
        if parent := self._draft.sagas[self._address].meta.parent:
            name, key = self._address
            error = f"{name} {key!r} {how}" + (f": {why}" if why else ".")
            self._tell_parent(parent, reports.failure(parent, error))

    def _tell_parent(self, parent: ReportTo, outcome: Post) -> None:
        draft = self._draft
        draft.add(reports.addressed(outcome, parent, draft.setup.settings.endpoint, self._address))

    def _finish(self, ending: str, outcome: RunOutcome) -> Log:
        saga = self._draft.sagas[self._address]
        for ask in saga.meta.asks:
            asks.conclude(self._draft, ask, f"was received, but the workflow {ending}")
        if saga.meta.job:
            self._draft.add(EndJob(saga.meta.job, "done"))
        steps = ended.packed(self._draft, self._address)
        if saga.meta.has_pages:
            self._draft.add(DropPages(saga.id))
        if summary := saga.meta.mail:
            may_start = ending != "terminated" and not saga.meta.is_aborted_from_outside
            mailbox.hand_on(self._draft, self._address, saga.id, summary, may_start=may_start)
        if record := record_in(saga.state):
            outcome = replace(outcome, fields=record.flow_fields)
        self._draft.add(Complete(self._address, ending, outcome.dump()))
        asks.end_starts(self._draft, self._address)
        log = self._log(ending)
        log.steps = steps
        return log

    def _log(self, event: str) -> Log:
        log = journal.note(self._draft, self._address, event, self._cause)
        log.is_reported = self._is_reported
        return log


def abort_message(sender: Sender, draft: Draft, message: Message) -> AbortMessage:
    """The stored form of the message that an abort publishes when its undos are done."""
    names, body = sender.encode(message)
    return {
        "names": list(names),
        "body": b64encode(body).decode(),
        "headers": sender.headers(None),
        "wanted": bool(draft.setup.registry.receivers(type(message))),
    }
