"""Finding the unfinished work that a row must not overtake."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_sagas.engine import lanes
from celery_sagas.engine.rows import Address, StoredMessage
from celery_sagas.store.columns import Name, UtcTime
from celery_sagas.store.dialects.base import ALL_LANES, Part, Rows, Sql, columns_of, rows_as
from celery_sagas.store.messages import STEPPED_BACK, UNLEASED
from celery_sagas.store.sql import (
    ENDPOINT,
    MOST,
    NOW,
    among,
    belongs_here,
    delete_using,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import messages, timeouts, waits

_m, _w, _t = messages.c, waits.c, timeouts.c
_BEFORE = sa.func.coalesce(sa.bindparam("before", type_=UtcTime()), NOW, type_=UtcTime())
_OLDER = (_m.ordered_at <= _BEFORE, _m.failed_at.is_(None), sa.not_(among(_m.seq, "own")))
READY, RESTING = 1, 2
_FREE = sa.case(
    (sa.not_(UNLEASED), 0), (_m.available_at <= NOW, READY), (STEPPED_BACK, RESTING), else_=0
)
_KIND = sa.case((_m.held == sa.true(), "held"), else_=sa.type_coerce(_m.kind, sa.String))


_OF_MESSAGE = {"at": _m.ordered_at, "kind": _KIND, "free": _FREE, "available_at": _m.available_at}
# Where a row's saga is named: by its hint, in the waits, or in the row itself.
SOURCES = ("hinted", "waiting", "named")
_NO_TEXT, _NO_NUMBER = sa.literal_column("''", Name()), sa.literal_column("0", sa.BigInteger())


class Found(NamedTuple):
    """A row of ``Order.older``'s answer. Its source says which of the fields are set."""

    # One of ``SOURCES``, for an unfinished message; or "lane" or "timeout".
    source: str
    # For "waiting" and "named".
    key: str
    saga_type: str
    # For "hinted". A "lane" has only the second, and may hold older rows that have no hint.
    key_hash: int
    lane: int
    # For "timeout": the saga that has an earlier one.
    saga_id: str
    seq: int
    at: datetime
    # "held", "timeout" or any other kind of message.
    kind: str
    # Whether it can be claimed now: 0, READY, or RESTING if it has only stepped back.
    free: int
    available_at: datetime


def _select(source: str, **given: Any) -> sa.Select[Any]:
    blank: dict[str, Any] = dict.fromkeys(Found._fields, _NO_NUMBER)
    blank |= dict.fromkeys(("key", "saga_type", "saga_id", "kind"), _NO_TEXT)
    blank["available_at"] = given["at"]
    columns = blank | given | {"source": sa.literal_column(f"'{source}'", sa.String())}
    return sa.select(*(column.label(name) for name, column in columns.items()))


def _older(source: str, by: Any, wanted: str, *conditions: Any, **names: Any) -> sa.Select[Any]:
    found = _select(source, **names, seq=_m.seq, **_OF_MESSAGE)
    found = found.where(among(by, wanted), *conditions, *_OLDER)
    return found.order_by(by, _m.ordered_at, _m.seq).limit(MOST)


def _waiting() -> sa.Select[Any]:
    """It has no join, since a plan made while the tables were small would read every message."""

    def of_message(column: Any, *conditions: Any) -> Any:
        found = sa.select(column).where(_m.seq == _w.message_seq, *conditions)
        return using(found, messages).scalar_subquery()

    read = {name: of_message(column) for name, column in _OF_MESSAGE.items()}
    found = _select("waiting", key=_w.key, saga_type=_w.saga_type, seq=_w.message_seq, **read)
    is_older = of_message(_m.seq, *_OLDER).is_not(None)
    found = found.where(among(_w.key, "keys"), belongs_here(waits), is_older)
    return found.order_by(_w.key, found.selected_columns.at, _w.message_seq).limit(MOST)


_HERE, _UNROUTED = belongs_here(messages), _m.routed == sa.false()
_HINTED = _older(
    "hinted", _m.key_hash, "hashes", _HERE, _UNROUTED, key_hash=_m.key_hash, lane=_m.lane
)
_NAMED = _older("named", _m.key, "keys", _HERE, key=_m.key, saga_type=_m.saga_type)
_BY_SOURCE = {
    "hinted": using(_HINTED, messages, "messages_key_hash"),
    "waiting": _waiting(),
    "named": using(_NAMED, messages, "messages_key"),
}
_EARLIER_TIMEOUTS = using(
    _select("timeout", saga_id=_t.saga_id, at=sa.func.min(_t.due_at))
    .where(among(_t.saga_id, "ids"), _t.due_at < _BEFORE, _t.status != "failed")
    .where(sa.not_(among(_t.trigger_id, "firing")))
    .group_by(_t.saga_id),
    timeouts,
    "timeouts_saga",
)


