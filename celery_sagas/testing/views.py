"""What a harness shows of its database."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import sqlalchemy as sa

from celery_sagas.api.errors import subclasses
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import Timeout
from celery_sagas.calls.listing import CallList
from celery_sagas.calls.models import Call
from celery_sagas.engine.rows import Address, StoredMessage, TimeoutRow
from celery_sagas.failed.listing import FailedList
from celery_sagas.failed.models import FailedMessage
from celery_sagas.instances.control import InstanceControl
from celery_sagas.instances.models import Instance
from celery_sagas.operations.names import (
    Names,
    key_texts,
    saga_names,
)
from celery_sagas.runtime import Runtime
from celery_sagas.store.dialects.base import columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import messages
from celery_sagas.timeouts.listing import TimeoutList
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.search import TimeoutSearch

_T = TypeVar("_T")

_UNFINISHED = (
    sa.select(*columns_of(messages, StoredMessage))
    .where(messages.c.endpoint == ENDPOINT, messages.c.available_at.is_not(None))
    .order_by(messages.c.available_at, messages.c.seq)
)


class _AsList(Generic[_T]):
    """Reads as its own ``list()``, so that ``assert harness.failed == []`` means what it says."""

    if TYPE_CHECKING:
        list: Any

    def __iter__(self) -> Iterator[_T]:
        yield from self.list()

    def __len__(self) -> int:
        return len(self.list())

    def __getitem__(self, index: int) -> _T:
        item: _T = self.list()[index]
        return item

    def __eq__(self, other: object) -> bool:
        return bool(self.list() == other)

    def __repr__(self) -> str:
        return repr(self.list())


class Timeouts(TimeoutList, _AsList[Timeout]):
    pass


class Calls(CallList, _AsList[Call]):
    pass


class Failures(FailedList, _AsList[FailedMessage]):
    pass


class Instances(InstanceControl):
    """Remembers how each instance ended, so that a test can look after the retention has passed."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._ended: dict[Address, Instance] = {}

    def remember(self, addresses: Iterable[Address]) -> None:
        """Call this with the instances that have ended, before they are pruned."""
        for address in addresses:
            if (found := super().get(*address)) and found.ended_at:
                self._ended[address] = found

    def get(self, saga: object, key: object) -> Instance | None:
        """Return the key's latest instance, however long ago it ended. None if none has started."""
        if found := super().get(saga, key):
            return found
        registry = self._runtime.registry
        names, texts = saga_names(registry, saga), key_texts(registry, saga, key)
        ended = (self._ended.get(Address(name, text)) for name in names for text in texts)
        return next(filter(None, ended), None)


def unfinished(runtime: Runtime) -> list[StoredMessage]:
    """Rows that are ready, delayed or held, soonest first."""
    with runtime.connect() as store:
        return rows_as(StoredMessage, store.sql.execute(_UNFINISHED))


def pending_timeouts(runtime: Runtime) -> list[TimeoutRow]:
    with runtime.connect() as store:
        search = TimeoutSearch(
            Names(runtime.registry), TimeoutFilter(status="pending"), store.now()
        )
        return search.page(store.sql, None, None)


def class_named(runtime: Runtime, name: str, base: type[Message]) -> type[Message] | None:
    """The class stored under that name, if it derives from ``base``."""
    if name in getattr(base, "__stored_names__", ()):
        return base
    if known := runtime.registry.message_class(name):
        return known if issubclass(known, base) else None
    # Test modules reuse names, and the class that was defined last is the likeliest.
    return next((cls for cls in [*subclasses(base)][::-1] if name in cls.__stored_names__), None)
