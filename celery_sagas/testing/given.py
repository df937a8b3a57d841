"""Starting a saga from a state that a test supplies."""

from collections.abc import Sequence
from datetime import datetime

from celery_sagas.api import keys, times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Start
from celery_sagas.engine.meta import SagaMeta
from celery_sagas.engine.rows import Address, Cause
from celery_sagas.operations import callers
from celery_sagas.runtime import Runtime
from celery_sagas.sagas import states
from celery_sagas.store.store import Store
from celery_sagas.timeouts.changes import SagaTimeouts

_Due = datetime | times.Delay
GivenTimeout = tuple[Message, _Due] | tuple[Message, _Due, str]


def start_from(runtime: Runtime, saga: Saga, timeouts: Sequence[GivenTimeout]) -> None:
    definition = next((each for each in runtime.registry.sagas if each.cls is type(saga)), None)
    if definition is None:
        raise InvalidArgument(
            f"given takes an instance of one of the harness's sagas, not {saga!r:.100}."
        )
    if not all(isinstance(each, tuple) and len(each) in (2, 3) for each in timeouts):
        raise InvalidArgument("given takes each timeout as (message, time or delay[, name]).")
    address, cause = Address(definition.name, keys.key_of(saga)), new_id()

    def start(draft: Draft, _: Store) -> None:
        draft.lock([address])
        if draft.sagas[address].status in ("live", "aborting"):
            raise InvalidArgument(f"{address.saga_type} {address.key!r} has already started.")
        draft.add(Start(address, new_id(), SagaMeta()))
        states.save(draft, address, saga, "given")
        journal.note(draft, address, "started", Cause("Harness.given", cause))
        for message, due, *name in timeouts:
            when = times.instant(due) if isinstance(due, datetime) else times.duration(due)
            SagaTimeouts(draft, address).request(message, when, name[0] if name else None, {})

    callers.in_draft(runtime, None, start)
