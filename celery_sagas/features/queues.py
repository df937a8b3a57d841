"""Judging whether all the consumers of a queue take leases."""

from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cached_property

from celery_sagas.api.settings import Settings
from celery_sagas.store.store import Store


def note_unleased(store: Store, queues: Collection[str], now: datetime) -> None:
    """Record that a task from each of these queues has run without a lease."""
    for queue in sorted(queues):
        store.registers.save("unleased", queue, {"at": now.isoformat()})


class Queues:
    def __init__(
        self, settings: Settings, store: Store, now: datetime, alive_at: datetime | None = None
    ) -> None:
        """Only the workers that were alive at ``alive_at``, or else now, count as consumers."""
        self._settings = settings
        self._store = store
        self._alive_at = alive_at or now
        self._forgotten = now - timedelta(seconds=settings.retention)

    def is_leased(self, queue: str) -> bool:
        """Return whether a task of this queue that has no lease is known not to be running."""
        if (listed := self._settings.leased_queues) is not None:
            return "*" in listed or queue in listed
        if queue not in self._consumed:
            return False
        last = self._store.registers.read("unleased", queue).get("at")
        return last is None or datetime.fromisoformat(last) < self._forgotten

    @cached_property
    def _consumed(self) -> set[str]:
        return self._store.workers.queues(self._alive_at)
