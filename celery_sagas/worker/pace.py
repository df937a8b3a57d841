"""What a worker process learns from one claim for the next: how much to take, and from where."""

import math
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.route import Routed
from celery_sagas.engine.rows import Address
from celery_sagas.engine.writes import LEASE
from celery_sagas.store.dialects.base import OldTransaction, Rows, Sql

# Long enough to spread a transaction's cost, short enough to share slow handlers over the pool.
_TARGET_SECONDS = 0.08
# Messages added to a claim for each batch since the last collision.
_REGROWTH = 0.1
_TRANSACTIONS_PER_LEASE = 8
_BUSY_SECONDS = 1.0
# A row usually commits this soon after its time was read.
MARGIN = timedelta(seconds=0.5)
_LOOK_SECONDS, _OLD_SECONDS = 1.0, 2.0


class Pace:
    """The size of claims."""

    def __init__(self, seconds_each: float | None = None) -> None:
        self.seconds_each = seconds_each
        self._target = _TARGET_SECONDS
        self._ceiling = math.inf

    def claim_size(self, most: int) -> int:
        if self.seconds_each is None:
            return 1
        return max(1, int(min(most, self._ceiling, self._target / max(self.seconds_each, 1e-6))))

    def lease(self) -> timedelta:
        """Return a claim's lease. It grows with slow transactions, so that it outlasts them."""
        return max(LEASE, timedelta(seconds=_TRANSACTIONS_PER_LEASE * self._target))

    def collided(self, size: int) -> None:
        """A batch conflicted on users' rows. Smaller ones lock fewer, and so conflict far less."""
        self._ceiling = min(self._ceiling, size / 3)

    def learn(self, handled: int, seconds: float) -> None:
        """Update the time for each message: up at once, and down by half of the difference."""
        if handled:
            self._ceiling += _REGROWTH
            each = seconds / handled
            self.seconds_each = max(each, (each + (self.seconds_each or each)) / 2)

    def learn_overhead(self, seconds: float) -> None:
        """With a far or busy database, handlers get as long as the transaction itself takes."""
        self._target = max(_TARGET_SECONDS, seconds)


class BusySagas:
    """Sagas that were just found locked, so that their other messages do not each wait."""

    def __init__(self, stopwatch: Callable[[], float]) -> None:
        self._stopwatch = stopwatch
        self._until: dict[Address, float] = {}

    def add(self, addresses: Iterable[Address]) -> None:
        now = self._stopwatch()
        still = {address: until for address, until in self._until.items() if until > now}
        self._until = still | dict.fromkeys(addresses, now + _BUSY_SECONDS)

    def among(self, rows: Iterable[Routed]) -> list[Routed]:
        now = self._stopwatch()
        busy = {address for address, until in self._until.items() if until > now}
        return [each for each in rows if not busy.isdisjoint(each.addresses)] if busy else []


class Floor:
    """The time that a search for ready rows starts from.

    While some other transaction stays open, PostgreSQL keeps the index entries of finished rows,
    and a search from the start would read them all. A row can still appear below the floor, so
    the dispatcher drops its own from time to time, and has the others dropped if it finds one.
    """

    def __init__(self, stopwatch: Callable[[], float]) -> None:
        self.at = EARLIEST
        self.needed = False
        self._stopwatch = stopwatch
        self._looked = self._since = -math.inf
        self._horizon: str | None = None

    def look(self, sql: Sql) -> Rows | None:
        """Ask about old transactions, in the round trip of the search that follows.

        The caller keeps the answer for ``found``. It is part of that caller's conversation with
        the database, which may fail, and threads share a floor.
        """
        if sql.clock is not None or self._stopwatch() - self._looked <= _LOOK_SECONDS:
            return None
        self._looked = self._stopwatch()
        return sql.oldest_transaction()

    def found(self, oldest: datetime | None, answer: Rows | None) -> None:
        """The search has run, and nothing that is ready is older than ``oldest``."""
        if answer is not None:
            horizon = next((OldTransaction(*row).horizon for row in answer), None)
            if horizon is None or horizon != self._horizon:
                self._horizon, self._since = horizon, self._looked
            self.needed = self._looked - self._since >= _OLD_SECONDS
        if not self.needed:
            self.drop()
        elif oldest is not None:
            self.at = max(oldest, EARLIEST + MARGIN) - MARGIN

    def drop(self) -> None:
        self.at = EARLIEST
