"""The SQL on a limit's registers, and on the jobs that wait for its places or hold them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_sagas.engine.rows import ENDED, PLACED, SAGA_KINDS
from celery_sagas.limits.state import LimitState, ShareState
from celery_sagas.store.dialects.base import Part, Rows
from celery_sagas.store.registers import Registers
from celery_sagas.store.sql import (
    ENDPOINT,
    MOMENT,
    MOST,
    NOW,
    among,
    delete_using,
    one_of,
    update_using,
    using,
)
from celery_sagas.store.tables import registers, tasks

_r, _t, _members = registers.c, tasks.c, tasks.alias("members").c
_LIMIT = sa.bindparam("of_limit", type_=_t.limit_name.type)


_SHARE = sa.select(_r.value, _r.turn_at)
_NAMED = _r.endpoint == ENDPOINT, _r.kind == "share", among(_r.name, "names")
_OF_LIMIT = _r.endpoint == ENDPOINT, _r.limit_name == _LIMIT
_SHARES = using(_SHARE.where(*_NAMED), registers)
_ALL_SHARES = using(_SHARE.where(*_OF_LIMIT), registers, "registers_turn")
_FIRST_SHARE = _ALL_SHARES.where(_r.turn_at.is_not(None)).order_by(_r.turn_at, _r.turn).limit(1)
_FORGET_SHARES = delete_using(registers).where(*_NAMED)
_WAKE_SHARES = (
    update_using(registers, "registers_turn")
    .where(*_OF_LIMIT, sa.or_(_r.turn_at.is_(None), _r.turn_at > MOMENT))
    .values(turn_at=MOMENT)
)
_NOW = sa.select(NOW)

_NOTICES = using(
    sa.select(*_t["id", "share", "state", "holder_id"])
    .where(_t.notice_for == _LIMIT, _t.endpoint == ENDPOINT)
    .limit(MOST),
    tasks,
    "tasks_notice",
)
_LOCK_NOTICES = _NOTICES.with_for_update(skip_locked=True)
_CLEAR = update_using(tasks).where(among(_t.id, "ids")).values(notice_for=None)
_CLEAR_ENDED = _CLEAR.values(limit_name=None, share="")


def _in_limit(states: Collection[str], *columns: Any) -> sa.Select[Any]:
    found = _t.limit_name == _LIMIT, _t.endpoint == ENDPOINT, one_of(_t.state, states)
    return using(sa.select(*columns).select_from(tasks).where(*found), tasks, "tasks_limit")


_IN_SHARE = _t.share == sa.bindparam("of_share")
_IN_TURN = _t.limit_rank, _t.due_at, _t.id
_NEXT = _in_limit(["waiting"], _t.id, _t.due_at).where(_IN_SHARE).order_by(*_IN_TURN).limit(2)
_PLACED = _in_limit(PLACED, sa.func.count())
_PLACED_IN_SHARE = _PLACED.where(_IN_SHARE)
_STARTED_MEMBER = _members.started_at.is_not(None)
_UNSTARTED = (
    _in_limit(("publishing", "queued"), _t.queue, sa.func.count())
    .where(_t.kind == "task", _t.started_at.is_(None), _t.due_at > MOMENT)
    .where(~sa.exists().where(_members.job_id == _t.id, _STARTED_MEMBER))
    .group_by(_t.queue)
)
_HAS_STARTED = sa.select(_t.id).where(_t.job_id == sa.bindparam("job"), _t.started_at.is_not(None))
_HAS_STARTED = using(_HAS_STARTED.limit(1), tasks, "tasks_job")

# A task stands for a saga once a workflow that it has started has made a limited call.
_HAS_CALLS_BELOW = sa.exists().where(_members.holder_id == _t.id)
_IS_SAGA = one_of(_t.kind, SAGA_KINDS) | _HAS_CALLS_BELOW
_IS_PLACED = one_of(_t.state, PLACED)
_SAGAS = _in_limit(PLACED, _t.id, _t.share).where(_IS_SAGA).order_by(_t.id)
_STILL_PLACED = using(sa.select(_t.id, _t.share).where(among(_t.id, "ids"), _IS_PLACED), tasks)


def _under_holders(*columns: Any) -> sa.Select[Any]:
    return using(sa.select(*columns).where(among(_t.holder_id, "ids")), tasks, "tasks_holder")


_AWAITED = _under_holders(_t.holder_id, _t.limit_name, _t.share).where(_t.state == "waiting")
_AWAITED = _AWAITED.distinct()
_SAGAS_BELOW = _under_holders(_t.holder_id, _t.id).where(_IS_PLACED, _IS_SAGA)
_NEXT_OF_HOLDER = (
    _under_holders(_t.id)
    .where(_t.state == "waiting", _t.limit_name == _LIMIT, _IN_SHARE)
    .order_by(*_IN_TURN)
    .limit(2)
)


class Notice(NamedTuple):
    """A job that has begun to wait, or has given up its place, since its limit last looked."""

    id: str
    share: str
    state: str
    holder_id: str | None


class Glance(NamedTuple):
    """Enough to tell, without its lock, whether a limit has anything to do."""

    now: datetime
    state: LimitState
    has_notices: bool
    next_turn: datetime | None


@dataclass
class _ShareRegister:
    kind: str
    name: str
    value: dict[str, Any]
    limit_name: str
    turn_at: datetime | None
    turn: int


class LimitRows(Part):
    """A limit's shares change only under its lock, which is taken before any of its jobs'."""

    def read(self, name: str) -> LimitState:
        return LimitState.model_validate(Registers(self._sql).read("limit", name))

    def lock(self, name: str) -> LimitState:
        return LimitState.model_validate(Registers(self._sql).lock("limit", name))

    def save(self, name: str, state: LimitState) -> None:
        Registers(self._sql).save("limit", name, state.stored())

    def read_with_time(self, name: str) -> tuple[LimitState, datetime]:
        asked = self._sql.ask(_NOW)
        state, [(now,)] = self.read(name), asked
        return state, now

    def glance(self, name: str) -> Glance:
        notices = self._sql.ask(_NOTICES, of_limit=name, most=1)
        first = self._sql.ask(_FIRST_SHARE, of_limit=name)
        state, now = self.read_with_time(name)
        return Glance(now, state, bool(list(notices)), next((at for _, at in first), None))

    # Shares

    def shares(self, name: str, shares: Collection[str]) -> dict[str, ShareState]:
        """Read those of the shares that are stored."""
        names = [_register_of(name, each) for each in shares]
        return _as_shares(self._sql.ask(_SHARES, names=names)) if names else {}

    def share(self, name: str, share: str, now: datetime) -> ShareState:
        """Read a share, or make one whose turn is now."""
        return self.shares(name, [share]).get(share) or ShareState(share=share, turn_at=now)

    def all_shares(self, name: str) -> dict[str, ShareState]:
        return _as_shares(self._sql.ask(_ALL_SHARES, of_limit=name))

    def first_share(self, name: str) -> ShareState | None:
        """Read the share whose turn is the earliest."""
        return next(iter(_as_shares(self._sql.ask(_FIRST_SHARE, of_limit=name)).values()), None)

    def save_shares(self, name: str, shares: Collection[ShareState]) -> None:
        rows = [
            _ShareRegister(
                "share",
                _register_of(name, each.share),
                each.stored(),
                name,
                each.turn_at,
                each.turn,
            )
            for each in shares
        ]
        self._sql.insert(registers, rows, "replace", ("endpoint", "kind", "name"))

    def forget_share(self, name: str, share: str) -> None:
        self._sql.do(_FORGET_SHARES, names=[_register_of(name, share)])

    def wake_shares(self, name: str, now: datetime) -> None:
        """Have every share looked at again, because the ceilings have changed."""
        self._sql.do(_WAKE_SHARES, of_limit=name, moment=now)

    # Jobs

    def take_notices(self, name: str, most: int) -> list[Notice]:
        """Clear a limit's notices and return them, oldest first. Ended jobs lose their share."""
        found = self._sql.ask(_LOCK_NOTICES, of_limit=name, most=most)
        notices = sorted(Notice(*row) for row in found)
        for statement, has_ended in ((_CLEAR, False), (_CLEAR_ENDED, True)):
            if ids := [each.id for each in notices if (each.state in ENDED) == has_ended]:
                self._sql.do(statement, ids=ids)
        return notices

    def next_waiting(self, name: str, share: str) -> dict[str, datetime]:
        """Find the two jobs at the front of a share, with the times at which they began to wait."""
        return _by_id(self._sql.ask(_NEXT, of_limit=name, of_share=share))

    def count_placed(self, name: str, share: str | None = None) -> int:
        statement = _PLACED if share is None else _PLACED_IN_SHARE
        [(count,)] = self._sql.ask(statement, of_limit=name, of_share=share)
        return int(count)

    def unstarted(self, name: str, since: datetime) -> Rows:
        """Count by queue the tasks placed since then that have not started. None is unpublished."""
        return self._sql.ask(_UNSTARTED, of_limit=name, moment=since)

    def has_started_member(self, job_id: str) -> bool:
        return bool(list(self._sql.ask(_HAS_STARTED, job=job_id)))

    # Sagas that hold places

    def sagas(self, name: str) -> dict[str, str]:
        """Find the jobs of the sagas that hold the limit's places, with their shares."""
        return _by_id(self._sql.ask(_SAGAS, of_limit=name))

    def still_placed(self, ids: Collection[str]) -> dict[str, str]:
        """Return the shares of those jobs that have places."""
        return _by_id(self._sql.ask(_STILL_PLACED, ids=list(ids))) if ids else {}

    def below(self, holders: Sequence[str]) -> tuple[Rows, Rows]:
        """Find the limits and shares that each holder's calls wait for, and its placed children."""
        return self._sql.ask(_AWAITED, ids=holders), self._sql.ask(_SAGAS_BELOW, ids=holders)

    def next_of_holder(self, holder: str, name: str, share: str) -> list[str]:
        found = self._sql.ask(_NEXT_OF_HOLDER, ids=[holder], of_limit=name, of_share=share)
        return [id for (id,) in found]


def _register_of(name: str, share: str) -> str:
    """Together, the two names may be too long for one column."""
    text = f"{len(name)}:{name}{share}".encode("utf-8", "surrogatepass")
    return blake2b(text, digest_size=16).hexdigest()


def _by_id(rows: Rows) -> dict[str, Any]:
    return {row[0]: row[1] for row in rows}


def _as_shares(rows: Rows) -> dict[str, ShareState]:
    found = (ShareState.model_validate({**value, "turn_at": at}) for value, at in rows)
    return {each.share: each for each in found}
