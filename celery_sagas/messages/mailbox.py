"""A workflow's mailbox: the messages that it has accepted, and that its code has not been given."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import groupby
from typing import TypeVar

import sqlalchemy as sa

from celery_sagas.engine import reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import SetMail
from celery_sagas.engine.meta import MailSummary
from celery_sagas.engine.recovery import park_new
from celery_sagas.engine.rows import Address, MailRow, MessageRow, but
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, MOST, among, belongs_here, delete_using, using
from celery_sagas.store.tables import mail

_Row = TypeVar("_Row", bound=MessageRow)


class Mailbox:
    """The mailbox of a locked, live workflow. Make a new one after rolling back a savepoint."""

    def __init__(self, draft: Draft, box: Address) -> None:
        self._draft, self._box = draft, box
        self._changed = draft.mail[box]
        self._unwritten = {position: row for position, row in self._changed.items() if row}
        # For each type, a position up to which no stored row is left to take.
        self._passed: dict[str, int] = {}

    @property
    def _summary(self) -> MailSummary | None:
        return self._draft.sagas[self._box].meta.mail

    @property
    def counts(self) -> dict[str, int]:
        """How many messages it holds of each type."""
        return self._summary["counts"] if self._summary else {}

    @property
    def last_position(self) -> int:
        return self._summary["last"] if self._summary else 0

    def __len__(self) -> int:
        return sum(self.counts.values())

    def put(self, row: MailRow) -> None:
        self._draft.add(SetMail(self._box, row.position, row))
        self._unwritten[row.position] = row
        before = (row.ordered_at - timedelta.resolution).isoformat()
        summary: MailSummary = self._summary or {"before": before, "counts": {}, "last": 0}
        last = max(summary["last"], row.position)
        self._save(counted({**summary, "last": last}, row.type, 1))

    def remove(self, position: int, type_name: str) -> None:
        self._draft.add(SetMail(self._box, position, None))
        self._unwritten.pop(position, None)
        if summary := self._summary:
            self._save(counted(summary, type_name, -1))

    def oldest(self, is_wanted: Callable[[str], bool], reserved: dict[int, str]) -> MailRow | None:
        """Return the oldest message of a wanted type that is not at a reserved position."""
        counts = {k: v for k, v in self.counts.items() if is_wanted(k)}
        if not counts:
            return None
        unwritten = [
            row for at, row in self._unwritten.items() if row.type in counts and at not in reserved
        ]
        stored = Counter(counts) - Counter([*reserved.values(), *(row.type for row in unwritten)])
        found = [*unwritten, *filter(None, (self._first(each, reserved) for each in stored))]
        return min(found, key=lambda row: row.position, default=None)

    def look_again(self) -> None:
        """Search from the beginning next time, since a position is no longer reserved."""
        self._passed.clear()

    def _first(self, type_name: str, reserved: dict[int, str]) -> MailRow | None:
        for row in stored_rows(self._draft, self._box, type_name, self._passed.get(type_name, 0)):
            if row.position not in reserved:
                return row
            self._passed[type_name] = row.position
        return None

    def _save(self, summary: MailSummary | None) -> None:
        self._draft.set_meta(self._box, replace(self._draft.sagas[self._box].meta, mail=summary))


def stored_rows(draft: Draft, box: Address, type_name: str | None, after: int) -> Iterator[MailRow]:
    """Oldest first, without those that this transaction has changed."""
    most = 1
    while page := draft.reader.oldest_mail(box, type_name, after, most):
        yield from (row for row in page if row.position not in draft.mail[box])
        after, most = page[-1].position, min(2 * most, 256)


def counted(summary: MailSummary, type_name: str, step: int) -> MailSummary | None:
    """The summary with one more or one less of a type. None if the mailbox is then empty."""
    counts = Counter(summary["counts"]) + Counter({type_name: step})
    return {**summary, "counts": dict(counts)} if counts else None


def hand_on(
    draft: Draft, box: Address, saga_id: str, summary: MailSummary, *, may_start: bool
) -> None:
    """Have a worker deal with an ended run's untaken mail, before later messages for the key."""
    body = {"after": saga_id, "mail": summary, "may_start": may_start}
    post = reports.control({"saga_type": box.saga_type, "key": box.key}, reports.HAND_ON, body)
    post.row.ordered_at = datetime.fromisoformat(summary["before"])
    draft.add(post)


def list_accepted(draft: Draft, share: MessageRow, why: str) -> None:
    """Put in the failed list a message that a live saga accepted, and that its code never got."""
    park_new(draft, accepted(share), why)


def accepted(row: _Row) -> _Row:
    """Mark the row, so that a retry which finds no saga to take it does not drop it as late."""
    return but(row, meta=replace(row.meta, was_accepted=True))


def as_share(row: MailRow) -> MessageRow:
    """The message as a row for that workflow alone."""
    content = row.body, row.headers, row.meta, row.ordered_at
    names = {"saga_type": row.saga_type, "key": row.key}
    return MessageRow(row.message_id, "share", row.type, *content, routed=True, **names)  # type: ignore[arg-type]


_m = mail.c
_OWN = _m.key == sa.bindparam("of_key"), _m.saga_type == sa.bindparam("name"), belongs_here(mail)
_AFTER = _m.position > sa.bindparam("after", type_=sa.BigInteger)
_OLDEST = sa.select(*columns_of(mail, MailRow)).where(*_OWN, _AFTER).order_by(_m.position)
_OF_ANY_TYPE = using(_OLDEST.limit(MOST), mail)
_OF_TYPE = using(_OLDEST.where(_m.type == sa.bindparam("of_type")).limit(MOST), mail, "mail_type")
_ERASE = delete_using(mail).where(*_OWN)
_DELETE = _ERASE.where(among(_m.position, "positions"))
_TYPES = sa.select(_m.type, sa.func.count()).where(_m.endpoint == ENDPOINT).group_by(_m.type)


class MailRows(Part):
    def oldest(self, box: Address, type_name: str | None, after: int, most: int) -> list[MailRow]:
        """The first rows past that position, of one type or of any."""
        statement = _OF_ANY_TYPE if type_name is None else _OF_TYPE
        given = {"of_key": box.key, "name": box.saga_type, "of_type": type_name}
        return rows_as(MailRow, self._sql.ask(statement, **given, after=after, most=most))

    def write(self, taken: Collection[tuple[Address, int]], rows: Sequence[MailRow]) -> None:
        for box, group in groupby(sorted(taken), lambda each: each[0]):
            positions = [position for _, position in group]
            self._sql.do(_DELETE, of_key=box.key, name=box.saga_type, positions=positions)
        self._sql.insert(mail, rows)

    def erase(self, names: Collection[str], key: str) -> list[MailRow]:
        """Delete all of the key's rows, and return them."""
        rows = [
            row for name in names for row in self.oldest(Address(name, key), None, -1, 2**31 - 1)
        ]
        for name in names:
            self._sql.do(_ERASE, of_key=key, name=name)
        return rows

    def types(self) -> list[tuple[str, int]]:
        """Each type of message that waits anywhere, with its count."""
        return [(name, count) for name, count in self._sql.execute(_TYPES.order_by(_m.type))]
