"""Removing all that is stored for a saga's key, apart from the key itself."""

from contextlib import suppress
from functools import partial

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.core import recovery
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import DeleteCall, EndJob, Finish
from celery_sagas.core.route import Looked, route
from celery_sagas.core.rows import Address, JournalRow, StoredMessage
from celery_sagas.features import naming
from celery_sagas.store.bulk import BulkRows
from celery_sagas.store.search.instances import InstanceSearch
from celery_sagas.store.store import Store

_PAGE = 5000


def erase(draft: Draft, store: Store, address: Address) -> int:
    """It covers earlier instances under the key too. The saga is locked, and is ending or ended.

    Returns how many messages were left, because another receiver has yet to handle them.
    """
    names, search = draft.setup.registry.saga_names(address.saga_type), InstanceSearch(store.sql)
    entries = _entries(store, names, address.key)
    saga_ids = {draft.sagas[address].id, *(each.saga_id for each in entries if each.saga_id)}
    inputs = {each.message_id for each in entries if each.message_id}
    outputs = {e["id"] for each in entries for e in each.details.get("effects", ()) if "id" in e}
    draft.extend(map(DeleteCall, search.calls(saga_ids)))
    draft.extend(EndJob(row.id) for row in search.tasks(names, address.key))
    left = 0
    values = [text for _, held in store.lookups.values_of([address]) for _, text in held]
    for row in search.messages(address.key, values, outputs, saga_ids):
        sender = (row.meta.get("reply_to") or {}).get("saga_id")
        receivers = _receivers(draft, store, row)
        ours = [each for each in receivers if each and each.key == address.key and each[0] in names]
        cause = row.meta.get("caused_by") or {}
        is_from_it = (
            sender in saga_ids
            or (cause.get("saga_type") in names and cause["key"] == address.key)
            or (row.message_id in outputs and row.kind == "outgoing")
        )
        if is_from_it or (ours and len(ours) == len(receivers)):
            draft.add(Finish(row))
            if not is_from_it:
                recovery.fail_parent(draft, row, f"{row.type} was erased.")
        else:
            left += bool(ours)
    store.answers.erase(inputs)
    store.journal.erase(names, address.key)
    BulkRows(store.sql).forget_key(partial(_stands_for, draft, address))
    return left


def _stands_for(draft: Draft, address: Address, typed: str) -> bool:
    """Whether an operator who typed that as a key would have found the saga."""
    for key in (typed, typed.strip(), tuple(part.strip() for part in typed.split(","))):
        with suppress(InvalidArgument):
            if address.key in naming.key_texts(draft.setup.registry, address.saga_type, key):
                return True
    return False


def _entries(store: Store, names: tuple[str, ...], key: str) -> list[JournalRow]:
    found: list[tuple[int, JournalRow]] = []
    while page := store.journal.page(names, key, found[-1][0] if found else 0, _PAGE):
        found += page
    return [row for _, row in found]


def _receivers(draft: Draft, store: Store, row: StoredMessage) -> list[Address | None]:
    """None stands for a plain handler, or for a saga that has yet to hold a lookup's value."""
    if row.address is None:
        with suppress(Exception):
            found: list[Address | None] = []
            for each in route(draft.setup.registry, row).inputs:
                if isinstance(each, Looked):
                    matched = {saga for saga in row.sagas if saga.saga_type in each.receiver.names}
                    found += store.holders([each])[each.address] or matched or [None]
                else:
                    found.append(getattr(each, "addresses", [None])[0])
            return found
    return list(row.sagas)
