"""Counting what runs and waits in a limit, and saying why it waits."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.calls import Ceilings
from celery_sagas.engine.rows import PLACED, SAGA_KINDS
from celery_sagas.limits.models import LimitStatus, ShareStatus, Why
from celery_sagas.limits.state import ShareState, Throttle
from celery_sagas.limits.statements import LimitRows
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.sql import ENDPOINT
from celery_sagas.store.tables import tasks

_t, _members = tasks.c, tasks.alias("members").c
# A task that stands alone has the empty path, and needs no search for members.
HAS_RUNNING_MEMBER = (sa.func.coalesce(_t.path, "none") != "") & sa.exists().where(
    _members.job_id == _t.id, _members.state == "running"
)
_STAGE = sa.case(
    (_t.state == "waiting", "waiting"),
    ((_t.state == "running") | _t.kind.in_(SAGA_KINDS), "running"),
    (HAS_RUNNING_MEMBER, "running"),
    else_="queued",
)


@dataclass
class _Tally:
    counts: Counter[str] = field(default_factory=Counter)
    oldest: datetime | None = None

    def add(self, stage: str, count: int, since: datetime) -> None:
        self.counts[stage] += count
        if stage == "waiting":
            self.oldest = min(since, self.oldest or since)

    def is_full(self, most: int | None, borrowed: int = 0) -> bool:
        placed = self.counts["running"] + self.counts["queued"]
        return most is not None and placed - borrowed >= most

    def load(self, throttle: Throttle, why: Why | None, now: datetime) -> dict[str, Any]:
        return {
            **{stage: self.counts[stage] for stage in ("running", "queued", "waiting")},
            "oldest_waiting": self.oldest,
            "why": why if self.oldest else None,
            "paused": throttle.paused,
            "backed_off_until": _backed_off_until(throttle, now),
        }


def read_limit(sql: Sql, name: str, configured: Ceilings, most_shares: int | None) -> LimitStatus:
    rows = LimitRows(sql)
    state, now = rows.read_with_time(name)
    state.configured, stored = configured, rows.all_shares(name)
    ceilings, (whole, tallies) = state.ceilings, _tallies(sql, name)
    is_full = whole.is_full(ceilings.concurrency, len(state.loans))
    shares = []
    for text in tallies.keys() | {text for text, each in stored.items() if _hold(each, now)}:
        tally, own = tallies[text], stored.get(text) or ShareState(share=text)
        why = _hold(state, now) or _hold(own, now)
        if why is None and (is_full or tally.is_full(ceilings.concurrency_per_share)):
            why = "concurrency"
        elif why is None and (ceilings.rate or ceilings.rate_per_share):
            why = "rate"
        shares.append(ShareStatus(share=text, **tally.load(own, why, now)))
    shares.sort(key=lambda each: (-each.waiting, -each.running - each.queued, each.share))
    return LimitStatus(
        name=name,
        **ceilings.model_dump(),
        **whole.load(state, shares[0].why if shares else None, now),
        replaced={each: getattr(configured, each) for each in state.overrides},
        changed=state.changed,
        shares=sorted(shares, key=lambda each: not each.paused)[:most_shares],
        share_count=len(shares),
    )


def _tallies(sql: Sql, name: str) -> tuple[_Tally, defaultdict[str, _Tally]]:
    found = _t.limit_name == name, _t.endpoint == ENDPOINT, _t.state.in_(("waiting", *PLACED))
    jobs = sa.select(_t.share, _STAGE.label("stage"), _t.due_at).where(*found).subquery().c
    select = sa.select(jobs.share, jobs.stage, sa.func.count(), sa.func.min(jobs.due_at))
    whole, shares = _Tally(), defaultdict[str, _Tally](_Tally)
    for share, *counted in sql.execute(select.group_by(jobs.share, jobs.stage)):
        whole.add(*counted)
        shares[share].add(*counted)
    return whole, shares


def _hold(throttle: Throttle, now: datetime) -> Why | None:
    if throttle.paused:
        return "paused"
    return "backed off" if _backed_off_until(throttle, now) else None


def _backed_off_until(throttle: Throttle, now: datetime) -> datetime | None:
    until = throttle.backed_off_until
    return until if until and until > now else None
