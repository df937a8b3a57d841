"""Giving the places of a limit to the jobs that wait for them, one share after another.

Each share that has waiting jobs has a time for its next turn, and only the earliest is read. A full
share has no time, so it costs nothing until one of its jobs leaves a notice that it has ended.
"""

import math
from collections.abc import Collection
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import NamedTuple

from celery_sagas.api.calls import Ceilings
from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Post
from celery_sagas.engine.rows import SAGA_KINDS
from celery_sagas.engine.sender import as_message
from celery_sagas.limits.lending import Waits
from celery_sagas.limits.state import Leeway, Rate, ShareState
from celery_sagas.limits.statements import Glance, LimitRows
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks.isolation import reporting
from celery_sagas.tasks.queues import Queues
from celery_sagas.tasks.statements import TaskRows

_MOST_TURNS, _MOST_NOTICES = 200, 2000
# How long a share is passed over while another transaction has its next jobs locked.
_WHILE_LOCKED = timedelta(seconds=0.05)


class Admitted(NamedTuple):
    placed: int
    # When it is worth looking again, though no job has ended.
    again: datetime | None


def admit(runtime: Runtime, only: str | None = None) -> Admitted:
    """Make ready for publishing whatever the limits now allow."""
    results = []
    for name in runtime.settings.limits:
        if only in (None, name):
            with reporting(runtime, f'The limit "{name}" cannot give out its places.'):
                results.append(_admit(runtime, name, is_likely=only is not None))
    return Admitted(sum(each.placed for each in results), _first(*(e.again for e in results)))


def _admit(runtime: Runtime, name: str, *, is_likely: bool) -> Admitted:
    if not is_likely:
        with runtime.connect_for_queue() as store:
            glance = LimitRows(store.sql).glance(name)
        if (at := _next_work(runtime, name, glance)) is None or at > glance.now:
            return Admitted(0, at)
    work = partial(runtime.drafting, lambda draft, store: _Round(name, draft, store).run())
    result, written = runtime.transact_in_worker(work)
    # The caller publishes the tasks. A saga's message needs a worker.
    runtime.announce(written, wake=written.writes.made_ready)
    return result


def _next_work(runtime: Runtime, name: str, glance: Glance) -> datetime | None:
    now, state, has_notices, turn = glance
    is_outdated = state.stored() and state.configured != runtime.settings.limits[name].ceilings
    if has_notices or is_outdated:
        return now
    if state.paused or (at := now if state.may_lend else turn) is None:
        return None
    leeway = Leeway.of(runtime.clock)
    return max(at, state.next_place(Rate.of(state.ceilings.rate, leeway), leeway))


def _first(*times: datetime | None) -> datetime | None:
    return min(filter(None, times), default=None)


def _following(last: datetime | None, now: datetime) -> datetime:
    """Return a time that has come, and follows the last one: jobs are published in that order."""
    earliest = now - _MOST_TURNS * timedelta.resolution
    return min(max(last + timedelta.resolution if last else earliest, earliest), now)


