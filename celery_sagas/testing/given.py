"""Starting a saga from a state that a test supplies."""

from collections.abc import Sequence
from datetime import datetime

from celery_sagas.api import keys, times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.core.rows import MessageRow, Address
from celery_sagas.engine import callers
from celery_sagas.engine.runtime import Runtime
from celery_sagas.engine.unit import Unit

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
    ref = Address(definition.name, keys.key_of(saga))
    cause = MessageRow(new_id(), "message", "Harness.given", b"{}", {}, {"reply_to": {}})

    def start(unit: Unit) -> None:
        unit.lock([ref])
        instance = unit.instances[ref]
        if instance.row.status in ("live", "aborting"):
            raise InvalidArgument(f"{ref.saga_type} {ref.key!r} has already started.")
        instance.start(saga, cause)
        instance.save(saga, "given")
        instance.note("started", cause)
        for message, due, *name in timeouts:
            when = times.instant(due) if isinstance(due, datetime) else times.duration(due)
            instance.timeouts.request(message, when, name[0] if name else None, {})
        instance.timeouts.keep_changes()

    callers.in_unit(runtime, None, start)
