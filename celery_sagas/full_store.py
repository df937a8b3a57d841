"""The store's load and commit steps, which touch every table, and what a draft may read."""

import time
from collections.abc import Collection, Sequence
from datetime import datetime

import sqlalchemy as sa

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.calls.statements import CallRows
from celery_sagas.engine.draft import Moment, Snapshots
from celery_sagas.engine.ports import Setup
from celery_sagas.engine.route import Fired, Outcome, ReceivedByLookup, Routed
from celery_sagas.engine.rows import (
    Address,
    AnswerRow,
    CallRow,
    MailRow,
    MessageRow,
    PageRow,
    SagaRow,
    StoredMessage,
    TaskRow,
    TimeoutRow,
)
from celery_sagas.engine.writes import Writes
from celery_sagas.events.statements import EventRows
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.messages.mailbox import MailRows
from celery_sagas.sagas.waiting_starts import LimitedStarts
from celery_sagas.store.dialects.base import rows_as
from celery_sagas.store.sql import NOW, SESSION_ID
from celery_sagas.store.store import LazyPart, Store
from celery_sagas.tasks.leases import LeaseRows
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.tasks.unique_keys import UniqueKeys
from celery_sagas.timeouts.statements import TimeoutRows
from celery_sagas.workflows.records import PageRows

_MOST_RELEASED = 100
_HERE_AND_NOW = sa.select(NOW, SESSION_ID)


