"""What is remembered of message ids: that they have been seen, and the answers to askers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.engine.rows import AnswerRow
from celery_sagas.store.dialects.base import Part, Rows, columns_of, rows_as
from celery_sagas.store.sql import (
    ENDPOINT,
    NOW,
    among,
    belongs_here,
    delete_using,
    update_using,
    using,
)
from celery_sagas.store.tables import receipts

_a = receipts.c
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
_GIVE = update_using(receipts).where(
    *_ASKING,
    _a.status.in_([sa.literal_column(f"'{each}'") for each in ("waiting", "begun", "failed")]),
)
_DROP = delete_using(receipts).where(*_ASKING, _a.status == "withdrawn")
_ERASED = {"status": "failed", "type": None, "body": b"had an answer, which was erased."}
_HAS_BODY = _a.body.is_not(None)
_OF_SAGA = _a.saga_key == sa.bindparam("of_key"), among(_a.saga_type, "types")
_ERASE = update_using(receipts).where(*_THESE, _HAS_BODY)
_ERASE_SAGAS = update_using(receipts, "receipts_saga").where(*_OF_SAGA, belongs_here(receipts))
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
        self._sql.insert(
            receipts, [_StoredAnswer(**vars(row))], "replace", ("message_id", "kind", "endpoint")
        )

    def get(self, ids: Collection[str]) -> list[AnswerRow]:
        return rows_as(AnswerRow, self._sql.ask(_GET, ids=list(ids)))

    def lock(self, ids: Collection[str]) -> Rows:
        return self._sql.ask(_LOCK, ids=list(ids)) if ids else ()

    def give(self, rows: Sequence[AnswerRow]) -> None:
        """None of them replaces a reply, a rejection or a withdrawal."""
        for row in rows:
            asking = {"ids": [row.message_id], "asking": row.token}
            if row.status == "withdrawn":
                self._sql.do(_DROP, **asking)
            else:
                names = "status", "at", "type", "body", "saga_type", "saga_key"
                self._sql.do(_GIVE, **asking, **{name: getattr(row, name) for name in names})

    def withdraw(self, message_id: str) -> None:
        """Unless a handler has it in hand, or has committed. Its id can then be used again."""
        for row in rows_as(AnswerRow, self._sql.ask(_LOCK_FREE, ids=[message_id])):
            if row.status == "waiting":
                self._sql.do(_GIVE, ids=[message_id], asking=row.token, status="withdrawn")
                self._sql.do(_UNSEE, ids=[message_id])

    def erase(self, types: Collection[str], key: str, ids: Collection[str]) -> None:
        """Replace a saga's answers, and those to these messages, with word that they are gone."""
        self._sql.do(_ERASE_SAGAS, types=list(types), of_key=key, **_ERASED)
        self._sql.do(_ERASE, ids=list(ids), **_ERASED)
