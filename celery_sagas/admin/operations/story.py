"""A saga's story, newest first: its journal, then what the history has from before that."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from celery_sagas.admin.operations.results import StoryEntry
from celery_sagas.api.history import Change
from celery_sagas.core.rows import JournalRow
from celery_sagas.operations import paging
from celery_sagas.operations.base import ForOperator
from celery_sagas.operations.events import event_of
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import masked, masked_body, masked_state
from celery_sagas.sagas.models import Instance
from celery_sagas.store.search.history import HistoryQuery, HistorySearch
from celery_sagas.store.search.unreceived import UnreceivedSearch
from celery_sagas.store.store import Store

_LAST = 2**63 - 1
# An operator's change to a timeout has that timeout's id as its message id.
_TO_TIMEOUTS = ("rescheduled", "brought forward", "cancelled")


class Stories(ForOperator):
    def of(self, saga: Instance, *, limit: int = 50, after: str | None = None) -> Page[StoryEntry]:
        """It covers every instance that has had the key."""
        start, most = paging.position(after, paging.TIME_AND_SIGNED), paging.with_one_more(limit)
        stored, key = saga.address
        history = HistoryQuery(
            saga_types=(names := self._runtime.registry.saga_names(stored)), keys=[key]
        )
        place, found = start[1] if start else _LAST, []
        with self._runtime.connect() as store:
            if place > 0:
                rows = store.journal.page(names, key, place, most, backwards=True)
                found = _linked(store, history, [_entry(*each) for each in reversed(rows)])
            if len(found) < most:
                start = (found[-1].at, 0) if found else start and (start[0], max(-place, 0))
                older = HistorySearch(store.sql).page(history, start, most - len(found))
                found += _from_history(older)
        return paging.page_of(found, limit, lambda each: each, lambda each: (each.at, each.seq))

    def unreceived(
        self, type: str | None = None, *, limit: int = 50, after: str | None = None
    ) -> Page[StoryEntry]:
        """Published events that no saga or handler of this endpoint took, newest first."""
        start, most = paging.position(after, paging.TIME_AND_SERIAL), paging.with_one_more(limit)
        with self._runtime.connect() as store:
            rows = UnreceivedSearch(store.sql).page(self._names.types(type), start, most)
        return paging.page_of(rows, limit, lambda r: _entry(*r), lambda r: (r[1].expires_at, r[0]))


def _entry(seq: int, row: JournalRow) -> StoryEntry:
    details = {k: v for k, v in row.details.items() if k in StoryEntry.__dataclass_fields__}
    details |= {name: masked(details[name]) for name in ("error", "reason") if details.get(name)}
    if "changes" in details:
        text = json.dumps(details["changes"], separators=(",", ":"))
        details["changes"] = json.loads(masked_state(text))
    body = row.body and masked_body(row.type or "", row.body)
    saga = row.saga_type, row.key, row.saga_id
    return StoryEntry(seq, row.event, row.at, *saga, row.type, row.message_id, body, **details)


def _linked(store: Store, history: HistoryQuery, entries: list[StoryEntry]) -> list[StoryEntry]:
    """With the ids of the timeouts, calls and failures that can be opened."""
    firings: dict[str | None, str | None] = {}
    if times := [each.at for each in entries if each.event == "triggered"]:
        query = replace(history, events=["triggered"], times=times)
        found = HistorySearch(store.sql).page(query, None, paging.LARGEST_PAGE)
        firings = {change.trigger_id: change.timeout_id for _, change in found}
    parked = {str(each.message_id) for each in entries if each.event == "parked"}
    failures = {
        row.message_id: row.seq
        for row in (store.failed.with_ids(parked) if parked else ())
        if any(
            key == entries[0].key and name in (history.saga_types or ()) for name, key in row.sagas
        )
    }
    named = {e["id"] for each in entries for e in each.effects if e["effect"].endswith("called")}
    named |= {str(each.message_id) for each in entries if each.event.startswith("call ")}
    calls = {row.id for row in store.calls.read(sorted(named))}

    def linked(entry: StoryEntry) -> StoryEntry:
        id = entry.message_id
        # Calling a child also sends its message, which need not be told twice.
        called = {e["id"] for e in entry.effects if e["effect"].endswith("called")}
        effects = [e for e in entry.effects if not (e["effect"] == "sent" and e["id"] in called)]
        return replace(
            entry,
            effects=[e | {"open": True} if e.get("id") in calls else e for e in effects],
            timeout_id=id if entry.event in _TO_TIMEOUTS else firings.get(id),
            call_id=id if id in calls and entry.event.startswith("call ") else None,
            failure_entry=failures.get(str(id)) if entry.event == "parked" else None,
        )

    return list(map(linked, entries))


def _from_history(changes: Sequence[tuple[int, Change]]) -> list[StoryEntry]:
    # The history calls every ending "completed", also that of an abort.
    aborted = {change.saga_id for _, change in changes if change.event == "aborted"}
    entries = []
    for seq, change in changes:
        event: str = "brought forward" if event_of(change).label == "triggered" else change.event
        if change.saga_id in aborted:
            event = {"aborted": "aborting", "completed": "aborted"}.get(event, event)
        saga = change.saga_type, change.key or "", change.saga_id
        entries.append(
            StoryEntry(
                *(-seq, event, change.at, *saga, change.type, change.message_id, change.payload),
                actor=change.actor,
                reason=change.reason,
                error=change.rejection,
                due_at=str(change.due_at) if change.event in ("requested", "rescheduled") else None,
                timeout_id=change.timeout_id,
            )
        )
    return entries


def due_time(of: StoryEntry | dict[str, Any]) -> datetime | None:
    """When an entry, or one of its effects, made a timeout due."""
    if isinstance(of, dict):
        is_set = of["effect"] in ("timeout requested", "timeout rescheduled")
        return datetime.fromisoformat(of["due_at"]) if is_set else None
    return datetime.fromisoformat(of.due_at) if of.due_at else None