class FullStore(Store):
    timeouts = LazyPart(TimeoutRows)
    events = LazyPart(EventRows)
    tasks = LazyPart(TaskRows)
    leases = LazyPart(LeaseRows)
    unique_keys = LazyPart(UniqueKeys)
    calls = LazyPart(CallRows)
    lookups = LazyPart(LookupRows)
    mail = LazyPart(MailRows)
    _pages = LazyPart(PageRows)

    def load(self, token: str, seqs: list[int], batch: Sequence[Routed], wait: float) -> Snapshots:
        self.sql.reuse_plans()
        inputs = [each for routed in batch for each in routed.inputs]
        timeout_ids = [each.timeout_id for each in inputs if isinstance(each, Fired)]
        mine = self.messages.lock_mine(token, seqs)
        locked = self.sagas.lock({address for routed in batch for address in routed.addresses})
        timeouts = self.timeouts.get(timeout_ids)
        called = self.calls.with_runs([e.call_id for e in inputs if isinstance(e, Outcome)])
        answers = self.answers.lock({r.row.message_id for r in batch if r.row.meta.ask})
        values = self.lookups.values_of([r.addresses[0] for r in batch if r.values is not None])
        self.sql.wait_for_locks(wait)
        [(now, self.session_id)] = self.sql.ask(_HERE_AND_NOW)
        calls = list(called)
        return Snapshots(
            Moment(now, time.monotonic()),
            {seq for (seq,) in mine} | {each.row.seq for each in batch if not each.row.is_stored},
            {Address(row.saga_type, row.key): row for row in locked},
            dict.fromkeys(timeout_ids) | {row.id: row for row in timeouts},
            {row.id: row for row, _ in calls},
            {row.message_id: row for row in rows_as(AnswerRow, answers)},
            self.holders([each for each in inputs if isinstance(each, ReceivedByLookup)]),
            dict(values),
            {row.id: runs for row, runs in calls},
        )

    def write(self, writes: Writes) -> None:
        self.sagas.save(writes.sagas)
        self._write_indexes(writes)
        self.sagas.delete(writes.unused)
        self._pages.write(writes.old_pages, writes.pages)
        self.mail.write(writes.old_mail, writes.mail)
        self.answers.give(writes.answers)
        self.answers.set_starts(writes.starts)
        self.answers.end_starts(writes.ended_starts)
        self.tasks.add_missing(writes.deferred)
        self._continue(writes)
        self.events.add(writes.events)
        for saga in writes.trimmed:
            self.events.trim(saga.key, saga.id)
        self.timeouts.delete(writes.old_timeouts)
        self.timeouts.add(writes.new_timeouts)
        self.calls.delete(writes.old_calls)
        self.calls.save(writes.calls)
        self.tasks.add(writes.tasks)
        if writes.unique_tasks:
            self.tasks.put(list(writes.unique_tasks.values()))
        if writes.unique_keys:
            self.unique_keys.save(writes.unique_keys, writes.now)
        self.tasks.replace_keyed(writes.scheduled)
        self.tasks.cancel(writes.cancelled_jobs)
        self.tasks.end(writes.ended_jobs)
        self.tasks.end_inline(writes.ended_inline)
        self._write_claimed(writes)
        self.timeouts.end(writes.ended, writes.now)
        self.failed.delete(writes.old_failures)
        self._write_new(writes)
        self.messages.drop_deadlines(writes.deadlines, writes.now)
        # After the new rows, which may hold a message for a saga that started later in the batch.
        freed = self.messages.release(writes.opened)
        # Stepping back shuffles a saga's timeouts, which fire only in order. Unless each one
        # that gets through calls up the next, a long line of them moves one step per back-off.
        contended = {row.key for row in writes.finished if row.deferrals and row.key is not None}
        freed.append(self.messages.release_stepped_back(contended, writes.now, _MOST_RELEASED))
        writes.freed = freed

    def _continue(self, writes: Writes) -> None:
        """If a start and its run both fail, the run's error is the one that is passed on."""
        for each in sorted(writes.continued, key=lambda each: each.saga_id is None):
            key, conclusion = each.conclusion.key, each.conclusion.dump()
            ids = self.answers.of_run(key, each.saga_id) if each.saga_id else [str(each.start_id)]
            rows = [row for id in ids for row in self.tasks.with_id(key, id)]
            self.tasks.conclude([e for e in rows if e.state == "deferred"], conclusion, writes.now)

    def _write_indexes(self, writes: Writes) -> None:
        """A new value's lock waits for whoever is holding a message for it, which is then seen."""
        if writes.last_values:
            self.lookups.remember(writes.last_values)
        added = self.lookups.replace(writes.indexes) if writes.indexes else []
        names = ((writes.lookup_locks.get((a.saga_type, by), ()), text) for a, by, text in added)
        if locks := {Address(name, text) for some, text in names for name in some}:
            self.sagas.lock(locks)
            writes.unused += locks
            writes.opened |= locks

    def _write_claimed(self, writes: Writes) -> None:
        self.order.forget([*writes.finished, *writes.parked])
        self.order.record(writes.routes)
        self.messages.delete([row.seq for row in writes.finished])
        for (handed_back, values), seqs in writes.updated.items():
            (self.messages.hand_back if handed_back else self.messages.update)(seqs, **dict(values))
        for row in writes.parked:
            self.failed.park(row)
        for row in writes.revived:
            self.failed.revive(row)
        for rows, status in ((writes.parked, "failed"), (writes.revived, "staged")):
            for row in rows:
                if row.kind == "timeout":
                    self.timeouts.set_status(str(row.meta.timeout_id), row.message_id, status)

    def _write_new(self, writes: Writes) -> None:
        rows, once = writes.messages, writes.once
        if once:
            new = self.messages.unseen({name: row.available_at for name, row in once.items()})
            rows = [r for r in rows if once.get(r.message_id) is not r or r.message_id in new]
            writes.made_ready &= bool(rows or writes.revived)
        self.messages.add(rows)

    # What a draft may read

    def now(self) -> datetime:
        return self.sql.now()

    def lock_sagas(self, addresses: Collection[Address]) -> list[SagaRow]:
        return list(self.sagas.lock(addresses))

    def read_sagas(self, addresses: Collection[Address]) -> list[SagaRow]:
        return self.sagas.read(addresses)

    def holders(self, wanted: Sequence[ReceivedByLookup]) -> dict[Address, set[Address]]:
        entries = {
            (name, each.field, each.address.key): each.address
            for each in wanted
            for name in each.receiver.names
        }
        found: dict[Address, set[Address]] = {address: set() for address in entries.values()}
        for field, value, saga_type, key in self.lookups.holders(entries):
            found[entries[saga_type, field, value]].add(Address(saga_type, key))
        return found

    def pages(self, saga_id: str, first: int) -> list[PageRow]:
        return self._pages.read(saga_id, first)

    def oldest_mail(
        self, box: Address, type_name: str | None, after: int, most: int
    ) -> list[MailRow]:
        return self.mail.oldest(box, type_name, after, most)

    def add_claimed(self, row: MessageRow, token: str, now: datetime) -> StoredMessage:
        return self.messages.add_claimed(row, token, now)

    def read_timeouts(self, ids: Collection[str], *, lock: bool = False) -> list[TimeoutRow]:
        return list(self.timeouts.get(ids, lock=lock))

    def timeout_named(self, saga_id: str, name: str) -> list[TimeoutRow]:
        return self.timeouts.named(saga_id, name)

    def timeouts_of(self, ids: Collection[str], types: Collection[str] | None) -> list[TimeoutRow]:
        return self.timeouts.of_sagas(ids, types)

    def calls_of(self, saga_id: str, statuses: Sequence[str], most: int | None) -> list[CallRow]:
        return self.calls.of_saga(saga_id, statuses, most)

    def read_calls(self, ids: list[str]) -> list[CallRow]:
        return self.calls.read(ids)

    def find_calls(self, call_id: str) -> list[CallRow]:
        return self.calls.find(call_id)

    def lock_failed(self, address: Address) -> list[StoredMessage]:
        ids = {row.message_id for row in self.failed.of_saga(address)}
        locked = self.failed.with_ids(ids, lock=True) if ids else ()
        return [row for row in locked if address in row.sagas]

    def lock_jobs(self, ids: Collection[str]) -> list[TaskRow]:
        return self.tasks.lock(ids)

    def read_jobs(self, ids: Collection[str], *, may_be_stale: bool) -> list[TaskRow]:
        rows = self.tasks.get(ids)
        if self.sql.own or not self.sql.reads_snapshots:
            return rows
        # Only a lock sees past the snapshot of a caller's transaction.
        known = [e for e in rows if e.has_ended or (may_be_stale and e.first_published_at)]
        return known + self.tasks.lock(set(ids) - {row.id for row in known})

    def lock_unique(self, key: str) -> list[str]:
        return self.unique_keys.lock(key)

    def lock_scheduled(self, key: str) -> TaskRow | None:
        locked = self.tasks.lock([row.id for row in self.tasks.keyed([key])])
        return next((row for row in locked if row.key == key), None)

    def jobs_of_calls(self, address: Address) -> list[TaskRow]:
        return self.leases.of_calls(address)

    def read_start(self, id: str) -> AnswerRow | None:
        return next(iter(self.answers.get([id])), None)

    def starts_without_runs(self, key: str) -> list[AnswerRow]:
        return self.answers.without_runs([key])

    def has_unplaced_start(self, saga: Address) -> bool:
        return self.tasks.has_unplaced_start(saga)

    def limited_starts(self, setup: Setup, saga: SagaDefinition, most: int) -> list[TaskRow]:
        return LimitedStarts(self.sql).unstarted(setup, saga, most)

    def lock_awaited_starts(self, job: TaskRow) -> list[AnswerRow]:
        rows = job, *self.tasks.members([] if job.path == "" else [job.id])
        return self.answers.locked([row.message_id for row in rows if row.meta.is_deferred])

    def unleased_at(self, queue: str) -> datetime | None:
        at = self.registers.read("unleased", queue).get("at")
        return datetime.fromisoformat(at) if at else None

    def is_running(self, job_id: str) -> bool:
        rows = *self.tasks.lock([job_id]), *self.tasks.lock_members([job_id])
        return any(row.state == "running" for row in rows)
