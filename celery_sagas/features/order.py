"""Keeping a row behind the older, unfinished work of its saga.

A timeout waits for all of it. A message that was claimed out of turn waits only for what it can
pull forward, as it would not have waited for a retry in its own turn either.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from celery_sagas.core import lanes
from celery_sagas.core.route import Routed, route
from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.runtime import Runtime
from celery_sagas.store.dialects.base import Rows
from celery_sagas.store.store import Store

_MOST_READ, _MOST_DECODED = 200, 1000


class _Older(NamedTuple):
    at: datetime
    seq: int
    # Whether a timeout waits for it, and whether it can be claimed now.
    holds: bool
    free: bool


@dataclass
class Verdict:
    # Rows that must step back, and rows that need only go back to their places.
    blocked: set[int] = field(default_factory=set)
    early: set[int] = field(default_factory=set)
    # The times and numbers of ready rows that come before them.
    ahead: set[tuple[datetime, int]] = field(default_factory=set)


def check(runtime: Runtime, batch: Sequence[Routed], *, in_turn: bool) -> Verdict:
    """It takes no lock, or waiting timeouts would keep a saga from the rows that they wait for.

    The batch's own rows are handled in order of time, so they cannot be overtaken.
    """
    verdict = Verdict()
    subjects = [each for each in batch if each.is_timed or (each.addresses and not in_turn)]
    if not subjects:
        return verdict
    search = _Search(runtime, subjects, [each.row.seq for each in batch])
    search.run()
    for subject in subjects:
        row = subject.row
        for older in search.older_than(subject):
            if subject.is_timed and older.at == row.ordered_at:
                continue
            if older.free:
                verdict.ahead.add(older[:2])
            if older.holds if subject.is_timed else older.free:
                (verdict.blocked if subject.is_timed else verdict.early).add(row.seq)
    if search.unfinished:
        (verdict.early if search.recorded else verdict.blocked).update(s.row.seq for s in subjects)
    return verdict


class _Search:
    def __init__(self, runtime: Runtime, subjects: list[Routed], own: list[int]) -> None:
        self._runtime = runtime
        self._own = own
        self._timed = [each.row for each in subjects if each.is_timed]
        self._before = max(each.row.ordered_at for each in subjects)
        addresses = {address for each in subjects for address in each.addresses}
        self._by_hash = {lanes.hash_of(address.key): address.key for address in addresses}
        sagas = filter(None, map(runtime.registry.saga, {each.saga_type for each in addresses}))
        self._lanes = {saga.name: lanes.trusted(runtime.registry, [saga]) for saga in sagas}
        self._ours = {k: v for each in self._lanes.values() for k, v in each.items()}
        # By a key and a saga's name or a lane; by a key alone for rows that were left unread.
        self._found: defaultdict[tuple[object, object], list[_Older]] = defaultdict(list)
        self._earlier: dict[str, datetime] = {}
        # Whether there was too much to decode, and whether the next search will have less.
        self.unfinished = self.recorded = False

    def run(self) -> None:
        runtime, undecoded = self._runtime, []
        with runtime.connect() as store, store.sql.for_queue(runtime.settings.idle_timeout):
            in_use, asked = store.sql.lanes(), self._ask(store)
            due = (lane for lane, first in in_use if first and first <= self._before)
            if unknown := [lane for lane in due if lanes.needs_decoding(lane, self._ours)]:
                undecoded = store.order.undecoded(unknown, self._before, self._own, _MOST_DECODED)
                # Again, so that a row that was routed meanwhile shows in one answer or the other.
                asked = self._ask(store)
            self._read(store, *asked)
        routes = [(row, self._decode(row, free)) for row, free in undecoded]
        if len(routes) == _MOST_DECODED:
            self.unfinished = True
            self.recorded = runtime.transact_in_worker(partial(_record, routes))

    def older_than(self, subject: Routed) -> Iterator[_Older]:
        row, names = subject.row, self._runtime.registry.saga_names
        if (
            subject.is_timed
            and self._earlier.get(str(row.saga_id), row.ordered_at) < row.ordered_at
        ):
            yield _Older(self._earlier[str(row.saga_id)], 0, holds=True, free=False)
        for saga_type, key in subject.addresses:
            stored = names(saga_type)
            for place in (*stored, *self._lanes.get(stored[0], {}).values(), None):
                for older in self._found.get((key, place), ()):
                    if older[:2] >= (row.ordered_at, row.seq):
                        break
                    yield older

    def _ask(self, store: Store) -> tuple[list[tuple[str, list[Any], Rows]], Rows]:
        """In the order that rows move between them, so that none slips through."""
        hashes, keys = list(self._by_hash), list(self._by_hash.values())
        older = [
            (source, wanted, store.order.older(source, wanted, self._before, self._own, _MOST_READ))
            for source, wanted in (("hinted", hashes), ("waiting", keys), ("named", keys))
        ]
        sagas, firing = [str(r.saga_id) for r in self._timed], [r.message_id for r in self._timed]
        return older, store.order.earlier_timeouts(sagas, self._before, firing) if sagas else ()

    def _read(self, store: Store, asked: list[tuple[str, list[Any], Rows]], earlier: Rows) -> None:
        self._earlier = {row[0]: row[1] for row in earlier}
        for source, wanted, answer in asked:
            while rows := list(answer):
                for key, place, seq, at, kind, free in rows:
                    older = _Older(at, seq, kind != "timeout", bool(free))
                    self._found[self._by_hash.get(key, key), place].append(older)
                if len(rows) < _MOST_READ:
                    break
                # The last key has more, which is taken to come straight after what was read.
                self._found[self._by_hash.get(key, key), None].append(_Older(at, seq, True, False))
                if not (wanted := list(set(wanted) - {row[0] for row in rows})):
                    break
                answer = store.order.older(source, wanted, self._before, self._own, _MOST_READ)
        for found in self._found.values():
            found.sort()

    def _decode(self, row: StoredMessage, free: bool) -> list[Address] | None:
        try:
            addresses = route(self._runtime.registry, row).addresses
        except Exception:
            # A row that cannot be read or has no key is on its way to the failed list.
            return None
        for saga_type, key in addresses:
            insort(self._found[key, saga_type], _Older(row.ordered_at, row.seq, True, free))
        return addresses


def _record(routes: list[tuple[StoredMessage, list[Address] | None]], store: Store) -> bool:
    locked = store.order.lock_unclaimed([row.seq for row, _ in routes])
    store.order.record([each for each in routes if each[0].seq in locked])
    return bool(locked)
