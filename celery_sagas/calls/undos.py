"""Undoing a saga's calls: all of them in an abort, and at any time those that its code abandons."""

from dataclasses import replace

from celery_sagas.api.ids import new_id
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.engine import reports
from celery_sagas.engine.effects import CancelJob, DeleteFailedEntry, Revive
from celery_sagas.engine.rows import CallRow, but
from celery_sagas.engine.sender import is_child


class SagaUndos(SagaCalls):
    # Abandoning

    def abandon(self, call: CallRow) -> CallRow:
        """Note that the code will never be given this call's success."""
        if call.undo is None or self.takes_result(call.undo) or call.meta.calls_before is not None:
            return call
        meta = self._saga.meta
        counts = {call.task: 0, **meta.calls_made}
        if self._saga.id == call.saga_id and self._saga.status != "completed":
            self._draft.set_meta(self._address, replace(meta, calls_made=counts))
        return but(call, meta=replace(call.meta, calls_before=counts[call.task]))

    def disown(self, call: CallRow) -> None:
        """Cancel a call that has lost a race. If it succeeds all the same, it is undone."""
        call = self.abandon(call)
        if call.meta.calls_before is not None:
            winners = self.having("succeeded", most=1)
            if any(each.undo == call.undo for each in winners):
                call = but(call, meta=replace(call.meta, is_ambiguous=True))
        self.stop([call])

    def undo_abandoned(self, call: CallRow) -> None:
        if self._is_ambiguous(call):
            self._park(
                call,
                f"{call.task} {call.id} may have had an effect that nothing wanted, but the task "
                "has been called again, and this undo could not tell the two apart",
            )
        else:
            self.undo(call)

    def undo_overruled(self, call: CallRow, result: bytes) -> None:
        """Undo a late success as a call of its own, since the failed call may yet be retried."""
        meta = replace(call.meta, has_late_success=True)
        if call.undo is not None:
            twin = but(call, id=new_id(), attempt=0, result=result, task_id=None, child=None)
            self.undo_abandoned(twin)
            meta = replace(meta, late_undo=twin.id)
        self.save(call, meta=meta)

    def leave_behind(self) -> None:
        """Delete a completing saga's calls, except those whose outcomes may still matter."""
        for call in self.having("succeeded", "given_up", "running"):
            if call.status == "succeeded" or (call.status == "given_up" and call.undo is None):
                self.delete(call)
                continue
            meta = replace(
                call.meta,
                calls_before=None,
                is_ambiguous=call.meta.is_ambiguous or self._is_ambiguous(call),
                is_disowned=call.meta.is_disowned or call.meta.wait is not None,
            )
            self.save(call := but(call, meta=meta, abandoned_at=self._draft.now))
            if call.status == "given_up":
                self.settle_unknown_outcome(call)

    def settle_unknown_outcome(self, call: CallRow) -> None:
        """Do as ``if_unknown`` says, unless a child is still bound to report."""
        is_due = call.meta.if_unknown != "ignore" and not call.child
        if is_due and self.bar_unless_started(call).meta.is_unknown:
            self._undo_unknown_outcome(call)

    # Aborting

    def begin_abort(self) -> None:
        spares = self._saga.meta.clean_up == "due"
        running = [e for e in self.having("running") if not (spares and is_awaited_clean_up(e))]
        # A workflow's code is told no more of these outcomes, so those that it failed on can pass.
        awaited, failed = {call.id for call in running if call.meta.wait}, set()
        for row in self._draft.reader.lock_failed(self._address) if running else ():
            failed.add(row.call_id)
            if row.call_id in awaited and row.seq not in self._draft.settled:
                self._draft.add(Revive(row))
        self.stop([call for call in running if not call.meta.is_disowned], failed)
        unknown = self._with_unknown_outcomes()
        self.cancel_given_up()
        for call in unknown:
            if self.abort_child(call):
                self.save(call, status="running", meta=replace(call.meta, is_disowned=True))

    def advance_undos(self) -> bool:
        """Start the latest undo, unless a call or undo is pending. False when none is left."""
        if any(self.having(each, most=1) for each in ("running", "undoing", "undo_parked")):
            return True
        unknown = [
            call for call in self._with_unknown_outcomes() if call.meta.if_unknown != "ignore"
        ]
        candidates = [*self.having("succeeded", most=1), *unknown]
        if call := max(candidates, key=lambda each: each.position, default=None):
            (self.undo if call.status == "succeeded" else self._undo_unknown_outcome)(call)
        return call is not None

    def drop_parked_undo(self, call: CallRow) -> None:
        """Take the call's undo out of the failed list, now that the call's outcome is known."""
        twin_id = call.meta.undone_by
        twin = twin_id and self._draft.find_call(call.saga_id, twin_id)
        if twin and twin.meta.parked_as == twin.attempt:
            self._draft.add(DeleteFailedEntry(twin.task_id or twin.id))
            self.delete(twin)

    def _with_unknown_outcomes(self) -> list[CallRow]:
        """Calls that were given up, and may have had their effect. Unstarted ones are barred."""
        if not self._saga.meta.has_unknown_outcomes:
            return []
        given_up = map(self.bar_unless_started, self.having("given_up", "parked"))
        return [call for call in given_up if call.meta.is_unknown]

    def _undo_unknown_outcome(self, call: CallRow) -> None:
        """Run or park the undo of a call whose outcome is unknown.

        The undo is a call of its own, so that a late success is still undone after it.
        """
        if call.job_id:
            running = self._draft.reader.is_running(call.job_id)
            self._draft.add(CancelJob(call.job_id))
            if running and not call.meta.has_succeeded:
                self.save(call, status="running", meta=replace(call.meta, is_disowned=True))
                return
        twin = but(call, id=new_id(), attempt=0, result=b"null", task_id=None, abandoned_at=None)
        twin.meta, twin.child = replace(call.meta, is_unknown=False), None
        self.save(call, meta=replace(call.meta, if_unknown="ignore", undone_by=twin.id))
        if call.meta.if_unknown == "undo":
            (self.undo if self._saga.status == "aborting" else self.undo_abandoned)(twin)
        elif call.meta.has_succeeded:
            self._park(twin, f"{call.task} {call.id} succeeded, but its result was not kept")
        else:
            why = f"it is not known whether {call.task} {call.id} had its effect"
            self._park(twin, f'{why} (if_unknown="park")')

    def _park(self, call: CallRow, why: str) -> None:
        """Put its undo in the failed list, where a retry runs it."""
        assert call.undo is not None
        attempt, task = call.attempt + 1, self._sender(call).name_of(call.undo)
        call = but(call, status="undoing", attempt=attempt, task=task, since=self._draft.now)
        call.task_id, call.job_id = None if attempt == 1 else new_id(), None
        call.meta, call.abandoned_at = replace(call.meta, parked_as=attempt), None
        self.save(call)
        self._draft.add(reports.failure(self.address_of(call), f"It was not run, since {why}."))

    def _is_ambiguous(self, call: CallRow) -> bool:
        """Whether its undo, which takes no result, might undo a later call that is wanted."""
        if call.undo is None or self.takes_result(call.undo):
            return False
        if self._saga.id != call.saga_id:
            return call.meta.is_ambiguous or self._saga.status != "new"
        before = call.meta.calls_before
        now = self._saga.meta.calls_made.get(call.task, before)
        return call.meta.is_ambiguous or (before is not None and now != before)


def is_awaited_clean_up(call: CallRow) -> bool:
    return call.status == "running" and call.meta.is_clean_up and not call.meta.is_disowned


def matters_once_given_up(call: CallRow) -> bool:
    """Whether to keep a given-up call: it has an undo, or a child that may still need aborting."""
    return call.undo is not None or (call.meta.is_unknown and is_child(call.signature))
