"""Putting an exported instance in a harness's database."""

from contextlib import suppress
from dataclasses import fields, replace
from datetime import datetime

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.engine import asks, journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import AddPage, Amend, SaveCall, SetMail, WakeOutbox
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.rows import Address, Cause, MessageRow, StoredMessage, TaskRow, but
from celery_sagas.instances.exports import Export
from celery_sagas.lookups import indexing
from celery_sagas.operations import callers
from celery_sagas.runtime import Runtime
from celery_sagas.sagas import states
from celery_sagas.store.store import Store
from celery_sagas.store.tables import messages
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.timeouts.statements import TimeoutRows


def load(runtime: Runtime, export: Export) -> Address:
    [saga] = export.sagas
    address = Address(saga.saga_type, saga.key)
    if runtime.registry.saga(saga.saga_type) is None:
        raise InvalidArgument(
            f"The export is of {saga.saga_type}, which this harness does not run."
        )

    def insert(draft: Draft, store: Store) -> None:
        draft.lock([address])
        if draft.sagas[address].status != "new":
            raise InvalidArgument(f"This harness already has {saga.saga_type} {saga.key!r}.")
        draft.add(Amend(address, vars(saga)))
        if saga.meta.handle_id and saga.status != "completed":
            ask: Ask = {"id": saga.meta.handle_id, "token": saga.id, "starts": tuple(address)}
            store.answers.set_starts([asks.new_start(ask)])
            asks.follow(draft, ask, address)
        draft.extend(map(AddPage, export.pages))
        draft.extend(SetMail(address, row.position, row) for row in export.mail)
        draft.extend(SaveCall(address, row) for row in export.calls)
        TimeoutRows(store.sql).add(export.timeouts)
        TaskRows(store.sql).add([_unpublished(job, draft.now) for job in export.tasks])
        for row in export.messages:
            _add_message(store, row)
        if saga.status == "live" and saga.state:
            # State that no longer loads may be the very fault that is to be reproduced.
            with suppress(InvalidArgument):
                indexing.index(draft, address, states.load(draft, address), force=True)
        journal.note(draft, address, "loaded", Cause("Harness.load"))
        draft.add(WakeOutbox())

    callers.in_draft(runtime, None, insert)
    return address


def _unpublished(job: TaskRow, now: datetime) -> TaskRow:
    """Return an unfinished job as it was before any worker had it, and outside its limit."""
    if job.has_ended:
        return job
    names = ("id", "saga_type", "saga_key", "call_id", "since", "failures", "is_in_doubt")
    content = job.message_id, job.kind, job.type, job.destination, job.body, job.headers, job.meta
    fresh = TaskRow(*content, **{name: getattr(job, name) for name in names})
    if job.is_cancelled:
        # Its call waits to hear that it has stopped, which the end of its lease tells.
        return replace(fresh, state="running", is_cancelled=True, held_until=now, due_at=now)
    return but(fresh, **fresh.timing(max(job.due_at, now), now))


def _add_message(store: Store, row: StoredMessage) -> None:
    counts = {"attempts": row.attempts, "rounds": row.rounds}
    values = {each.name: getattr(row, each.name) for each in fields(MessageRow)}
    values |= counts | {"error": row.error, "failed_at": row.failed_at}
    # The rows that name its sagas are not exported, so it is routed afresh.
    values["routed"] = row.address is not None or row.failed_at is not None
    store.sql.execute(messages.insert().values(endpoint=store.sql.endpoint), **values)
