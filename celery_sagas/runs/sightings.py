"""Reading how runs stand, with a few statements for any number of handles."""

from collections.abc import Collection
from dataclasses import replace
from typing import cast

from celery_sagas.api.handle import ENDED, RunRef, Sighting, Status, Update
from celery_sagas.api.outcomes import WAS_ERASED, RunOutcome
from celery_sagas.api.workflow import record_in
from celery_sagas.engine.asks import why_refused
from celery_sagas.engine.rows import Address, AnswerRow, SagaRow
from celery_sagas.instances.models import status_of
from celery_sagas.operations.passwords import masked
from celery_sagas.sagas.starts import StartSearch
from celery_sagas.store.store import Store
from celery_sagas.tasks.progress import ProgressRows


def sight(store: Store, wanted: Collection[RunRef]) -> dict[RunRef, Sighting | None]:
    """Read how each run stands. It is None if its start is not stored, or is past retention."""
    by_id = [each for each in wanted if each.start_id]
    by_key = [each for each in wanted if not each.start_id]
    reader = _Reader(store)
    found = reader.started(by_id) | reader.latest(by_key)
    found |= _with_progress(store, found)
    return {each: reader.with_error(seen) if seen else None for each, seen in found.items()}


def _with_progress(store: Store, found: dict[RunRef, Sighting | None]) -> dict[RunRef, Sighting]:
    watched = {
        each: seen
        for each, seen in found.items()
        if each.is_watched and seen and seen.saga_id and seen.update.status not in ENDED
    }
    progress = ProgressRows(store.sql).of_sagas({str(seen.saga_id) for seen in watched.values()})
    return {
        each: replace(seen, update=replace(seen.update, progress=progress[seen.saga_id]))
        for each, seen in watched.items()
        if seen.saga_id in progress
    }


class _Reader:
    """Reads a start's row before its saga's, since a start moves from the one to the other."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # By a failed run's id, its entry in the failed list.
        self._entries: dict[str | None, str] = {}
        self._errors: dict[str, str] | None = None

    def started(self, wanted: list[RunRef]) -> dict[RunRef, Sighting | None]:
        starts = self._starts(wanted)
        running = {each: row for each, row in starts.items() if row.status not in ENDED}
        rows = self._sagas([each._replace(key=row.saga_key) for each, row in running.items()])
        runs = {row.id: row for row in rows}
        # Its run has ended since the start's row was read, and the key has passed to another.
        gone = [
            e for e, row in running.items() if row.status == "begun" and row.saga_id not in runs
        ]
        starts |= self._starts(gone)
        found: dict[RunRef, Sighting | None] = dict.fromkeys(wanted)
        for each, start in starts.items():
            run = runs.get(str(start.saga_id))
            found[each] = replace(self._of_run(run), id=start.message_id) if run else _of(start)
        return found | self._unrecorded([each for each in wanted if each not in starts])

    def _unrecorded(self, wanted: list[RunRef]) -> dict[RunRef, Sighting]:
        """Find the runs whose starts have no row: a message or a parent began them."""
        rows = self._sagas([each for each in wanted if each.key is not None])
        rows += self._store.sagas.with_ids({str(e.start_id) for e in wanted if e.key is None})
        runs = {id: row for row in rows for id in (row.id, row.meta.handle_id)}
        return {
            each: replace(self._of_run(row), id=str(each.start_id))
            for each in wanted
            if (row := runs.get(each.start_id)) and row.saga_type in each.names
        }

    def latest(self, wanted: list[RunRef]) -> dict[RunRef, Sighting | None]:
        keys = {str(each.key) for each in wanted}
        starts = self._store.answers.without_runs(keys)
        types = {name for each in wanted for name in each.start_types}
        sent = StartSearch(self._store.sql).hinted(types, keys)
        rows = self._sagas(wanted)
        found: dict[RunRef, Sighting | None] = {}
        for each in wanted:
            ours = [e for e in starts if e.saga_key == each.key and e.saga_type in each.names]
            runs = [e for e in rows if e.key == each.key and e.saga_type in each.names]
            ids = (id for key, name, id in sent if key == each.key and name in each.start_types)
            found[each] = self._newest(str(each.key), min(ids, default=None), ours, runs)
        return found

    def with_error(self, seen: Sighting) -> Sighting:
        if (entry := self._entries.get(seen.saga_id)) is None:
            return seen
        if self._errors is None:
            rows = self._store.failed.with_ids(set(self._entries.values()))
            self._errors = {row.message_id: row.error or "" for row in rows}
        cause = masked(self._errors.get(entry, "").partition("\n")[0])
        return replace(seen, update=replace(seen.update, error=cause or None))

    def _newest(
        self, key: str, sent: str | None, starts: list[AnswerRow], runs: list[SagaRow]
    ) -> Sighting | None:
        """Prefer an unfinished run, then the next start, and then whatever ended last.

        ``sent`` is the id of a start that was sent as a message, and so has no row of its own.
        """
        if run := next((each for each in runs if each.status != "completed"), None):
            return self._of_run(run)
        if waiting := [each for each in starts if each.status in ("waiting", "queued")]:
            return _of(min(waiting, key=lambda each: each.message_id))
        if sent:
            return Sighting(sent, key, Update("pending"))
        if runs:
            return self._of_run(max(runs, key=lambda each: each.id))
        return _of(max(starts, key=lambda each: each.at)) if starts else None

    def _of_run(self, row: SagaRow) -> Sighting:
        status, id = cast(Status, status_of(row)), row.meta.handle_id or row.id
        if status in ENDED:
            return _ended(id, row.key, row.id, status, row.outcome)
        if row.meta.failure and status == "failed":
            self._entries[row.id] = row.meta.failure.entry
        state = record_in(row.state)
        update = Update(status, state.flow_fields if state else {}, row.meta.abort_reason)
        return Sighting(id, row.key, update, row.id)

    def _starts(self, wanted: list[RunRef]) -> dict[RunRef, AnswerRow]:
        ids = {str(each.start_id) for each in wanted}
        rows = {row.message_id: row for row in self._store.answers.get(ids)} if ids else {}
        pairs = ((each, rows.get(str(each.start_id))) for each in wanted)
        return {each: row for each, row in pairs if row and row.saga_type in each.names}

    def _sagas(self, wanted: list[RunRef]) -> list[SagaRow]:
        addresses = {Address(name, str(each.key)) for each in wanted for name in each.names}
        return [row for row in self._store.sagas.read(addresses) if row.status != "new"]


def _of(start: AnswerRow) -> Sighting:
    """Return how a start stands whose run, if it had one, no longer has its saga's row."""
    id, key, status = start.message_id, str(start.saga_key), start.status
    if status in ENDED:
        return _ended(id, key, start.saga_id, cast(Status, status), start.body)
    if status not in ("failed", "rejected"):
        return Sighting(id, key, Update("pending"), is_queued=status == "queued")
    return Sighting(id, key, Update("failed", error=masked(why_refused(start))))


def _ended(id: str, key: str, saga_id: str | None, status: Status, kept: bytes | None) -> Sighting:
    outcome = RunOutcome.load(kept)
    error = WAS_ERASED if outcome.is_erased else outcome.reason
    return Sighting(id, key, Update(status, outcome.fields, error), saga_id, outcome=outcome)
