"""Reading journals for operators, newest entry first."""

from collections.abc import Sequence

from celery_sagas.calls.statements import CallRows
from celery_sagas.engine.rows import Address
from celery_sagas.events.models import EventView, event_of
from celery_sagas.events.search import EventSearch
from celery_sagas.events.statements import LAST, EventRows
from celery_sagas.operations import paging
from celery_sagas.operations.base import ForOperator
from celery_sagas.operations.paging import Page
from celery_sagas.store.store import Store


class Journals(ForOperator):
    def of(self, saga: Address, *, limit: int = 50, after: str | None = None) -> Page[EventView]:
        """Return a page of the journal of every instance that has had the saga's key."""
        start, most = paging.position(after, paging.TIME_AND_SERIAL), paging.with_one_more(limit)
        names, place = (
            self._runtime.registry.saga_names(saga.saga_type),
            start[1] if start else LAST,
        )
        with self._runtime.connect() as store:
            found = EventRows(store.sql).journal(names, saga.key, place, most, backwards=True)
            _link(store, names, entries := [event_of(each) for each in reversed(found)])
        return paging.page_of(entries, limit, lambda each: each, lambda each: (each.at, each.seq))

    def unreceived(
        self, type: str | None = None, *, limit: int = 50, after: str | None = None
    ) -> Page[EventView]:
        """Published events that no saga or handler of this endpoint took, newest first."""
        start, most = paging.position(after, paging.TIME_AND_SERIAL), paging.with_one_more(limit)
        with self._runtime.connect() as store:
            rows = EventSearch(store.sql).unreceived(self._names.types(type), start, most)
        return paging.page_of(rows, limit, lambda r: event_of(r[0]), lambda r: (r[1], r[0].seq))


def _link(store: Store, saga_types: Sequence[str], entries: list[EventView]) -> None:
    """Give one key's entries the ids of the calls and failures that can be opened."""
    parked = {str(each.message_id) for each in entries if each.event == "parked"}
    failures = {
        row.message_id: row.seq
        for row in (store.failed.with_ids(parked) if parked else ())
        if any(key == entries[0].key and name in saga_types for name, key in row.sagas)
    }
    named = {e["id"] for each in entries for e in each.effects if e["effect"].endswith("called")}
    named |= {str(each.message_id) for each in entries if each.event.startswith("call ")}
    calls = {row.id for row in CallRows(store.sql).read(sorted(named))}
    for entry in entries:
        id = entry.message_id
        # Calling a child also sends its message, which need not be told twice.
        called = {e["id"] for e in entry.effects if e["effect"].endswith("called")}
        effects = [e for e in entry.effects if not (e["effect"] == "sent" and e["id"] in called)]
        entry.effects = [e | {"open": True} if e.get("id") in calls else e for e in effects]
        entry.call_id = id if id in calls and entry.event.startswith("call ") else None
        entry.failure_entry = failures.get(str(id)) if entry.event == "parked" else None
