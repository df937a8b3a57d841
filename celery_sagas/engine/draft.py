"""One transaction's list of effects, and the sagas as those effects will leave them."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from celery_sagas.api.events import Event
from celery_sagas.api.times import When
from celery_sagas.engine import effects as fx
from celery_sagas.engine.meta import SagaMeta
from celery_sagas.engine.ports import Reader, Setup
from celery_sagas.engine.rows import (
    Address,
    AnswerRow,
    CallRow,
    MailRow,
    PageRow,
    Runs,
    SagaRow,
    TaskRow,
    TimeoutRow,
    Values,
    but,
)

_ABSENT = object()
# A saga with no more timeouts than this has them read with those of its batch mates.
_FEW_TIMEOUTS = 8
_NOT_STOPPED = {"paused_at": None, "failed_at": None}


class Moment(NamedTuple):
    """The database's time, tied to this process's monotonic clock, which no skew affects."""

    now: datetime
    monotonic: float


@dataclass
class Snapshots:
    """What ``load`` gives: locked sagas, and the timeouts and calls that the inputs name."""

    moment: Moment | None = None
    # The claimed rows that are still ours.
    mine: Collection[int] = ()
    sagas: dict[Address, SagaRow] = field(default_factory=dict)
    timeouts: dict[str, TimeoutRow | None] = field(default_factory=dict)
    calls: dict[str, CallRow] = field(default_factory=dict)
    answers: dict[str, AnswerRow] = field(default_factory=dict)
    # The sagas that hold each value that is looked up, and what those with timeouts are held under.
    holders: dict[Address, set[Address]] = field(default_factory=dict)
    values: dict[Address, Values] = field(default_factory=dict)
    # By the ids of the calls.
    runs: dict[str, Runs] = field(default_factory=dict)


class Draft:
    """Collects a transaction's effects, and shows the rows as those effects will leave them.

    Rows are never changed in place, so that ``undo`` only has to put the old ones back.
    """

    def __init__(self, setup: Setup, reader: Reader, loaded: Snapshots | None = None) -> None:
        self.setup = setup
        self.reader = reader
        self.loaded = loaded or Snapshots()
        self.effects: list[fx.Effect] = []
        self.sagas = dict(self.loaded.sagas)
        # Changed rows by saga id, then by their own. None stands for one that is gone.
        self.timeouts: defaultdict[str, dict[str, TimeoutRow | None]] = defaultdict(dict)
        self.calls: defaultdict[str, dict[str, CallRow | None]] = defaultdict(dict)
        self.jobs: dict[str, TaskRow | None] = {}
        self.scheduled: dict[str, TaskRow | None] = {}
        # The jobs of each unique key that has been given one, and those new jobs by their ids.
        self.unique_keys: dict[str, tuple[str, ...]] = {}
        self.unique_tasks: dict[str, TaskRow] = {}
        self.answers: dict[str, AnswerRow] = {}
        # The rows that handles read, by their ids and tokens.
        self.starts: dict[tuple[str, str], AnswerRow] = {}
        self.indexed: dict[Address, Values] = {}
        self.held: dict[Address | None, bool] = {}
        # The sagas that have been given a row which comes before those of this batch.
        self.ahead: dict[Address | None, bool] = {}
        # Changed mail by its mailbox, then by its position. None stands for what was taken out.
        self.mail: defaultdict[Address, dict[int, MailRow | None]] = defaultdict(dict)
        self.remembered: dict[str, Any] = {}
        # The stored messages that have been finished or revived.
        self.settled: dict[int, bool] = {}
        self._reported = 0
        self._names: dict[tuple[str, str], str] = {}
        self._replaced: list[tuple[int, dict[Any, Any], Any, Any]] = []
        self._read = dict(self.loaded.timeouts)
        self._read_whole: dict[str, list[TimeoutRow]] = {}

    @cached_property
    def moment(self) -> Moment:
        return self.loaded.moment or Moment(self.reader.now(), time.monotonic())

    @cached_property
    def now(self) -> datetime:
        return self.moment.now

    @cached_property
    def _only_calls(self) -> dict[str, list[CallRow]]:
        """By their sagas' ids, the loaded calls that are all that those sagas have stored."""
        calls, runs = self.loaded.calls, self.loaded.runs
        return {calls[id].saga_id: [calls[id]] for id in runs if runs[id].is_only_call}

    def due_at(self, type_name: str, due: When | None) -> datetime:
        """Return when a message or task of that type is due, which is never before now."""
        return max(self.setup.settings.due(type_name, due, self.now), self.now) if due else self.now

    def add(self, effect: fx.Effect) -> None:
        if apply := _APPLIERS.get(type(effect)):
            apply(self, effect)
        self.effects.append(effect)

    def set_meta(self, address: Address, meta: SagaMeta) -> None:
        self.add(fx.Amend(address, {"meta": meta}))

    def extend(self, effects: Iterable[fx.Effect]) -> None:
        for effect in effects:
            self.add(effect)

    def undo(self, length: int) -> None:
        """Drop the effects after the first ``length``, and restore the rows that they changed."""
        while self._replaced and self._replaced[-1][0] >= length:
            _, table, key, old = self._replaced.pop()
            if old is _ABSENT:
                del table[key]
            else:
                table[key] = old
        if any(isinstance(effect, fx.Lock) for effect in self.effects[length:]):
            self._read, self._read_whole = dict(self.loaded.timeouts), {}
        del self.effects[length:]
        self._reported = min(self._reported, length)

    def add_outgoing(self, row: TaskRow, due: When | None = None) -> None:
        self.add(fx.Publish(row, due))

    def report(self) -> None:
        """Give ``timeout_changing`` the changes that it has not had. Receivers may add more."""
        self.setup.listener.changing(self._unreported(), self)
        self._reported = len(self.effects)

    def _unreported(self) -> Iterator[Event]:
        while self._reported < len(self.effects):
            effect = self.effects[self._reported]
            self._reported += 1
            if isinstance(effect, fx.Log) and effect.is_reported:
                yield effect.entry

    def lock(self, addresses: Iterable[Address]) -> None:
        if missing := set(addresses) - self.sagas.keys():
            for row in self.reader.lock_sagas(missing):
                self.add(fx.Lock(row))

    def read_timeouts(self, ids: Iterable[str]) -> None:
        """Read ahead timeouts whose sagas are locked."""
        if missing := [each for each in ids if each not in self._read]:
            self._read |= dict.fromkeys(missing)
            self._read |= {row.id: row for row in self.reader.read_timeouts(missing, lock=True)}

    def timeout(self, saga: SagaRow, timeout_id: str) -> TimeoutRow | None:
        if timeout_id in self.timeouts[saga.id]:
            return self.timeouts[saga.id][timeout_id]
        if (
            saga.pending_timeouts
            and timeout_id not in self._read
            and self._few_timeouts(saga) is None
        ):
            self.read_timeouts([timeout_id])
        row = self._read.get(timeout_id) if saga.pending_timeouts else None
        return row if row and row.saga_id == saga.id else None

    def timeout_named(self, saga: SagaRow, name: str) -> str | None:
        """The id of the timeout that has, or in this transaction had, the name."""
        if known := self._names.get((saga.id, name)):
            return known
        stored = self._few_timeouts(saga)
        if stored is None:
            stored = self.reader.timeout_named(saga.id, name)
            self._read |= {row.id: row for row in stored}
        return next((row.id for row in stored if row.current_name == name), None)

    def timeouts_of(self, saga: SagaRow, types: Collection[str] | None) -> list[TimeoutRow]:
        stored = self._few_timeouts(saga)
        if stored is None:
            stored = self.reader.timeouts_of([saga.id], types)
        rows = {row.id: row for row in stored} | self.timeouts[saga.id]
        return [row for row in rows.values() if row and (types is None or row.type in types)]

    def call(self, saga_id: str, call_id: str) -> CallRow | None:
        return self.calls[saga_id].get(call_id, self.loaded.calls.get(call_id))

    def find_call(self, saga_id: str, call_id: str) -> CallRow | None:
        """Find a call by its own id or by its task's, whether or not it has been loaded."""
        changed = self.calls[saga_id]
        if call_id in changed:
            return changed[call_id]
        rows = ({row.id: row for row in self.reader.find_calls(call_id)} | changed).values()
        found = (row for row in rows if row and call_id in (row.id, row.task_id))
        return next((row for row in found if row.saga_id == saga_id), None)

    def lock_jobs(self, ids: Collection[str], states: Collection[str]) -> list[TaskRow]:
        """Lock these jobs of calls, and return those that are in one of the states."""
        stored = self.reader.lock_jobs([each for each in ids if each not in self.jobs])
        rows = [*stored, *(self.jobs.get(each) for each in ids)]
        return [row for row in rows if row and row.state in states]

    def calls_of(self, saga_id: str, *statuses: str, most: int | None = None) -> list[CallRow]:
        """Return the saga's calls that have these statuses, the last to have succeeded first."""
        changed = self.calls[saga_id]
        stored = self._only_calls.get(saga_id) or self.reader.calls_of(
            saga_id, statuses, most and most + len(changed)
        )
        rows = ({row.id: row for row in stored} | changed).values()
        found = [row for row in rows if row and row.status in statuses]
        return sorted(found, key=lambda row: -row.position)[:most]

    def pages(self, saga_id: str, first: int) -> list[PageRow]:
        """Return the pages that hold a workflow's turns from that one on."""
        new, is_dropped = list[PageRow](), False
        for effect in self.effects:
            if type(effect) is fx.AddPage and effect.row.saga_id == saga_id:
                new.append(effect.row)
            elif type(effect) is fx.DropPages and effect.saga_id == saga_id:
                new, is_dropped = [], True
        return new if is_dropped else [*self.reader.pages(saga_id, first), *new]

    def _few_timeouts(self, saga: SagaRow) -> list[TimeoutRow] | None:
        """All of its stored timeouts, or None if they are many: there may be 100,000."""
        loaded = self.loaded.sagas.get(Address(saga.saga_type, saga.key))
        if loaded is None or loaded.pending_timeouts > _FEW_TIMEOUTS:
            return None
        if not loaded.pending_timeouts or loaded.id != saga.id:
            return []
        if not self._read_whole:
            mates = self.loaded.sagas.values()
            whole: dict[str, list[TimeoutRow]] = {
                each.id: [] for each in mates if 0 < each.pending_timeouts <= _FEW_TIMEOUTS
            }
            for row in self.reader.timeouts_of(whole, None):
                whole[row.saga_id].append(row)
                self._read[row.id] = row
            self._read_whole = whole
        return self._read_whole[saga.id]

    def _log(self, log: fx.Log) -> None:
        """Count the entry in its saga's version."""
        entry = log.entry
        # What arrives during a pause must not spoil the edit that it was paused for.
        if log.in_journal and log.expires_at is None and entry.event != "held":
            address = Address(entry.saga_type, str(entry.key))
            if saga := self.sagas.get(address):
                self._update(address, version=saga.version + 1)

    def _start(self, start: fx.Start) -> None:
        started = SagaRow(*start.address, start.id, "live", meta=start.meta, started_at=self.now)
        self._set(self.sagas, start.address, started)

    def _save(self, save: fx.Save) -> None:
        self._update(
            save.address, state=save.state, state_version=save.version, updated_at=self.now
        )

    def _index(self, index: fx.Index) -> None:
        meta = replace(self.sagas[index.address].meta, lookups=index.hashes)
        self._update(index.address, meta=meta)
        self._set(self.indexed, index.address, index.values)

    def _abort(self, abort: fx.Abort) -> None:
        meta, why = self.sagas[abort.address].meta, abort.whole_reason or abort.why
        meta = replace(meta, abort_message=abort.then, abort_reason=why, rewind=None)
        meta = replace(meta, journaled_reason=abort.why)
        self._update(abort.address, status="aborting", meta=meta, **_NOT_STOPPED)

    def _complete(self, complete: fx.Complete) -> None:
        times = {"completed_at": self.now, "updated_at": self.now, **_NOT_STOPPED}
        address, end = complete.address, {"ending": complete.ending, "outcome": complete.outcome}
        before = self.sagas[address].meta
        meta = SagaMeta(handle_id=before.handle_id, is_awaited=before.is_awaited)
        self._update(address, status="completed", state=None, meta=meta, **end, **times)

    def _post(self, post: fx.Post) -> None:
        if post.row.held or post.row.ordered_at:
            self._set(self.held if post.row.held else self.ahead, post.row.address, True)

    def _publish(self, publish: fx.Publish) -> None:
        row = publish.row
        if row.key is not None:
            self._set(self.scheduled, row.key, row)
        elif row.unique_key is not None:
            self._set(self.unique_tasks, row.id, row)
        elif row.call_id is not None:
            is_unplaced = row.limit_name is not None or publish.due is not None
            self._set(self.jobs, row.id, but(row, state="scheduled") if is_unplaced else row)

    def _save_call(self, address: Address, call: CallRow) -> None:
        self._set(self.calls[call.saga_id], call.id, call)
        saga = self.sagas[address]
        if saga.id != call.saga_id or saga.status == "completed":
            return
        if call.meta.is_unknown and not saga.meta.has_unknown_outcomes:
            self._update(address, meta=replace(saga.meta, has_unknown_outcomes=True))
        elif not saga.meta.has_calls:
            self._update(address, meta=replace(saga.meta, has_calls=True))

    def _set_timeout(self, change: fx.SetTimeout) -> None:
        self._log(change)
        before, after = change.before, change.after
        row = after or before
        assert row is not None
        self._set(self.timeouts[row.saga_id], row.id, after)
        if row.current_name is not None:
            self._set(self._names, (row.saga_id, row.name), row.id)
        if step := bool(after) - bool(before):
            address = Address(row.saga_type, row.key)
            self._update(address, pending_timeouts=self.sagas[address].pending_timeouts + step)

    def _update(self, address: Address, **changes: Any) -> None:
        self._set(self.sagas, address, but(self.sagas[address], **changes))

    def _set(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        self._replaced.append((len(self.effects), table, key, table.get(key, _ABSENT)))
        table[key] = value


# How each effect shows in the draft. The others are only written.
_APPLIERS: dict[type[fx.Effect], Callable[[Draft, Any], None]] = {
    fx.Log: Draft._log,
    fx.Start: Draft._start,
    fx.Save: Draft._save,
    fx.Index: Draft._index,
    fx.Abort: Draft._abort,
    fx.Complete: Draft._complete,
    fx.Publish: Draft._publish,
    fx.Post: Draft._post,
    fx.SetMail: lambda d, e: d._set(d.mail[e.box], e.position, e.row),
    fx.Amend: lambda d, e: d._update(e.address, **e.columns),
    fx.Lock: lambda d, e: d._set(d.sagas, Address(e.row.saga_type, e.row.key), e.row),
    fx.Remember: lambda d, e: d._set(d.remembered, e.key, e.value),
    fx.SetTimeout: Draft._set_timeout,
    fx.EndTimeouts: lambda d, e: d._update(e.address, pending_timeouts=0),
    fx.SaveCall: lambda d, e: d._save_call(e.address, e.row),
    fx.DeleteCall: lambda d, e: d._set(d.calls[e.row.saga_id], e.row.id, None),
    fx.EndJob: lambda d, e: d._set(d.jobs, e.id, None),
    fx.CancelJob: lambda d, e: d._set(d.jobs, e.id, None),
    fx.Unschedule: lambda d, e: d._set(d.scheduled, e.key, None),
    fx.SetUnique: lambda d, e: d._set(d.unique_keys, e.key, e.ids),
    fx.Answer: lambda d, e: d._set(d.answers, e.row.message_id, e.row),
    fx.SetStart: lambda d, e: d._set(d.starts, (e.row.message_id, e.row.token), e.row),
    fx.Finish: lambda d, e: d._set(d.settled, e.row.seq, True),
    fx.Revive: lambda d, e: d._set(d.settled, e.row.seq, True),
}