class _Round:
    """One transaction under a limit's lock."""

    def __init__(self, name: str, draft: Draft, store: Store) -> None:
        store.sql.prefer_indexes()
        self._name, self._draft, self._store = name, draft, store
        self._rows = LimitRows(store.sql)
        self._state = state = self._rows.lock(name)
        self._as_read, self._now, self._placed = state.stored(), draft.now, 0
        if state.configured != (configured := draft.setup.settings.limits[name].ceilings):
            state.configured, state.may_lend = configured, True
            self._rows.wake_shares(name, self._now)
        self._ceilings: Ceilings = state.ceilings
        self._leeway = Leeway.of(store.sql.clock)
        self._rate = Rate.of(self._ceilings.rate, self._leeway)
        self._share_rate = Rate.of(self._ceilings.rate_per_share, self._leeway)

    def run(self) -> Admitted:
        state = self._state
        again = self._now if self._read_notices() else None
        # The shares of the jobs that have lent or borrowed a place.
        self._in_loans = self._rows.still_placed([*state.loans, *state.loans.values()])
        state.loans = {
            lender: borrower
            for lender, borrower in state.loans.items()
            if lender in self._in_loans and borrower in self._in_loans
        }
        if not state.paused:
            again = _first(again, self._lend(), self._serve_shares())
        if state.stored() != self._as_read:
            self._rows.save(self._name, state)
        return Admitted(self._placed, again)

    def _read_notices(self) -> bool:
        """Give a turn to each share in which something has changed. Returns whether more remain."""
        state, notices = self._state, self._rows.take_notices(self._name, _MOST_NOTICES)
        shares, woken = self._rows.shares(self._name, {each.share for each in notices}), {}
        for notice in notices:
            state.has_nested_calls |= notice.holder_id is not None
            state.may_lend = True
            if notice.share not in shares and notice.state == "waiting":
                state.turns += 1
                shares[notice.share] = ShareState(share=notice.share, turn=state.turns)
            share = shares.get(notice.share)
            if share and not share.paused and (share.turn_at is None or share.turn_at > self._now):
                share.turn_at = max(share.served_at or self._now, self._opens(share))
                woken[share.share] = share
        self._rows.save_shares(self._name, woken.values())
        return len(notices) == _MOST_NOTICES

    def _serve_shares(self) -> datetime | None:
        for _ in range(_MOST_TURNS):
            if (share := self._rows.first_share(self._name)) is None or share.turn_at is None:
                return None
            if (at := max(share.turn_at, self._opens())) > self._now:
                return at
            if self._is_full():
                return None
            self._serve(share)
        return self._now

    def _serve(self, share: ShareState) -> None:
        """Give the share one place if it may have one, and set the time of its next turn."""
        waiting = list(self._rows.next_waiting(self._name, share.share))
        if share.paused:
            share.turn_at = None
        elif waiting and self._opens(share) > self._now:
            share.turn_at = self._opens(share)
        elif waiting and (room := self._room_in(share.share)) <= 0:
            share.turn_at = None
        elif waiting and not self._place(waiting, share):
            share.turn_at = self._now + _WHILE_LOCKED
        elif len(waiting) > 1:
            share.turn_at = max(self._now, self._opens(share)) if room > 1 else None
        elif (until := share.matters_until(self._share_rate)) > self._now:
            share.turn_at = until
        else:
            self._rows.forget_share(self._name, share.share)
            return
        self._rows.save_shares(self._name, [share])

    def _place(self, ids: Collection[str], share: ShareState) -> str | None:
        """Give a place to the first of these jobs that can be locked, and return its id."""
        state, now, rows = self._state, self._now, TaskRows(self._store.sql)
        locked = (row for id in ids for row in rows.lock([id], wait=False))
        if (job := next((row for row in locked if row.state == "waiting"), None)) is None:
            return None
        self._taken += 1
        self._unstarted += job.kind == "task"
        if job.kind == "message":
            rows.update([job.id], state="queued")
            self._draft.add(Post(as_message(job)))
        else:
            at = state.last_due_at = _following(state.last_due_at, now)
            # Unscheduling its key would delete it, and leave no notice that its place is free.
            rows.update([job.id], state="publishing", available_at=at, due_at=at, key=None)
        self._placed, state.turns = self._placed + 1, state.turns + 1
        share.served_at, share.turn = now, state.turns
        state.count_place(self._rate, self._leeway, now)
        share.count_place(self._share_rate, self._leeway, now)
        state.may_lend |= job.kind in SAGA_KINDS
        return job.id

    # Loans

    def _lend(self) -> datetime | None:
        """Let each saga lend its place to a call that it waits for. Returns when to try again."""
        state, ceilings, times = self._state, self._ceilings, []
        counts_places = ceilings.concurrency or ceilings.concurrency_per_share
        if counts_places and state.may_lend and state.has_nested_calls:
            waits = Waits(self._rows)
            holders = waits.holders(self._name)
            self._in_loans |= holders
            waits.read(lenders := [each for each in holders if each not in state.loans])
            times = [self._lend_from(each, waits) for each in lenders]
        state.may_lend = any(times)
        return _first(*times)

    def _lend_from(self, lender: str, waits: Waits) -> datetime | None:
        again = None
        for holder, text in waits.wanted_by(lender, self._name):
            if self._opens() > self._now:
                return self._opens()
            share = self._rows.share(self._name, text, self._now)
            if share.paused or (text not in self._shares_of(lender) and self._room_in(text) <= 0):
                continue
            if self._opens(share) > self._now:
                again = _first(again, self._opens(share))
            elif not (waiting := self._rows.next_of_holder(holder, self._name, text)):
                continue
            elif borrower := self._place(waiting, share):
                self._state.loans[lender], self._in_loans[borrower] = borrower, text
                self._rows.save_shares(self._name, [share])
                return None
            else:
                again = _first(again, self._now + _WHILE_LOCKED)
        return again

    def _shares_of(self, holder: str) -> set[str]:
        """Return the shares in which a place counts: its holder's, and those of its lenders."""
        lenders = (each for each, borrower in self._state.loans.items() if borrower == holder)
        return {self._in_loans[holder]}.union(*map(self._shares_of, lenders))

    # What is free

    def _opens(self, share: ShareState | None = None) -> datetime:
        if share is None:
            return self._state.next_place(self._rate, self._leeway)
        return share.next_place(self._share_rate, self._leeway)

    def _is_full(self) -> bool:
        # Tasks that piled up in a busy queue would only be sent back when they came to start.
        if self._rate and self._unstarted >= self._rate.most:
            return True
        most = self._ceilings.concurrency
        return most is not None and self._taken - len(self._state.loans) >= most

    def _room_in(self, share: str) -> float:
        if (most := self._ceilings.concurrency_per_share) is None:
            return math.inf
        borrowed = sum(
            self._in_loans[borrower] == share and share in self._shares_of(lender)
            for lender, borrower in self._state.loans.items()
        )
        return most - self._rows.count_placed(self._name, share) + borrowed

    @cached_property
    def _taken(self) -> int:
        return self._rows.count_placed(self._name) if self._ceilings.concurrency else 0

    @cached_property
    def _unstarted(self) -> int:
        """Leave out the tasks whose start we would not hear of, and those that seem stuck."""
        if self._rate is None:
            return 0
        settings = self._draft.setup.settings
        queues = Queues(settings, self._store, self._now, alive_at=EARLIEST)
        since = self._now - timedelta(seconds=settings.call_lease)
        found = list(self._rows.unstarted(self._name, since))
        return sum(count for queue, count in found if queue is None or queues.is_leased(queue))
