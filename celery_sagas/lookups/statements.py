"""The index of the values that live sagas can be found by."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b

import sqlalchemy as sa

from celery_sagas.api import codec
from celery_sagas.engine.meta import LOOKUP
from celery_sagas.engine.rows import Address, Values, by_type
from celery_sagas.store.dialects.base import Part, Rows
from celery_sagas.store.sql import ENDPOINT, MOST, among, belongs_here, delete_using, using
from celery_sagas.store.tables import lookups, sagas

_l, _s = lookups.c, sagas.c
# The field of an entry whose saga has ended or is aborting. Such an entry keeps only its hash, for
# ``erase`` and the operators' lists, and has the saga's id in place of the value.
_ENDED = ""
_AFTER = sa.bindparam("after", type_=_l.key.type)
_HOLDERS = using(
    sa.select(_l.field, _l.value, _l.saga_type, _l.key).where(among(_l.entry, "entries")), lookups
)
_KEYS = using(sa.select(_l.key).where(_l.entry == sa.bindparam("wanted")), lookups)
_FIRST_KEYS = _KEYS.order_by(_l.key).limit(MOST)
_NEXT_KEYS = _FIRST_KEYS.where(_l.key > _AFTER)
_OF_KEYS = using(
    sa.select(_l.saga_type, _l.key, _l.field, _l.value).where(
        among(_l.key, "keys"), belongs_here(lookups), _l.field != _ENDED
    ),
    lookups,
    "lookups_key",
)
_DELETE = delete_using(lookups).where(among(_l.entry, "entries"), _l.key == sa.bindparam("of_key"))
_OF_ENDED = among(_l.key, "keys"), _l.saga_type == sa.bindparam("name"), _l.field == _ENDED
_FORGET = delete_using(lookups, "lookups_key").where(*_OF_ENDED, belongs_here(lookups))
_LIVE = sa.select(_s.saga_type, _s.key).where(
    _s.endpoint == ENDPOINT, among(_s.saga_type, "types"), _s.status == "live"
)
_LIVE_FROM = _LIVE.where(_s.key >= _AFTER).order_by(_s.key, _s.saga_type).limit(MOST)


@dataclass
class _Entry:
    saga_type: str
    key: str
    entry: str
    field: str
    value: str


class LookupRows(Part):
    def holders(self, wanted: Iterable[tuple[str, str, str]]) -> Rows:
        """For each saga type, field and value: the field, the value and a holder's address."""
        entries = [self.entry(*each) for each in wanted]
        return self._sql.ask(_HOLDERS, entries=entries) if entries else ()

    def keys(self, name: str, field: str, value: str, after: str | None, most: int) -> list[str]:
        statement = _FIRST_KEYS if after is None else _NEXT_KEYS
        found = self._sql.ask(
            statement, wanted=self.entry(name, field, value), after=after, most=most
        )
        return [key for (key,) in found]

    def values_of(self, addresses: Collection[Address]) -> Iterator[tuple[Address, Values]]:
        """What each saga is indexed under. The answer is not read until it is first used."""
        keys = list({each.key for each in addresses})
        return _grouped(addresses, self._sql.ask(_OF_KEYS, keys=keys) if keys else ())

    def replace(self, wanted: Mapping[Address, Values]) -> list[tuple[Address, str, str]]:
        """Make these the sagas' entries in the index. Returns the entries that are new."""
        added = []
        for address, old in dict(self.values_of(wanted)).items():
            if gone := [self.entry(address.saga_type, *each) for each in old - wanted[address]]:
                self._sql.do(_DELETE, entries=gone, of_key=address.key)
            added += [(address, *each) for each in sorted(wanted[address] - old)]
        rows = [_Entry(*a, self.entry(a.saga_type, *rest), *rest) for a, *rest in added]
        self._sql.insert(lookups, rows)
        return added

    def remember(self, last: Mapping[tuple[Address, str], Values | None]) -> None:
        """Keep hashes of ending sagas' last values. None stands for those in the index."""
        stored = dict(self.values_of([at for (at, _), values in last.items() if values is None]))
        ids = {
            (address, self.ended_entry(address.saga_type, *each)): saga_id
            for (address, saga_id), values in last.items()
            for each in sorted(stored[address] if values is None else values)
        }
        rows = [_Entry(*address, entry, _ENDED, id) for (address, entry), id in ids.items()]
        self._sql.insert(lookups, rows, "replace", ("entry", "key"))

    def held_at_end(
        self, names: Collection[str], key: str, values: Iterable[tuple[str, str]]
    ) -> set[tuple[str, str]]:
        """Return those of the fields and values that an instance of the key held as it ended."""
        own = sa.select(_l.entry).where(_l.key == key, _l.field == _ENDED, belongs_here(lookups))
        entries = set(self._sql.execute(own).scalars())
        return {
            each for each in values for name in names if self.ended_entry(name, *each) in entries
        }

    def forget(self, addresses: Collection[Address]) -> None:
        """Delete what ``remember`` has kept of these keys."""
        for name, keys in by_type(addresses):
            self._sql.do(_FORGET, name=name, keys=keys)

    def has_unindexed(self, names: Collection[str], field: str) -> bool:
        """Whether a live saga lacks the field in the index. It may read all sagas of the type."""
        marked = sa.type_coerce(_s.meta, sa.Text).contains(f'"{LOOKUP}{field}"', autoescape=True)
        return (
            self._sql.execute(_LIVE.where(~marked).limit(1), types=list(names)).first() is not None
        )

    def live_from(self, names: Collection[str], key: str, most: int) -> list[Address]:
        found = self._sql.ask(_LIVE_FROM, types=list(names), after=key, most=most)
        return [Address(*row) for row in found]

    def entry(self, saga_type: str, field: str, value: str) -> str:
        text = codec.plain_json([self._sql.endpoint, saga_type, field, value])
        return blake2b(text, digest_size=16).hexdigest()

    def ended_entry(self, saga_type: str, field: str, value: str) -> str:
        return self.entry(saga_type, f"{field} (ended)", value)


def _grouped(addresses: Collection[Address], rows: Rows) -> Iterator[tuple[Address, Values]]:
    found: dict[Address, set[tuple[str, str]]] = {address: set() for address in addresses}
    for saga_type, key, field, value in rows:
        found.get(Address(saga_type, key), set()).add((field, value))
    yield from ((address, frozenset(values)) for address, values in found.items())
