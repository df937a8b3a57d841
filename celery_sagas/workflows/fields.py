"""The fields that a workflow publishes with ``flow.set``. They follow from its replay."""

from contextlib import suppress

from celery_sagas.api.errors import RecordMismatch
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import WorkflowState
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Address
from celery_sagas.sagas import states
from celery_sagas.workflows.machine import Machine
from celery_sagas.workflows.records import Record


def take_from(machine: Machine, state: WorkflowState) -> None:
    state.flow_fields = state.flow_kept | machine.fields


def refresh(draft: Draft, address: Address, saga: Saga) -> None:
    """Give a locked workflow the fields that the present code sets, which may be new."""
    if isinstance(saga, WorkflowState) and saga.flow_turns:
        before = saga.flow_fields
        # One that has failed or cannot be replayed gets them when it goes on.
        with suppress(RecordMismatch):
            suspended = Record(draft, address, saga).resumed()
            take_from(suspended.machine, saga)
        if saga.flow_fields != before:
            states.save(draft, address, saga, "flow.set")