@cache
def _check(dialect: type[Sql], has_timeouts: bool) -> sa.Executable:
    """Make the one statement that looks in every place, and so sees them all at one moment."""
    in_use = dialect.lanes_query.subquery("in_use").c
    is_other = _m.lane == in_use.id, _m.available_at <= _BEFORE, sa.not_(among(_m.seq, "own"))
    other = sa.select(_m.seq).where(_m.endpoint == ENDPOINT, *is_other)
    other = using(other, messages, "messages_lane").order_by(_m.lane, _m.available_at).limit(1)
    is_needed = sa.and_(in_use.first <= _BEFORE, sa.not_(among(in_use.id, "hinted_lanes")))
    parts = [
        *(sa.select(each.subquery()) for each in _BY_SOURCE.values()),
        _select("lane", lane=in_use.id, at=in_use.first).where(
            sa.case((is_needed, other.scalar_subquery())).is_not(None)
        ),
        *[_EARLIER_TIMEOUTS] * has_timeouts,
    ]
    return one_plan(sa.union_all(*parts), only_if=not has_timeouts)


_UNDECODED = using(
    sa.select(*columns_of(messages, StoredMessage), _FREE)
    .where(_m.endpoint == ENDPOINT, among(_m.lane, "lanes"), _m.available_at <= _BEFORE)
    .where(_m.routed == sa.false(), sa.not_(among(_m.seq, "own")))
    .limit(MOST),
    messages,
    "messages_lane",
)
_UNCLAIMED = using(
    sa.select(_m.seq)
    .where(among(_m.seq, "seqs"), _m.token.is_(None), _m.routed == sa.false())
    .with_for_update(skip_locked=True),
    messages,
)
_UPDATE = update_using(messages).where(among(_m.seq, "seqs"))
_FORGET = delete_using(waits).where(among(_w.message_seq, "seqs"))


@dataclass
class _Wait:
    message_seq: int
    saga_type: str
    key: str


@dataclass
class Question:
    """What is older than some claimed rows, of which the latest has the time ``before``?"""

    keys: Collection[str]
    hashes: Collection[int]
    # None stands for the database's time.
    before: datetime | None
    # The claimed rows' numbers, and those of them that fire a timeout or a deadline.
    own: Collection[int]
    timed: Collection[StoredMessage] = ()
    # The lanes whose rows are all found by their keys or hashes.
    hinted_lanes: Collection[int] = ()
    # The ranges of lanes in which the sagas' other rows may be.
    ranges: Collection[tuple[int, int]] = (ALL_LANES,)


def _found(rows: Rows) -> Iterator[Found]:
    """A generator, so that the statement can share a round trip with later ones."""
    yield from map(Found._make, rows)


class Order(Part):
    def older(self, asked: Question, most: int) -> Iterator[Found]:
        """Answer the question with one statement. Each of ``SOURCES`` gives up to ``most`` rows."""
        statement = _check(type(self._sql), bool(asked.timed))
        ids, firing = [e.saga_id for e in asked.timed], [e.message_id for e in asked.timed]
        more = {"hinted_lanes": list(asked.hinted_lanes), "ids": ids, "firing": firing}
        lows, highs = ([each[end] for each in asked.ranges] for end in (0, 1))
        return self._ask(statement, asked, most=most, lows=lows, highs=highs, **more)

    def page(self, source: str, asked: Question, most: int) -> list[Found]:
        """Return one source's first rows, by key and then oldest first."""
        return list(self._ask(_BY_SOURCE[source], asked, most=most))

    def _ask(self, statement: sa.Executable, asked: Question, **more: Any) -> Iterator[Found]:
        lists = {name: list(getattr(asked, name)) for name in ("keys", "hashes", "own")}
        return _found(self._sql.ask(statement, before=asked.before, **lists, **more))

    def undecoded(
        self, in_lanes: list[int], before: datetime | None, own: list[int], most: int
    ) -> list[tuple[StoredMessage, bool]]:
        """Rows whose sagas are known only by decoding them, and whether they can be claimed."""
        found = list(self._sql.ask(_UNDECODED, lanes=in_lanes, before=before, own=own, most=most))
        rows = rows_as(StoredMessage, (row[:-1] for row in found))
        return [(row, bool(each[-1])) for row, each in zip(rows, found, strict=True)]

    def lock_unclaimed(self, seqs: list[int]) -> set[int]:
        return {seq for (seq,) in self._sql.ask(_UNCLAIMED, seqs=seqs)}

    def record(self, routes: Sequence[tuple[StoredMessage, Collection[Address] | None]]) -> None:
        """Note the sagas of locked rows. None is for a row whose sagas cannot be found."""
        found = [_Wait(row.seq, *each) for row, addresses in routes for each in addresses or ()]
        self._sql.insert(waits, found)
        marked = sorted((row.type, addresses is not None, row.seq) for row, addresses in routes)
        for (name, routed), group in groupby(marked, lambda each: each[:2]):
            lane = lanes.lane_of(name, lanes.RECORDED)
            self._sql.do(_UPDATE, seqs=[each[2] for each in group], routed=routed, lane=lane)

    def forget(self, rows: Iterable[StoredMessage]) -> None:
        if seqs := [row.seq for row in rows if row.routed and row.key is None]:
            self._sql.do(_FORGET, seqs=seqs)
