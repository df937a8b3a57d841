"""One saga key, locked, and its passage from new to completed."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery_sagas.api import keys
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument, UnknownType, Unrecoverable
from celery_sagas.api.history import Change, Event
from celery_sagas.api.ids import new_id
from celery_sagas.api.saga import Saga
from celery_sagas.core.rows import MessageRow, Address, SagaRow
from celery_sagas.engine.timeouts import SagaTimeouts

if TYPE_CHECKING:
    from celery_sagas.engine.unit import Unit


class Instance:
    def __init__(self, unit: Unit, row: SagaRow) -> None:
        self.unit = unit
        self.row = row
        self.changed = False
        self._saga: Saga | None = None

    @cached_property
    def timeouts(self) -> SagaTimeouts:
        return SagaTimeouts(self)

    @property
    def ref(self) -> Address:
        return Address(self.row.saga_type, self.row.key)

    @property
    def definition(self) -> SagaDefinition:
        found = self.unit.runtime.registry.saga(self.row.saga_type)
        if found is None:
            raise unknown_saga(self.row.saga_type)
        return found

    def is_live(self, saga_id: str | None) -> bool:
        """Whether that very instance is live, rather than a later one with its key."""
        return self.row.status == "live" and self.row.id == saga_id

    def saga(self) -> Saga:
        if self._saga is None:
            assert self.row.state is not None
            self._saga = self.definition.load(self.row.state, self.row.state_version)
        return self._saga

    def start(self, saga: Saga, cause: MessageRow) -> None:
        saga_id = self.row.id if self.row.status == "new" else new_id()
        meta = {"originator": cause.meta["reply_to"]} if "reply_to" in cause.meta else {}
        self.row = SagaRow(*self.ref, saga_id, "live", meta=meta, started_at=self.unit.now)
        self._saga = saga
        self.timeouts = SagaTimeouts(self)
        self.unit.release_held(self.ref)

    def save(self, saga: Saga, label: str) -> None:
        try:
            self.row.state = self.definition.dump(saga, self.unit.runtime.settings.max_bytes)
            self._saga = self.definition.load(self.row.state, saga.__state_version__)
        except InvalidArgument as error:
            raise Unrecoverable(f"{label} left state that cannot be stored. {error}") from None
        self.check_key(self._saga, label)
        self.row.state_version = saga.__state_version__
        self.touch()

    def check_key(self, saga: Saga, label: str) -> None:
        try:
            same = keys.key_of(saga) == self.row.key
        except ValueError:
            same = False
        if not same:
            fields = ", ".join(f'"{field}"' for field in saga.__key_fields__)
            raise Unrecoverable(
                f"{label} changed the key {fields} of {type(saga).__name__}, which never changes. "
                "Complete this saga and start another."
            )

    def complete(self) -> None:
        """Erase the state, leaving the marker."""
        row = self.row
        if row.status == "aborting":
            self.unit.release_held(self.ref)
        row.status, row.state, row.meta, row.completed_at = "completed", None, {}, self.unit.now
        self._saga = None
        self.touch()

    def touch(self) -> None:
        self.row.updated_at = self.unit.now
        self.changed = True

    def change(self, event: Event, **details: Any) -> Change:
        row = self.row
        saga_id = None if row.status == "new" else row.id
        return Change(event, self.unit.now, row.saga_type, row.key, saga_id, **details)

    def note(self, event: Event, cause: MessageRow, *, report: bool = False) -> None:
        change = self.change(event, type=cause.type, message_id=cause.message_id)
        self.unit.record(change, report=report)


def unknown_saga(name: str | None) -> UnknownType:
    return UnknownType(
        f'No saga named "{name}" is registered in this worker. If the class was renamed, give '
        f'it aliases=["{name}"].'
    )
