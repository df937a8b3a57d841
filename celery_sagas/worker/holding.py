"""Bookkeeping on claimed rows, each time in a short transaction and only while they are ours."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

from celery_sagas.engine import asks, recovery
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import HandBack, Park, RenewClaim
from celery_sagas.engine.route import Routed
from celery_sagas.engine.rows import StoredMessage, TaskRow, but
from celery_sagas.engine.writes import LEASE
from celery_sagas.runtime import Runtime, Written
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Store
from celery_sagas.timeouts.changes import continue_rule
from celery_sagas.workflows import halting

_T = TypeVar("_T")

# Each of a row's lives has a longer lease, so that claimants who were only slow, or cut off, can
# take their counts back before it is parked.
_LEASE_GROWTH = 2


class Holding:
    def __init__(self, runtime: Runtime, token: str) -> None:
        self._runtime = runtime
        self.token = token
        # When the first row was finished or put off. Nothing is handed back before that.
        self._first_progress: float | None = None
        # What its commits have left to do, and whether any of that has an old time.
        self.made_ready = self.filled_outbox = self.handed_back = self.freed = False
        self.has_inline_calls = False
        self.leased: list[TaskRow] = []
        # By their numbers, the rows that have been routed.
        self.routed: dict[int, Routed] = {}

    def since_progress(self) -> float:
        began = self._first_progress
        return 0 if began is None else self._runtime.stopwatch() - began

    def committed(self, written: Written) -> None:
        if self._first_progress is None:
            self._first_progress = self._runtime.stopwatch()
        self.freed |= written.writes.has_freed
        self.made_ready |= self.freed or written.writes.made_ready
        self.filled_outbox |= written.writes.filled_outbox
        self.leased += written.writes.leased
        self.has_inline_calls |= written.writes.has_inline_calls
        self._runtime.announce(written, wake=False)

    def claim_too(self, seqs: list[int], lease: timedelta) -> list[StoredMessage]:
        runtime = self._runtime
        with runtime.connect_for_queue() as store:
            return store.messages.claim_these(self.token, lease, seqs)

    def without_running(self, rows: list[StoredMessage]) -> list[StoredMessage]:
        """Give back any row whose earlier claimant is still in its handler, without its lock."""
        if all(row.claims == 1 for row in rows):
            return rows
        with self._runtime.connect() as store:
            running = {each.message_seq: each for each in store.workers.slow_handlers()}

        def give_back(draft: Draft, store: Store, row: StoredMessage) -> None:
            theirs = running[row.seq]
            lease = {"token": theirs.token, "leased_until": theirs.alive_until}
            store.messages.update([row.seq], claims=row.claims - 1, **lease)

        self._each([row for row in rows if row.seq in running], give_back)
        return [row for row in rows if row.seq not in running]

    def hand_back(self, rows: list[StoredMessage]) -> None:
        self._each(rows, lambda draft, _, row: draft.add(HandBack(row)))
        self.handed_back |= bool(rows)

    def step_back(self, batch: Sequence[Routed], why: str, level: int = 0, **counts: int) -> None:
        routed = {each.row.seq: each for each in batch}
        self._each(
            [each.row for each in batch],
            lambda draft, _, row: recovery.step_back(draft, routed[row.seq], why, level, **counts),
        )

    def charge(
        self, row: StoredMessage, routed: Routed | None, error: Exception, *, late: bool
    ) -> StoredMessage | None:
        """Count a failed attempt. Returns the row if it is to be tried again now."""

        def count(routed: Routed | None, text: str, draft: Draft, store: Store, _: object) -> bool:
            if not recovery.is_spent(self._runtime.settings, row, routed, error):
                return recovery.charge(draft, row, routed, error, text, late)
            spent = but(row, attempts=row.attempts + 1)
            continue_rule(draft, store, row)
            if routed is None:
                recovery.give_up_unrouted(draft, spent, text, error)
            else:
                halting.park(draft, routed, spent, text, error)
            return False

        def charge(routed: Routed | None, text: str) -> list[bool]:
            return self._each([row], partial(count, routed, text))

        text = recovery.describe(error)
        # The connection may be unable to store the text or the key, or the error queue's copy.
        plain = recovery.in_ascii(text)
        ways = (
            partial(charge, routed, text),
            partial(charge, routed and replace(routed, addresses=[]), plain),
        )
        for way in ways:
            try:
                return but(row, attempts=row.attempts + 1) if any(way()) else None
            except Exception as problem:
                if fault_of(problem, follow_context=False):
                    raise
        self.give_up(row, plain)
        return None

    def reject(self, routed: Routed, error: Exception) -> None:
        self._each([routed.row], lambda draft, *_: recovery.reject(draft, routed, error))

    def give_up(self, row: StoredMessage, error: str) -> None:
        """Park a row, and fail its workflows. If that raises, do the least that can go wrong."""
        failed = but(row, attempts=row.attempts + 1, error=error)

        def halt(routed: Routed, draft: Draft, store: Store, _: object) -> None:
            continue_rule(draft, store, row)
            halting.park(draft, routed, failed, error)

        if routed := self.routed.get(row.seq):
            with suppress(Exception):
                self._each([row], partial(halt, routed))
                return

        def park(draft: Draft, *_: object) -> None:
            asks.fail_for_now(draft, row.meta.ask, "is in the failed list.")
            draft.add(Park(but(failed, failed_at=draft.now)))

        self._each([row], park)

    def count_death(self, row: StoredMessage, on_count: Callable[[int], None]) -> int | None:
        """Return how many workers have died of the row, or None if it is no longer ours.

        One with no life left is counted once more, since it must be routed to be parked with its
        workflows. If a worker dies of that too, it is parked here.

        ``on_count`` is called before the commit, whose answer may never come.
        """

        def count(draft: Draft, store: Store, _: StoredMessage) -> int | None:
            # An earlier claimant may have taken its count back since the row was claimed.
            deaths = store.messages.get([row.seq])[0].deaths
            if deaths > recovery.MOST_DEATHS:
                continue_rule(draft, store, row)
                recovery.park(draft, but(row, attempts=row.attempts + deaths), _died(deaths))
                return None
            lease = draft.now + LEASE * _LEASE_GROWTH**deaths
            draft.add(RenewClaim(row, {"deaths": deaths + 1, "leased_until": lease}))
            on_count(row.seq)
            return deaths

        return next(iter(self._each([row], count)), None)

    def park_killer(self, row: StoredMessage, deaths: int) -> None:
        self.give_up(but(row, attempts=row.attempts + deaths - 1), _died(deaths))

    def _each(
        self, rows: list[StoredMessage], work: Callable[[Draft, Store, StoredMessage], _T]
    ) -> list[_T]:
        def on_ours(draft: Draft, store: Store) -> list[_T]:
            mine = {seq for (seq,) in store.messages.lock_mine(self.token, [r.seq for r in rows])}
            return [work(draft, store, row) for row in rows if row.seq in mine]

        if not rows:
            return []
        results, written = self._runtime.transact_in_worker(
            partial(self._runtime.drafting, on_ours)
        )
        self.committed(written)
        return results


def _died(deaths: int) -> str:
    return (
        f"The worker process died {deaths} times while handling this message. Look for a crash, "
        "exhausted memory or a hard time limit."
    )
