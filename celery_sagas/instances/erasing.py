"""Removing all that is stored for a saga's key, apart from the key itself."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.events import Event
from celery_sagas.api.lookups import LOCK_MARK, saga_name_in
from celery_sagas.api.outcomes import WAS_ERASED
from celery_sagas.engine import asks, lanes, recovery
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import DeleteCall, Finish, Index
from celery_sagas.engine.route import Received, intended, receiver_name
from celery_sagas.engine.rows import Address, CallRow, MessageRow, StoredMessage
from celery_sagas.events.statements import EventRows
from celery_sagas.instances.erasing_tasks import TaskErasure
from celery_sagas.instances.erasure_notices import ErasureNotices
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.messages.mailbox import MailRows, as_share
from celery_sagas.operations import names
from celery_sagas.operations.bulk_statements import BulkRows
from celery_sagas.store.columns import json_text
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, belongs_here
from celery_sagas.store.store import Store
from celery_sagas.store.tables import calls, messages, sagas, waits
from celery_sagas.tasks.statements import TaskRows

_PAGE = 5000


def erase(draft: Draft, store: Store, address: Address) -> list[dict[str, Any]]:
    """Remove what every instance of a locked key has stored. The caller then ends a live one.

    Returns what is left, as a journal's effects: messages for other receivers, and children.
    """
    return _Erasure(draft, store, address).run()


class _Erasure:
    def __init__(self, draft: Draft, store: Store, address: Address) -> None:
        self._draft, self._store, self._address = draft, store, address
        self._registry = draft.setup.registry
        self._key, self._names = address.key, self._registry.saga_names(address.saga_type)
        self._addresses = {Address(name, address.key) for name in self._names}

    def run(self) -> list[dict[str, Any]]:
        draft, store, address = self._draft, self._store, self._address
        search, entries = ErasureSearch(store.sql), self._journal()
        for name in self._names:
            for job in TaskRows(store.sql).lock_unplaced_starts(Address(name, self._key)):
                asks.fail(draft, job.meta.ask, "was erased.")
        draft.extend(map(DeleteCall, search.calls(self._names, self._key)))
        TaskErasure(draft, store, address, self._names).run()
        # An answer that format 2 stored names no saga, and one for several names only the first.
        inputs = {each.message_id for each in entries if each.message_id}
        store.answers.erase(self._names, self._key, inputs)
        outputs = {each.get("id") for entry in entries for each in entry.effects}
        shared = self._erase_messages(search.messages(self._key), inputs, outputs)
        for letter in MailRows(store.sql).erase(self._names, self._key):
            self._tell_senders(as_share(letter))
        draft.set_meta(address, replace(draft.sagas[address].meta, mail=None))
        # Its values go before it ends, so that not even their hashes are kept.
        draft.add(Index(address, frozenset(), {}))
        LookupRows(store.sql).forget(self._addresses)
        EventRows(store.sql).erase(self._names, self._key)
        BulkRows(store.sql).forget_key(self._is_typed_key)
        if draft.setup.settings.report_timeouts:
            saga = draft.sagas[address]
            types = list(dict.fromkeys([address.saga_type, *self._names]))
            saga_id = None if saga.status == "new" else saga.id
            ErasureNotices(store.sql).add(types, self._key, saga_id, draft.now)
        left = [{"effect": "shared messages left", "count": shared}] * bool(shared)
        return left + _children(entries)

    def _erase_messages(
        self, rows: list[StoredMessage], inputs: set[str], outputs: set[Any]
    ) -> int:
        """Remove those that are from the saga, or only for it. Returns how many others need."""
        receivers = {row.seq: self._receivers(row) for row in rows}
        places = {place for found in receivers.values() for place in found.values() if place}
        ours, theirs = self._holders(places)
        shared = 0
        for row in rows:
            named = receivers[row.seq]
            values = set(filter(self._lookup, named.values()))
            # A message that failed in the saga is its own, even if it has since given up the value.
            has_failed_in_it = bool(values) and row.message_id in inputs
            was_for_it = has_failed_in_it or not self._addresses.isdisjoint(row.sagas)
            own = ours | values if was_for_it else ours
            erased = {name: WAS_ERASED for name, at in named.items() if at in own - theirs}
            skipped = {**row.meta.rejections, **erased}
            # What format 2 could not publish is tied to its saga only by the journal.
            if self._is_sender_of(row) or (row.kind == "outgoing" and row.message_id in outputs):
                self._draft.add(Finish(row))
            elif not was_for_it and own.isdisjoint(named.values()):
                continue
            elif named.keys() <= skipped.keys():
                self._draft.add(Finish(row))
                self._tell_senders(row)
            else:
                shared += 1
                if not row.address:
                    meta = replace(row.meta, rejections=skipped)
                    self._store.messages.update([row.seq], meta=meta)
        return shared

    def _receivers(self, row: StoredMessage) -> dict[str, Address | None]:
        """Return each receiver's saga or lookup value. A plain handler has none."""
        if row.address:
            return {"": row.address}
        found: dict[str, Address | None] = {}
        for place, each in enumerate(intended(self._registry, row)):
            if isinstance(each, Received):
                found[receiver_name(place, each)] = each.addresses[0]
            elif each is not None:
                found[receiver_name(place, each)] = getattr(each, "address", None)
        return found

    def _holders(self, places: set[Address]) -> tuple[set[Address], set[Address]]:
        """Return the places that lead to this saga, live or ended, and those of other sagas."""
        values = {place: value for place in places if (value := self._lookup(place))}
        index, wanted = LookupRows(self._store.sql), set(values.values())
        ours = index.held_at_end(self._names, self._key, wanted)
        theirs: set[tuple[str, str]] = set()
        entries = ((name, *each) for name in self._names for each in wanted)
        for field, value, _, key in index.holders(entries):
            (ours if key == self._key else theirs).add((field, value))
        return (
            self._addresses | {place for place, value in values.items() if value in ours},
            {place for place, value in values.items() if value in theirs},
        )

    def _lookup(self, place: Address | None) -> tuple[str, str] | None:
        """Return the field and the value, if the place is a value of one of the saga's lookups."""
        if place and place.saga_type != (name := saga_name_in(place.saga_type)):
            return (place.saga_type.rpartition(".")[2], place.key) if name in self._names else None
        return None

    def _is_sender_of(self, row: StoredMessage) -> bool:
        here = self._draft.setup.settings.endpoint
        sender = row.meta.reply_to or (row.meta.outgoing and row.meta.outgoing.caused_by) or {}
        is_here = sender.get("endpoint", here) == here
        return is_here and (sender.get("saga_type"), sender.get("key")) in self._addresses

    def _tell_senders(self, row: MessageRow) -> None:
        """Tell a parent or an asker who waits for the message that it will not be handled."""
        recovery.fail_parent(self._draft, row, f"{row.type} was erased.")
        asks.fail(self._draft, row.meta.ask, "was erased.")

    def _is_typed_key(self, typed: str) -> bool:
        """Whether an operator who typed that as a key would have found the saga."""
        for key in (typed, typed.strip(), tuple(part.strip() for part in typed.split(","))):
            with suppress(InvalidArgument):
                if self._key in names.key_texts(self._registry, self._address.saga_type, key):
                    return True
        return False

    def _journal(self) -> list[Event]:
        found: list[Event] = []
        read = EventRows(self._store.sql).journal
        while page := read(self._names, self._key, found[-1].seq if found else 0, _PAGE):
            found += page
        return found


