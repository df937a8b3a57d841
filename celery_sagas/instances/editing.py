"""An operator's change to one locked saga, and the checks on an edit of its state."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from celery_sagas.api import codec, keys
from celery_sagas.api import state as saga_state
from celery_sagas.api.errors import (
    ChangeRejected,
    InvalidArgument,
    suggestion,
)
from celery_sagas.api.saga import Saga
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Save
from celery_sagas.engine.route import registered_saga
from celery_sagas.engine.rows import Address, Cause
from celery_sagas.instances.models import (
    status_of,
)
from celery_sagas.lookups import indexing
from celery_sagas.operations.payloads import exactly
from celery_sagas.store.store import Store


class LockedChange:
    """An operator's change to one locked saga."""

    def __init__(self, draft: Draft, store: Store, address: Address, cause: Cause) -> None:
        self.draft, self.store, self.address, self.cause = draft, store, address, cause
        self.before, self._since = draft.sagas[address], len(draft.effects)
        self.name = f"{address.saga_type} {address.key!r}"

    def needs(self, *statuses: str) -> str:
        if (status := status_of(self.before)) not in statuses:
            raise ChangeRejected("SagaNotLive", f"{self.name} is {status}.")
        return status

    def needs_version(self, expected: int | None) -> None:
        if expected not in (None, version := self.before.version):
            detail = f"{self.name} is at version {version}, not {expected}."
            raise ChangeRejected("VersionMismatch", detail)

    def note(self, event: str) -> None:
        journal.note_step(self.draft, self.address, self.before, self._since, self.cause, event)


def edit_state(change: LockedChange, given: Saga | Mapping[str, Any] | bytes) -> None:
    draft, address, row = change.draft, change.address, change.before
    definition = registered_saga(draft.setup.registry, address.saga_type)
    cls, most = definition.cls, draft.setup.settings.max_bytes
    if cls.__unjournaled__:
        raise InvalidArgument(f"{change.name} is a workflow, whose record cannot be edited.")
    # It may be edited just because it no longer loads.
    old: Saga | None = None
    with suppress(InvalidArgument):
        old = definition.load(row.state or b"", row.state_version)
    if isinstance(given, Saga):
        if type(given) is not cls:
            raise InvalidArgument(f"The state of {change.name} cannot be a {type(given).__name__}.")
        body = definition.dump(given, most)
    elif isinstance(given, Mapping):
        current = row.state or b"{}"
        with suppress(InvalidArgument):
            current = current if old is None else definition.dump(old, most)
        stored = codec.parse("The state", current)
        try:
            body = codec.plain_json(
                stored | to_jsonable_python(exactly(dict(given), cls), bytes_mode="base64")
            )
        except PydanticSerializationError as error:
            raise InvalidArgument(
                f"The state of {change.name} cannot be stored: {error}."
            ) from None
    else:
        body = given.encode() if isinstance(given, str) else given
    saga = definition.load(body, definition.version)
    # A field that the class has dropped may stay. A misspelt one must not look like a change.
    before = () if old is None else saga_state.unknown_fields(old)
    if unknown := [each for each in saga_state.unknown_fields(saga) if each not in before]:
        raise InvalidArgument(
            f'{cls.__name__} has no field "{unknown[0]}".{suggestion(unknown[0], cls.model_fields)}'
        )
    if keys.key_of(saga) != address.key:
        raise InvalidArgument(f"The key of {change.name} cannot be edited.")
    draft.add(Save(address, definition.dump(saga, most), definition.version))
    indexing.index(draft, address, saga)
