"""Keeping the index of lookups, and finding sagas by it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from celery_sagas.api import keys, lookups
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument, NewerState, NotIndexed
from celery_sagas.api.saga import Saga
from celery_sagas.engine import lanes
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Index
from celery_sagas.engine.route import ReceivedByLookup, Routed
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.operations.names import (
    check_limit,
    definition_of,
    key_text,
)
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_PAGE = 200
# Brings a state up to date before it is indexed.
Refresh = Callable[[Draft, Address, Saga], None]


def index(draft: Draft, address: Address, saga: Saga | None, *, force: bool = False) -> None:
    """Bring the index up to a saga's new state. With None, it is no longer live."""
    stored = draft.sagas[address].meta.lookups
    if not (stored or (saga and saga.__lookups__) or force):
        return
    held = lookups.held_by(saga) if saga else {}
    hashes = {field: lanes.hash_of(repr(sorted(texts))) for field, texts in held.items()}
    if force or hashes != stored:
        values = frozenset((field, text) for field, texts in held.items() for text in texts)
        ending_id = draft.sagas[address].id if saga is None else None
        draft.add(Index(address, values, hashes, ending_id))


def resolve(runtime: Runtime, batch: Sequence[Routed]) -> None:
    """Add to rows that go by lookup the sagas that now match, so that these are locked in order."""
    looking = [(r, each) for r in batch for each in r.inputs if isinstance(each, ReceivedByLookup)]
    if not looking:
        return
    with runtime.connect() as store:
        found = store.holders([each for _, each in looking])
        for routed, each in looking:
            routed.addresses = list(dict.fromkeys([*routed.addresses, *found[each.address]]))
            each.is_indexed = is_indexed(runtime, store, each.receiver, each.field)


def matches(draft: Draft, looked: ReceivedByLookup) -> list[Address]:
    """The live sagas that hold the value, locked. Nobody can add it while we have its own lock."""
    if not looked.is_indexed:
        raise NewerState(not_indexed(looked.receiver, looked.field))
    stored = draft.loaded.holders[looked.address]
    if not stored <= draft.loaded.sagas.keys():
        draft.lock(stored)
        stored = draft.reader.holders([looked])[looked.address]
    pair, names = (looked.field, looked.address.key), looked.receiver.names
    changed = {a: values for a, values in draft.indexed.items() if a.saga_type in names}
    found = stored - changed.keys() | {a for a, values in changed.items() if pair in values}
    return sorted(address for address in found if draft.sagas[address].status == "live")


def is_indexed(runtime: Runtime, store: Store, saga: SagaDefinition, field: str) -> bool:
    """Whether every live instance is in the index. A type that has none needs no reindexing."""
    name = lookups.lock_name(saga.name, field)
    if name not in runtime.indexed:
        if not store.registers.read("lookup", name).get("done"):
            if LookupRows(store.sql).has_unindexed(saga.names, field):
                return False
            store.registers.save("lookup", name, {"done": True})
        runtime.indexed.add(name)
    return True


def find(
    runtime: Runtime, cls: type[Saga], where: Mapping[str, Any], limit: int | None, after: object
) -> list[tuple[SagaRow, Saga]]:
    check_limit(limit)
    saga = definition_of(runtime.registry, cls)
    if not where:
        known = ", ".join(saga.lookups) or "none; declare some with the keyword lookups="
        raise InvalidArgument(f"find needs a value for a lookup. {cls.__name__} has {known}.")
    wanted = {field: lookups.text_of(cls, field, value) for field, value in where.items()}
    if (attempt := runtime.attempt()) and any(
        a.saga_type in saga.names for a in attempt.draft.sagas
    ):
        attempt.require_first_in_batch()
    last = keys.key_of(after) if isinstance(after, cls) else None
    if last is None and after is not None:
        last = key_text(cls, after)
    with runtime.connect() as store:
        for field in wanted:
            if not is_indexed(runtime, store, saga, field):
                raise NotIndexed(not_indexed(saga, field))
        return list(islice(_holding(store, saga, wanted, last, min(limit or _PAGE, _PAGE)), limit))


def reindex(
    runtime: Runtime, saga: SagaDefinition, progress: Callable[[int], None], refresh: Refresh
) -> int:
    """Index every live instance, from where an interrupted run stopped. Returns how many it did."""
    done = 0
    while True:
        count, finished = runtime.commit(partial(_reindex_page, saga, refresh))
        progress(done := done + count)
        if finished:
            return done


def forget_undeclared(runtime: Runtime, store: Store) -> None:
    """Mark the lookups that the code has dropped as unindexed, in case one is declared again."""
    for name in store.registers.names("lookup"):
        saga = runtime.registry.saga(lookups.saga_name_in(name))
        if (
            saga
            and name.startswith(lookups.LOCK_MARK)
            and name.rpartition(".")[2] not in saga.lookups
        ):
            store.registers.save("lookup", name, {})


def _reindex_page(
    saga: SagaDefinition, refresh: Refresh, draft: Draft, store: Store
) -> tuple[int, bool]:
    state = store.registers.lock("lookup", saga.name)
    start = state.get("key", "") if state.get("fields") == list(saga.lookups) else ""
    addresses = LookupRows(store.sql).live_from(saga.names, start, _PAGE + 1)
    draft.lock(page := addresses[:_PAGE])
    for address in page:
        if (row := draft.sagas[address]).status == "live":
            # A workflow that failed in its first turn has no state.
            loaded = saga.load(row.state, row.state_version) if row.state else None
            refresh(draft, address, loaded := loaded or saga.blank_for(address.key))
            index(draft, address, loaded, force=True)
    rest = {"key": addresses[-1].key, "fields": list(saga.lookups)} if addresses[_PAGE:] else {}
    store.registers.save("lookup", saga.name, rest)
    for field in () if rest else saga.lookups:
        store.registers.save("lookup", lookups.lock_name(saga.name, field), {"done": True})
    return len(page), not rest


def _holding(
    store: Store, saga: SagaDefinition, wanted: dict[str, str], last: str | None, size: int
) -> Iterator[tuple[SagaRow, Saga]]:
    """In the order of their keys. Each state is checked, as it may be newer than its entry."""
    field, value = next(iter(wanted.items()))
    while True:
        found = sorted(
            (key, name)
            for name in saga.names
            for key in LookupRows(store.sql).keys(name, field, value, last, size)
        )[:size]
        rows = store.sagas.read([Address(name, key) for key, name in found])
        for row in sorted(rows, key=lambda each: each.key):
            if row.status == "live":
                held = lookups.held_by(state := saga.load(row.state or b"", row.state_version))
                if all(text in held[name] for name, text in wanted.items()):
                    yield row, state
        if len(found) < size:
            return
        last, size = found[-1][0], _PAGE


def not_indexed(saga: SagaDefinition, field: str) -> str:
    return (
        f'Some live {saga.name} sagas are older than the lookup "{field}". Once no older worker '
        f"runs, index them with `sagas reindex {saga.name}`."
    )
