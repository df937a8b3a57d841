"""What one transaction sends, held until it is written, and announced once it has committed."""

from __future__ import annotations

import time
from datetime import datetime, timedelta
from typing import NamedTuple

from celery_sagas.api.failures import FailedMessage
from celery_sagas.api.history import Change
from celery_sagas.api.times import When
from celery_sagas.core.rows import MessageRow, OutboxRow
from celery_sagas.engine.runtime import Runtime
from celery_sagas.store.store import Store

# Delayed rows that fall due within one such step share a wake-up.
_WAKE_STEP = 0.005


class Moment(NamedTuple):
    """The database's time, tied to this process's monotonic clock, which no skew affects."""

    now: datetime
    monotonic: float

    @classmethod
    def read(cls, store: Store) -> Moment:
        return cls(store.now(), time.monotonic())


class Sent(NamedTuple):
    """A message that was sent, published or replied, whether or not anyone receives it."""

    message_id: str
    type: str
    body: bytes
    headers: dict[str, str]
    endpoints: tuple[str, ...]


class Mail:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.sent: list[Sent] = []
        self.changes: list[Change] = []
        self.failed: list[FailedMessage] = []
        self.made_ready = False
        self.filled_outbox = False
        self._messages: list[tuple[MessageRow, When | None]] = []
        self._unique: dict[str, tuple[MessageRow, When | None]] = {}
        self._outbox: list[tuple[OutboxRow, When | None]] = []
        self._scheduled: dict[str, tuple[OutboxRow, When | None]] = {}
        self._wake_ups: dict[int, float] = {}

    def add(self, row: MessageRow, due: When | None = None) -> None:
        """Times that the row already has are kept."""
        self._messages.append((row, due))

    def add_once(self, row: MessageRow, due: When | None = None) -> None:
        """Add the row unless its id has been seen."""
        if row.message_id not in self._unique:
            self._unique[row.message_id] = row, due
            self.add(row, due)

    def add_outgoing(self, row: OutboxRow, due: When | None = None) -> None:
        if row.key is None:
            self._outbox.append((row, due))
        else:
            self._scheduled[row.key] = row, due

    def unschedule(self, key: str, store: Store) -> bool:
        unwritten = self._scheduled.pop(key, None) is not None
        return store.outbox.unschedule(key) or unwritten

    def has_rows(self) -> bool:
        return bool(self._messages or self._outbox or self._scheduled)

    def is_one_plain_message(self) -> bool:
        """Whether a single statement, which needs no transaction, writes it all."""
        if len(self._messages) != 1 or self._unique or self._outbox or self._scheduled:
            return False
        row, due = self._messages[0]
        return due is None and row.key is None

    def write(self, store: Store, moment: Moment | None = None) -> None:
        if moment is None and self.is_one_plain_message():
            store.messages.add_now(self._messages[0][0])
            self.made_ready = True
        elif self.has_rows():
            moment = moment or Moment.read(store)
            self._write_messages(store, moment)
            self._write_outbox(store, moment.now)

    def expect(self, at: datetime, moment: Moment) -> bool:
        """Arrange a wake-up for a row that is available then, unless that is too far off."""
        wait = (at - moment.now).total_seconds()
        if wait <= 0:
            self.made_ready = True
        elif wait <= self._runtime.settings.eta_horizon:
            deadline = moment.monotonic + wait
            step = int(deadline / _WAKE_STEP)
            self._wake_ups[step] = max(deadline, self._wake_ups.get(step, 0))
        else:
            return False
        return True

    def committed(self, *, wake: bool = True) -> None:
        """A worker that will look at the new rows itself passes ``wake=False``."""
        publisher = self._runtime.publisher
        for deadline in self._wake_ups.values():
            publisher.wake_at(deadline)
        self._runtime.listener.committed(self)
        if wake and (self.made_ready or self.filled_outbox):
            publisher.wake(self.filled_outbox)

    def _write_messages(self, store: Store, moment: Moment) -> None:
        # In id order, so that two senders of the same ids cannot deadlock.
        repeats = {
            id(row)
            for message_id, (row, due) in sorted(self._unique.items())
            if not store.messages.first_sight(message_id, self._time(row.type, due, moment.now))
        }
        rows = []
        for row, due in self._messages:
            if id(row) not in repeats:
                at = row.available_at or self._time(row.type, due, moment.now)
                # A copy, because a transaction that is run again must read the clock again.
                copy = MessageRow(**vars(row))
                copy.available_at, copy.ordered_at = at, row.ordered_at or at
                copy.announced = self.expect(at, moment)
                rows.append(copy)
        store.messages.add(rows)

    def _write_outbox(self, store: Store, now: datetime) -> None:
        entries = [*self._outbox, *self._scheduled.values()]
        for row, due in entries:
            row.available_at = row.due_at = self._time(row.type, due, now)
            self.filled_outbox |= row.available_at <= now
        store.outbox.add([row for row, _ in entries])

    def _time(self, type_name: str, due: When | None, now: datetime) -> datetime:
        if due is None or due == timedelta(0):
            return now
        return max(self._runtime.settings.due(type_name, due, now), now)
