"""What a worker process remembers from one claim to the next."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from datetime import timedelta

from celery_sagas.core.rows import Address
from celery_sagas.engine.recovery import LEASE
from celery_sagas.engine.runtime import Runtime

# Long enough to spread a transaction's cost, short enough to share slow handlers over the pool.
_TARGET_SECONDS = 0.08
# Messages added to a claim for each batch since the last collision.
_REGROWTH = 0.1
_TRANSACTIONS_PER_LEASE = 8
_BUSY_SECONDS = 1.0
_LOCK_WAIT = 1.0


class Experience:
    def __init__(self) -> None:
        self._seconds_each: float | None = None
        self._target = _TARGET_SECONDS
        self._ceiling = math.inf
        self._busy: dict[Address, float] = {}
        self.running_alone = threading.Lock()
        # Rows that were charged a death in advance, by a run that this process survived.
        self.survived: deque[int] = deque()

    def claim_size(self, most: int) -> int:
        if self._seconds_each is None:
            return 1
        return max(1, int(min(most, self._ceiling, self._target / max(self._seconds_each, 1e-6))))

    def lease(self) -> timedelta:
        """It grows with slow transactions, or starved workers keep taking each other's rows."""
        return max(LEASE, timedelta(seconds=_TRANSACTIONS_PER_LEASE * self._target))

    def collided(self, size: int) -> None:
        """A batch conflicted on users' rows. Smaller ones lock fewer, and so conflict far less."""
        self._ceiling = min(self._ceiling, size / 3)

    def learn(self, handled: int, seconds: float) -> None:
        """Believe slow handlers at once, and fast ones by degrees."""
        if handled:
            self._ceiling += _REGROWTH
            each = seconds / handled
            self._seconds_each = max(each, (each + (self._seconds_each or each)) / 2)

    def learn_overhead(self, seconds: float) -> None:
        """With a far or busy database, handlers get as long as the transaction itself takes."""
        self._target = max(_TARGET_SECONDS, seconds)

    def found_busy(self, refs: Iterable[Address]) -> None:
        """Remember a saga that is locked, so that its other messages do not each wait for it."""
        now = time.monotonic()
        still = {ref: until for ref, until in self._busy.items() if until > now}
        self._busy = still | dict.fromkeys(refs, now + _BUSY_SECONDS)

    def is_busy(self, refs: Iterable[Address]) -> bool:
        busy = self._busy
        return bool(busy) and any(busy.get(ref, 0) > time.monotonic() for ref in refs)

    def take_back_deaths(self, runtime: Runtime) -> None:
        """If the database is down, they are kept for the next call."""
        while self.survived:
            seq = self.survived.popleft()
            try:
                with (
                    runtime.transaction() as store,
                    store.bounded(_LOCK_WAIT, runtime.settings.idle_timeout),
                ):
                    store.messages.count_death(seq, -1)
            except Exception:
                self.survived.append(seq)
                return
