"""A call that was failed while its task ran. If the task succeeds all the same, it is undone."""

from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Address, CallRow


def is_overruled(call: CallRow) -> bool:
    """Whether the call's failure has yet to be dealt with, and no late success may replace it."""
    is_open = call.status in ("running", "parked") and not call.meta.is_disowned
    return is_open and call.meta.is_overruled


def why_not_again(draft: Draft, call: CallRow) -> str | None:
    """Return why the call may not run again yet. The text follows "since"."""
    if not is_overruled(call) or call.meta.is_unknown or call.job_id is None:
        return why_not_replaced(draft, call)
    if draft.reader.is_running(call.job_id):
        return "its task is still running, and may yet succeed. Let that task stop first"
    sagas = draft.reader.read_sagas([Address(str(call.saga_type), str(call.key))])
    if any(saga.paused_at for saga in sagas) and has_unseen_success(draft, call):
        return "its task has succeeded while the saga was paused. Resume the saga first"
    return why_not_replaced(draft, call)


def why_not_replaced(draft: Draft, call: CallRow) -> str | None:
    """Return why the call may not have another success yet. The text follows "since"."""
    undo = call.meta.late_undo and draft.find_call(call.saga_id, call.meta.late_undo)
    if not undo:
        return None
    advice = "Retry or discard that undo" if undo.status == "undo_parked" else "Let that undo end"
    return (
        f"its task succeeded after it was failed, and the undo {undo.task} could reverse a new "
        f"success too. {advice} first"
    )


def has_unseen_success(draft: Draft, call: CallRow) -> bool:
    """Whether the task of a failed call has returned, and nothing has undone that."""
    ids = [call.job_id] if call.job_id and not call.meta.has_late_success else []
    return bool(ids and draft.lock_jobs(ids, ("done",)))
