"""Failing a workflow when one of its inputs has had its last attempt."""

from dataclasses import replace

from celery_sagas.api.errors import RecordMismatch
from celery_sagas.api.workflow import WorkflowState
from celery_sagas.engine import recovery, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Finish, HandBack, Park
from celery_sagas.engine.meta import WorkflowFailure
from celery_sagas.engine.route import Input, Received, Requested, Routed
from celery_sagas.engine.rows import Address, Cause, StoredMessage
from celery_sagas.messages import failures, mailbox
from celery_sagas.sagas import starts
from celery_sagas.sagas.endings import SagaEnding


def park(
    draft: Draft, routed: Routed, row: StoredMessage, text: str, error: Exception | None = None
) -> None:
    """Put the row in the failed list, and mark the workflows that it was for as failed."""
    inputs = [each for each in routed.inputs if routed.addresses and _is_for_workflow(each)]
    draft.lock(address for each in inputs for address in _addresses(each))
    halted = {}
    for each in inputs:
        address = starts.stored_at(draft, _addresses(each))
        saga = draft.sagas[address]
        is_its = row.saga_id in (None, saga.id)
        if is_its and saga.meta.clean_up and not isinstance(each, Received):
            _go_on_without_code(draft, address, row, text, error)
            return
        if is_its and saga.status == "live" and not saga.failed_at:
            halted[address] = replace(routed.failure, is_own=row.kind == "control")
        elif isinstance(each, Received) and _would_start(each, saga.status):
            starts.start(draft, each.addresses[0], row)
            halted[each.addresses[0]] = WorkflowFailure(is_own=len(routed.inputs) == 1)
    if halted and len(routed.inputs) == 1 and isinstance(routed.inputs[0], Received):
        row = mailbox.accepted(row)
    since = len(draft.effects)
    recovery.park(draft, row, text, error, routed.addresses)
    if any(type(effect) is Park for effect in draft.effects[since:]):
        for address, failure in halted.items():
            failures.mark(draft, address, row.message_id, failure)


def _go_on_without_code(
    draft: Draft, address: Address, row: StoredMessage, text: str, error: Exception | None
) -> None:
    """Give up a clean-up that cannot run, so that the abort goes on to the undos."""
    ending = SagaEnding(draft, address, Cause(row.type, row.message_id))
    ending.give_up_clean_up(text, is_listed=not isinstance(error, RecordMismatch))
    is_needed = row.kind == "outcome" or row.type in reports.CONTROLS
    draft.add(HandBack(row, 0, None, {"attempts": 0, "rounds": 0}) if is_needed else Finish(row))


def _is_for_workflow(input: Input) -> bool:
    cls = getattr(input.receiver, "cls", object)
    return issubclass(cls, WorkflowState) and not isinstance(input, Requested)


def _addresses(input: Input) -> list[Address]:
    return input.addresses if isinstance(input, Received) else [input.address]  # type: ignore[union-attr, list-item]


def _would_start(input: Received, status: str) -> bool:
    mark = input.handler.mark
    is_free = status == "new" or (status == "completed" and not mark.ignore)
    return is_free and mark.role == "starts" and input.blank is not None
