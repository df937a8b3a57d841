"""What is kept of message ids: that they have been seen, and what askers and handles are told."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.api.handle import ENDED
from celery_sagas.api.outcomes import ERASED
from celery_sagas.engine.rows import START, AnswerRow
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    NOW,
    among,
    belongs_here,
    delete_using,
    one_of,
    one_plan,
    update_using,
    using,
)
from celery_sagas.store.tables import receipts

_a = receipts.c
PRIMARY_KEY = ("message_id", "kind", "endpoint")
IS_SEEN = _a.kind == sa.literal_column("'seen'")
IS_ANSWER = _a.kind == sa.literal_column("'answer'")
WITH_IDS = (among(_a.message_id, "ids"), belongs_here(receipts))
_THESE = (*WITH_IDS, IS_ANSWER)
_GET = using(sa.select(*columns_of(receipts, AnswerRow)).where(*_THESE), receipts)
_LOCK = _GET.order_by(_a.message_id).with_for_update()
_LOCK_FREE = _GET.with_for_update(skip_locked=True)
_OPEN = (
    sa.insert(receipts).values(endpoint=ENDPOINT, kind="answer", at=NOW, status="waiting").inline()
)
_ASKING = (*_THESE, _a.token == sa.bindparam("asking"))
_IS_START = sa.func.coalesce(_a.type, sa.literal_column("''")) == sa.literal_column(f"'{START}'")
_HAS_ENDED = one_of(_a.status, ENDED)
_GIVE = update_using(receipts).where(*_ASKING, one_of(_a.status, ("waiting", "begun", "failed")))
_DROP = delete_using(receipts).where(*_ASKING, _a.status == "withdrawn")
_SET_START = update_using(receipts).where(*_ASKING, ~_HAS_ENDED)
_RELEASE_START = update_using(receipts).where(*_ASKING, _HAS_ENDED, _a.saga_id.is_(None))
_OF_KEY = update_using(receipts, "receipts_saga").where(
    _a.saga_key == sa.bindparam("of_key"), belongs_here(receipts)
)
_END_STARTS = one_plan(_OF_KEY.where(_a.saga_id == sa.bindparam("of_run")))
_OF_RUN = using(
    sa.select(_a.message_id).where(
        _a.saga_key == sa.bindparam("of_key"),
        belongs_here(receipts),
        _a.saga_id == sa.bindparam("of_run"),
    ),
    receipts,
    "receipts_saga",
)
_WITHOUT_RUNS = using(
    sa.select(*columns_of(receipts, AnswerRow)).where(
        among(_a.saga_key, "keys"), belongs_here(receipts), _a.saga_id.is_(None), _IS_START
    ),
    receipts,
    "receipts_saga",
)
_ERASED = {"status": "failed", "type": None, "body": b"had an answer, which was erased."}
_ERASE = update_using(receipts).where(*_THESE, _a.body.is_not(None), ~_IS_START)
_OF_SAGA = _OF_KEY.where(among(_a.saga_type, "types"))
_ERASE_ANSWERS = _OF_SAGA.where(~_IS_START)
_ERASE_OUTCOMES = _OF_SAGA.where(_IS_START, _HAS_ENDED)
_ERASE_REFUSALS = _OF_SAGA.where(_IS_START, one_of(_a.status, ("failed", "rejected")))
_UNSEE = delete_using(receipts).where(*WITH_IDS, IS_SEEN)


@dataclass
class SeenRow:
    message_id: str
    at: datetime | None
    kind: str = "seen"


@dataclass
class _StoredAnswer(AnswerRow):
    kind: str = "answer"


class Answers(Part):
    def open(self, message_id: str, token: str) -> None:
        self._sql.do(_OPEN, message_id=message_id, token=token)

    def replace(self, row: AnswerRow) -> None:
        self._sql.insert(receipts, [_StoredAnswer(**vars(row))], "replace", PRIMARY_KEY)

    def get(self, ids: Collection[str]) -> list[AnswerRow]:
        return rows_as(AnswerRow, self._sql.ask(_GET, ids=list(ids)))

    def lock(self, ids: Collection[str]) -> Rows:
        return self._sql.ask(_LOCK, ids=list(ids)) if ids else ()

    def locked(self, ids: Collection[str]) -> list[AnswerRow]:
        return rows_as(AnswerRow, self.lock(ids))

    def without_runs(self, keys: Collection[str]) -> list[AnswerRow]:
        """Find the starts for these keys that have led to no run."""
        return rows_as(AnswerRow, self._sql.ask(_WITHOUT_RUNS, keys=list(keys))) if keys else []

    def of_run(self, key: str, saga_id: str) -> list[str]:
        """Find the ids of the starts that follow a run."""
        return [id for (id,) in self._sql.ask(_OF_RUN, of_key=key, of_run=saga_id)]

    def set_starts(self, rows: Sequence[AnswerRow]) -> None:
        """Store how starts stand. One whose id is taken changes no row, and is dropped later."""
        new = {row.message_id: row for row in reversed(rows) if row.status == "waiting"}
        stored = [_StoredAnswer(**vars(row)) for _, row in sorted(new.items())]
        self._sql.insert(receipts, stored, "lock", PRIMARY_KEY)
        for row in (each for each in rows if each.status != "waiting"):
            asking = {"ids": [row.message_id], "asking": row.token}
            if row.status != "withdrawn":
                names = "status", "at", "body", "saga_id"
                self._sql.do(_SET_START, **asking, **{name: getattr(row, name) for name in names})
            if row.status in ("withdrawn", "failed"):
                # Nothing is left of a start that was aborted, so its row can begin to age.
                self._sql.do(_RELEASE_START, **asking, at=row.at)

    def end_starts(self, rows: Sequence[AnswerRow]) -> None:
        for row in rows:
            end = {"status": row.status, "at": row.at, "body": row.body}
            self._sql.do(_END_STARTS, of_key=row.saga_key, of_run=row.saga_id, **end)

    def give(self, rows: Sequence[AnswerRow]) -> None:
        """Store answers for their askers. None replaces a reply, a rejection or a withdrawal."""
        for row in rows:
            asking = {"ids": [row.message_id], "asking": row.token}
            if row.status == "withdrawn":
                self._sql.do(_DROP, **asking)
            else:
                names = "status", "at", "type", "body", "saga_type", "saga_key"
                self._sql.do(_GIVE, **asking, **{name: getattr(row, name) for name in names})

    def withdraw(self, message_id: str) -> None:
        """Withdraw an ask and free its id, unless its handler is running or has committed."""
        for row in rows_as(AnswerRow, self._sql.ask(_LOCK_FREE, ids=[message_id])):
            if row.status == "waiting":
                self._sql.do(_GIVE, ids=[message_id], asking=row.token, status="withdrawn")
                self._sql.do(_UNSEE, ids=[message_id])

    def erase(self, types: Collection[str], key: str, ids: Collection[str]) -> None:
        """Replace a saga's answers, and those to these messages, with word that they are gone."""
        saga = {"types": list(types), "of_key": key}
        self._sql.do(_ERASE_ANSWERS, **saga, **_ERASED)
        self._sql.do(_ERASE_OUTCOMES, **saga, body=ERASED.dump())
        self._sql.do(_ERASE_REFUSALS, **saga, body=b"was erased.")
        self._sql.do(_ERASE, ids=list(ids), **_ERASED)
