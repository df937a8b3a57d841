"""The messages that workflows have accepted and not yet taken. They change under a saga's lock."""

from collections.abc import Collection, Sequence
from itertools import groupby

import sqlalchemy as sa

from celery_sagas.core.rows import Address, MailRow
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, MOST, among, belongs_here, delete_using, using
from celery_sagas.store.tables import mail

_m = mail.c
_OWN = _m.key == sa.bindparam("of_key"), _m.saga_type == sa.bindparam("name"), belongs_here(mail)
_AFTER = _m.position > sa.bindparam("after", type_=sa.BigInteger)
_OLDEST = sa.select(*columns_of(mail, MailRow)).where(*_OWN, _AFTER).order_by(_m.position)
_OF_ANY_TYPE = using(_OLDEST.limit(MOST), mail)
_OF_TYPE = using(_OLDEST.where(_m.type == sa.bindparam("of_type")).limit(MOST), mail, "mail_type")
_ERASE = delete_using(mail).where(*_OWN)
_DELETE = _ERASE.where(among(_m.position, "positions"))
_TYPES = sa.select(_m.type, sa.func.count()).where(_m.endpoint == ENDPOINT).group_by(_m.type)


class Mail(Part):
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
