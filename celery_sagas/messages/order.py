"""Keeping a row behind the older, unfinished work of its saga.

A timeout waits for all of it, and so does a message, unless its saga has ``ordered=False``. Such a
message, if it was claimed out of turn, waits only for what it can pull forward, as it would not
have waited for a retry in its own turn either.
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from celery_sagas.api.lookups import lock_name, saga_name_in
from celery_sagas.api.times import EARLIEST, NEVER
from celery_sagas.engine import lanes
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.route import Routed, route
from celery_sagas.engine.rows import Address, StoredMessage
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.runtime import Runtime
from celery_sagas.store.order import READY, SOURCES, Found, Question
from celery_sagas.store.store import Store

_MOST_READ, _MOST_DECODED = 200, 1000


class _Older(NamedTuple):
    at: datetime
    seq: int
    # "held", "timeout" or any other kind of row.
    kind: str
    # Whether it can be claimed now: 0, READY, or RESTING if it has only stepped back.
    free: int
    available_at: datetime = EARLIEST


@dataclass
class Verdict:
    # Rows that must step back, and rows that need only go back to their places.
    blocked: set[int] = field(default_factory=set)
    early: set[int] = field(default_factory=set)
    # The times and numbers of ready rows that come before them.
    ahead: set[tuple[datetime, int]] = field(default_factory=set)


def check(runtime: Runtime, batch: Sequence[Routed], *, in_turn: bool) -> Verdict:
    """Find the batch's rows that must wait for older work of their sagas.

    This takes no lock, or waiting timeouts would keep a saga from the rows that they wait for. The
    batch's own rows are handled in order of time, so they cannot be overtaken.
    """
    verdict = Verdict()
    subjects = [each for each in batch if each.waits_for_older or (each.addresses and not in_turn)]
    if not subjects:
        return verdict
    search = _Search(runtime, subjects, [each.row.seq for each in batch])
    search.run()
    if search.found_nothing:
        return verdict
    # The sagas of the batch's own rows that are not going to run.
    stopped: dict[Address, set[int]] = {}
    for subject in subjects:
        addresses = search.addresses_of(subject)
        fate = _judge(subject, sorted(search.older_than(subject)), verdict)
        if fate is None:
            fate = next((stopped[each] for each in addresses if each in stopped), None)
        if fate is not None:
            fate.add(subject.row.seq)
            stopped.update(dict.fromkeys(addresses, fate))
    if search.unfinished:
        (verdict.early if search.recorded else verdict.blocked).update(s.row.seq for s in subjects)
    return verdict


def may_overtake(runtime: Runtime, batch: Sequence[Routed], store: Store) -> Iterator[bool]:
    """For rows that are not stored, and so are the newest: yield true if any may have to wait.

    The statement is sent with the store's next round trip.
    """
    subjects = [each for each in batch if each.waits_for_older]
    return _Search(runtime, subjects, []).glance(store) if subjects else iter(())


def is_still_first(draft: Draft, routed: Routed) -> bool:
    """With its sagas locked: whether no held row can have become ready for them since the check."""
    for address in routed.addresses:
        if draft.indexed and routed.is_ordered and _may_release(draft, address):
            return False
        if address in draft.ahead:
            return False
        if _has_held(draft, routed, address):
            saga, is_value = (
                draft.sagas[address],
                address.saga_type != saga_name_in(address.saga_type),
            )
            has_just_ended = saga.status == "completed" and saga.completed_at == draft.now
            has_just_ended &= saga is not draft.loaded.sagas.get(address)
            is_open = (saga.status == "live" and not saga.is_stopped) or has_just_ended
            if is_open or (is_value and draft.indexed):
                return False
    if routed.values is None:
        return True
    [address] = routed.addresses
    return draft.indexed.get(address, draft.loaded.values[address]) <= routed.values


def _has_held(draft: Draft, routed: Routed, address: Address) -> bool:
    """Whether older rows are held for the saga, besides those that its run has left for another."""
    if (newest := routed.held_for.get(address)) is None or address in draft.held:
        return address in draft.held
    passed_over = draft.sagas[address].meta.passed_over
    return passed_over is None or newest > passed_over


def _may_release(draft: Draft, address: Address) -> bool:
    """Whether the batch has indexed the saga under values for which messages may be held."""
    values = draft.indexed.get(address)
    saga = values and draft.setup.registry.saga(address.saga_type)
    return bool(values and saga and any(field in saga.sent_by for field, _ in values))


def _note_held(subject: Routed, address: Address, held: _Older) -> None:
    at = NEVER if held.available_at == NEVER else held.at
    subject.held_for = {**subject.held_for, address: max(at, subject.held_for.get(address, at))}


def _judge(subject: Routed, found: list[_Older], verdict: Verdict) -> set[int] | None:
    """Returns the set that the row belongs in, if it cannot run now."""
    fate = None
    for older in found:
        if subject.is_timed:
            if older.at < subject.row.ordered_at:
                verdict.ahead.update([older[:2]] if older.free == READY else [])
                fate = fate if older.kind == "timeout" else verdict.blocked
        elif older.free == READY or (older.free and subject.is_ordered):
            verdict.ahead.add(older[:2])
            fate = verdict.early
        elif subject.is_ordered:
            subject.blocked_until = older.available_at
            return verdict.blocked
    return fate


class _Search:
    def __init__(self, runtime: Runtime, subjects: list[Routed], own: list[int]) -> None:
        self._runtime = runtime
        self._own = own
        self._subjects = subjects
        # By each saga, the values under which messages by lookup would wait for it.
        self._values: dict[Address, list[Address]] = {}
        self._by_hash: dict[int, str] = {}
        names = {address.saga_type for each in subjects for address in each.addresses}
        self._sagas = list(filter(None, map(runtime.registry.saga, map(saga_name_in, names))))
        self._lanes = {saga.name: lanes.trusted(runtime.registry, [saga]) for saga in self._sagas}
        self._ours = {k: v for each in self._lanes.values() for k, v in each.items()}
        # By a key and a saga's name or a lane; by a key alone for rows that were left unread.
        self._found: defaultdict[tuple[object, object], list[_Older]] = defaultdict(list)
        self._earlier: dict[str, datetime] = {}
        # Whether there was too much to decode, and whether the next search will have less.
        self.unfinished = self.recorded = False

    def run(self) -> None:
        runtime, undecoded = self._runtime, []
        with runtime.connect_for_queue() as store:
            self._read_values(store)
            before = max(each.row.ordered_at for each in self._subjects)
            answer = list(store.order.older(asked := self._question(before), _MOST_READ))
            if unknown := [row.lane for row in answer if self._is_undecoded(row)]:
                undecoded = store.order.undecoded(unknown, asked.before, self._own, _MOST_DECODED)
                # Again, so that a row that was routed meanwhile shows in one answer or the other.
                answer = list(store.order.older(asked, _MOST_READ))
            self._read(store, asked, answer)
        routes = [(row, self._decode(row, free)) for row, free in undecoded]
        if len(routes) == _MOST_DECODED:
            self.unfinished = True
            self.recorded = runtime.transact_in_worker(partial(_record, routes))

    def glance(self, store: Store) -> Iterator[bool]:
        """Yield true for each sign that the sagas have work that is due by now."""
        if any(saga.sent_by for saga in self._sagas):
            return iter([True])
        answer = store.order.older(self._question(None), 1)
        return (row.source != "lane" or self._is_undecoded(row) for row in answer)

    @property
    def found_nothing(self) -> bool:
        return not (self._found or self._earlier or self.unfinished)

    def addresses_of(self, subject: Routed) -> list[Address]:
        held_under = (value for each in subject.addresses for value in self._values.get(each, ()))
        return [*subject.addresses, *held_under] if self._values else subject.addresses

    def _read_values(self, store: Store) -> None:
        """Find the values by which messages could be sent to the sagas."""
        sagas = {name: saga for saga in self._sagas if saga.sent_by for name in saga.names}
        if not sagas:
            return
        wanted = {a for each in self._subjects for a in each.addresses if a.saga_type in sagas}
        values = dict(LookupRows(store.sql).values_of(wanted))
        for address, held in values.items():
            saga = sagas[address.saga_type]
            used = (each for each in held if each[0] in saga.sent_by)
            self._values[address] = [Address(lock_name(saga.name, by), text) for by, text in used]
        for subject in self._subjects:
            subject.values = values.get(subject.addresses[0]) if subject.is_timed else None

    def older_than(self, subject: Routed) -> Iterator[_Older]:
        row, names = subject.row, self._runtime.registry.saga_names
        earlier = self._earlier.get(str(row.saga_id), row.ordered_at)
        if subject.is_timed and earlier < row.ordered_at:
            # If that one is held because its saga is stopped, this one is to be held behind it.
            others = self._found.get((row.key, row.saga_type), ())
            if not any((each.kind, each.at) == ("held", earlier) for each in others):
                yield _Older(earlier, 0, "earlier timeout", 0)
        for saga_type, key in self.addresses_of(subject):
            stored = names(saga_type)
            for place in (*stored, *self._lanes.get(stored[0], {}).values(), None):
                for older in self._found.get((key, place), ()):
                    if older[:2] >= (row.ordered_at, row.seq):
                        break
                    if older.kind == "held":
                        _note_held(subject, Address(saga_type, key), older)
                    else:
                        yield older

    def _is_undecoded(self, row: Found) -> bool:
        return row.source == "lane" and lanes.needs_decoding(row.lane, self._ours)

    def _question(self, before: datetime | None) -> Question:
        keys = {key for subject in self._subjects for _, key in self.addresses_of(subject)}
        self._by_hash = {lanes.hash_of(key): key for key in keys}
        timed = [each.row for each in self._subjects if each.is_timed]
        where = self._ours.values(), lanes.unhinted_ranges(self._ours)
        return Question(keys, self._by_hash.keys(), before, self._own, timed, *where)

    def _read(self, store: Store, asked: Question, answer: list[Found]) -> None:
        self._earlier = {row.saga_id: row.at for row in answer if row.source == "timeout"}
        for source in SOURCES:
            rows = [row for row in answer if row.source == source]
            self._note(rows)
            if len(rows) == _MOST_READ:
                self._read_in_pages(store, source, asked)
        for found in self._found.values():
            found.sort()

    def _read_in_pages(self, store: Store, source: str, asked: Question) -> None:
        """Read a source in which some saga's backlog has crowded out the other sagas' rows."""
        left = dict(self._by_hash)
        while left:
            asked = replace(asked, keys=left.values(), hashes=left.keys())
            self._note(rows := store.order.page(source, asked, _MOST_READ))
            if len(rows) < _MOST_READ:
                return
            # The last key has more, which is taken to come straight after what was read.
            last = rows[-1]
            rest = _Older(last.at, last.seq, "unread", 0)
            if last.kind == "held":
                rest = rest._replace(kind="held", available_at=last.available_at)
            self._found[self._key_of(last), None].append(rest)
            done = set(map(self._key_of, rows))
            left = {hashed: key for hashed, key in left.items() if key not in done}

    def _note(self, rows: list[Found]) -> None:
        for row in rows:
            place = row.lane if row.source == "hinted" else row.saga_type
            self._found[self._key_of(row), place].append(
                _Older(row.at, row.seq, row.kind, row.free, row.available_at)
            )

    def _key_of(self, row: Found) -> str:
        return self._by_hash[row.key_hash] if row.source == "hinted" else row.key

    def _decode(self, row: StoredMessage, free: bool) -> list[Address] | None:
        try:
            addresses = route(self._runtime.registry, row).addresses
        except Exception:
            # A row that cannot be read or has no key is on its way to the failed list.
            return None
        for saga_type, key in addresses:
            insort(
                self._found[key, saga_type], _Older(row.ordered_at, row.seq, row.kind, int(free))
            )
        return addresses


def _record(routes: list[tuple[StoredMessage, list[Address] | None]], store: Store) -> bool:
    locked = store.order.lock_unclaimed([row.seq for row, _ in routes])
    store.order.record([each for each in routes if each[0].seq in locked])
    return bool(locked)
