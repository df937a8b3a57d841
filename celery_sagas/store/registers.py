"""Small named values, each of which is also a lock."""

from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from celery_sagas.store.dialects.base import Part
from celery_sagas.store.sql import ENDPOINT, among, using
from celery_sagas.store.tables import registers

Kind = Literal["limit", "lookup", "unleased", "erasure"]

_r = registers.c
_UNIQUE = ("endpoint", "kind", "name")
_THESE = (_r.endpoint == ENDPOINT, _r.kind == sa.bindparam("of"), among(_r.name, "names"))
_READ = using(sa.select(_r.name, _r.value).where(*_THESE), registers)
_NAMES = sa.select(_r.name).where(*_THESE[:2])
_READ_LATEST = _READ.with_for_update()


@dataclass
class _Register:
    kind: str
    name: str
    value: dict[str, Any]


class Registers(Part):
    def read(self, kind: Kind, name: str) -> dict[str, Any]:
        return next((row[1] for row in self._sql.ask(_READ, of=kind, names=[name])), {})

    def names(self, kind: Kind) -> list[str]:
        return [name for (name,) in self._sql.ask(_NAMES, of=kind)]

    def lock(self, kind: Kind, name: str) -> dict[str, Any]:
        self._sql.insert(registers, [_Register(kind, name, {})], "lock", _UNIQUE)
        [(_, value)] = self._sql.ask(_READ_LATEST, of=kind, names=[name])
        return dict(value)

    def save(self, kind: Kind, name: str, value: dict[str, Any]) -> None:
        self._sql.insert(registers, [_Register(kind, name, value)], "replace", _UNIQUE)