def _children(entries: list[Event]) -> list[dict[str, Any]]:
    """Return the journal's links to children, which would otherwise go with it."""
    effects = (each for entry in entries for each in entry.effects)
    links = (each for each in effects if each["effect"] == "child")
    return list({(each["endpoint"], each["type"], each["key"]): each for each in links}.values())


_s, _m, _c = sagas.c, messages.c, calls.c


class ErasureSearch(Part):
    def messages(self, key: str) -> list[StoredMessage]:
        """Find the unfinished rows that may be for a saga with this key, or from one."""
        hashed = _m.key_hash.in_([lanes.hash_of(key), lanes.SEVERAL_KEYS])
        # A message that goes by lookup has no hash, and is held under its value.
        unknown = _m.key_hash.is_(None) & (_m.key.is_(None) | _m.saga_type.startswith(LOCK_MARK))
        named = sa.exists().where(waits.c.message_seq == _m.seq, waits.c.key == key)
        quoted = json_text({"key": key}).removeprefix("{").removesuffix("}")
        sent = sa.type_coerce(_m.meta, sa.Text).contains(quoted, autoescape=True)
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            _m.endpoint == ENDPOINT, sa.or_(_m.key == key, hashed, unknown, named, sent)
        )
        return rows_as(StoredMessage, self._sql.execute(select))

    def calls(self, names: Collection[str], key: str) -> list[CallRow]:
        select = sa.select(*columns_of(calls, CallRow)).where(
            _c.key == key, _c.saga_type.in_(names), belongs_here(calls)
        )
        return rows_as(CallRow, self._sql.execute(select))
