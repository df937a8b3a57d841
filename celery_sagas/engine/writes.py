"""The pure half of step four, commit: from a list of effects to the rows that must be written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, TypeVar

from celery_sagas.api.lookups import lock_name
from celery_sagas.api.times import When, resolve
from celery_sagas.engine import effects as fx
from celery_sagas.engine import journal, lanes
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import (
    Address,
    AnswerRow,
    CallRow,
    Lessee,
    MailRow,
    MessageRow,
    PageRow,
    SagaRow,
    StoredMessage,
    TaskRow,
    TaskState,
    TimeoutRow,
    Values,
    but,
)

LEASE = timedelta(seconds=1)
_TRIM_EVERY = 500
# What these do is in the draft's rows, or is not stored at all.
_NOT_WRITTEN = {fx.Save, fx.Amend, fx.SaveCall, fx.DeleteCall, fx.SetMail, fx.SetUnique}
_NOT_WRITTEN |= {fx.Sent, fx.AskToEnd}

_Row = TypeVar("_Row", MessageRow, TaskRow)


@dataclass
class Writes:
    now: datetime
    sagas: list[SagaRow] = field(default_factory=list)
    # Keys that were locked but have no saga.
    unused: list[Address] = field(default_factory=list)
    # Sagas for which held messages should be looked at again.
    opened: set[Address] = field(default_factory=set)
    events: list[fx.Log] = field(default_factory=list)
    # Sagas whose journals may have grown too long.
    trimmed: list[SagaRow] = field(default_factory=list)
    indexes: dict[Address, Values] = field(default_factory=dict)
    # By address and id, the sagas that have ended, and their last values if those have changed.
    last_values: dict[tuple[Address, str], Values | None] = field(default_factory=dict)
    # For each saga type and lookup that messages are sent by, the names that they are held under.
    lookup_locks: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    pages: list[PageRow] = field(default_factory=list)
    old_pages: set[str] = field(default_factory=set)
    mail: list[MailRow] = field(default_factory=list)
    old_mail: list[tuple[Address, int]] = field(default_factory=list)
    answers: list[AnswerRow] = field(default_factory=list)
    starts: list[AnswerRow] = field(default_factory=list)
    ended_starts: list[AnswerRow] = field(default_factory=list)
    deferred: list[TaskRow] = field(default_factory=list)
    continued: list[fx.Continue] = field(default_factory=list)
    old_timeouts: list[str] = field(default_factory=list)
    new_timeouts: list[TimeoutRow] = field(default_factory=list)
    # The ids of sagas that ended while they had timeouts.
    ended: list[str] = field(default_factory=list)
    # The ids of the entries to delete from the failed list, if it has them.
    old_failures: set[str] = field(default_factory=set)
    calls: list[CallRow] = field(default_factory=list)
    old_calls: list[str] = field(default_factory=list)
    deadlines: list[str] = field(default_factory=list)
    tasks: list[TaskRow] = field(default_factory=list)
    # By key. None deletes.
    scheduled: dict[str, TaskRow | None] = field(default_factory=dict)
    # By id, and the ids by their unique keys.
    unique_tasks: dict[str, TaskRow] = field(default_factory=dict)
    unique_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    cancelled_jobs: set[str] = field(default_factory=set)
    ended_jobs: dict[str, TaskState] = field(default_factory=dict)
    # Those whose outcomes were handled without being stored.
    ended_inline: list[str] = field(default_factory=list)
    messages: list[MessageRow] = field(default_factory=list)
    # Those of the messages that are dropped if their ids have been seen.
    once: dict[str, MessageRow] = field(default_factory=dict)
    finished: list[StoredMessage] = field(default_factory=list)
    parked: list[StoredMessage] = field(default_factory=list)
    revived: list[StoredMessage] = field(default_factory=list)
    # Claimed rows by whether they are handed back, and by their new values.
    updated: defaultdict[tuple[bool, tuple[tuple[str, Any], ...]], list[int]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The sagas of rows that are about to wait.
    routes: list[tuple[StoredMessage, list[Address]]] = field(default_factory=list)
    # What follows the commit: whether there is work now, and the times of later wake-ups. A limit
    # that may have a place to give counts as a filled outbox.
    made_ready: bool = False
    filled_outbox: bool = False
    has_inline_calls: bool = False
    # The inline calls that are stored under the lessee's lease.
    leased: list[TaskRow] = field(default_factory=list)
    wake_ups: set[datetime] = field(default_factory=set)
    # Called after the commit, as when a suspended workflow is put in this process's cache.
    after_commit: list[Callable[[], None]] = field(default_factory=list)
    # Set by the store: the waiting rows that it made ready, at their original times.
    freed: Sequence[Iterable[object]] = ()

    @property
    def answered(self) -> set[int]:
        """The hashes of the asks' ids and the runs' keys whose waiters have something to read."""
        ids = [row.message_id for row in self.answers if row.status not in ("begun", "withdrawn")]
        keys = [str(row.saga_key) for row in self.ended_starts]
        keys += [row.key for row in self.sagas if row.failed_at and row.meta.handle_id]
        return set(map(lanes.hash_of, (*ids, *keys)))

    @property
    def has_freed(self) -> bool:
        return any(map(list, self.freed))


def writes_of(draft: Draft, lessee: Lessee | None = None) -> Writes:
    """Return the rows that the draft's effects must write.

    The effects are left unchanged, since a transaction that is run again must read the clock again.
    """
    fold = _Fold(draft)
    fold.take(draft.effects)
    fold.finish()
    fold.lease(lessee)
    return fold.writes


def in_lane(row: MessageRow) -> int:
    return row.lane or lanes.lane_of(row.type, lanes.RECORDED if row.routed else lanes.UNROUTED)


class _Fold:
    def __init__(self, draft: Draft) -> None:
        self.writes = Writes(draft.now)
        self._draft = draft
        self._settings = draft.setup.settings
        self._horizon = timedelta(seconds=self._settings.eta_horizon)
        self._locked = dict(draft.loaded.sagas)
        # Each changed timeout as the database has it.
        self._stored: dict[str, TimeoutRow | None] = {}
        self._fired: set[str | None] = set()

    def take(self, effects: Iterable[Any]) -> None:
        # Nearly every message has these, so they are kept out of the far slower match below.
        writes = self.writes
        for effect in effects:
            kind = type(effect)
            if kind is fx.Log:
                if effect.is_stored:
                    writes.events.append(effect)
            elif kind is fx.Finish and effect.row.is_stored:
                writes.finished.append(effect.row)
            elif kind is fx.Publish:
                self._publish(effect)
            elif kind in _NOT_WRITTEN or (kind is fx.Complete and effect.ending == "completed"):
                continue
            elif kind is fx.SetTimeout:
                writes.events.append(effect)
                change = effect.entry
                self._stored.setdefault(change.timeout_id, effect.before)
                if change.event == "triggered":
                    self._fired.add(change.trigger_id)
            elif kind is fx.EndTimeouts:
                writes.ended.append(effect.saga_id)
            elif kind is fx.Start or kind is fx.Open or kind is fx.Complete:
                self._open(effect.address)
            else:
                self._take_rarer(effect)

    def _open(self, address: Address) -> None:
        for name in self._draft.setup.registry.saga_names(address.saga_type):
            self.writes.opened.add(Address(name, address.key))

    def _take_rarer(self, effect: fx.Effect) -> None:
        writes = self.writes
        match effect:
            case fx.Remember():
                writes.after_commit.append(effect.after_commit)
            case fx.Post():
                self._post(effect)
            case fx.Finish(row):
                writes.ended_inline.append(str(row.meta.outcome and row.meta.outcome.job))
            case fx.EndJob(job_id, state):
                writes.ended_jobs[job_id] = state
                writes.filled_outbox |= bool(self._settings.limits)
            case fx.CancelJob(job_id):
                writes.cancelled_jobs.add(job_id)
                writes.filled_outbox |= bool(self._settings.limits)
            case fx.EndStarts(start):
                writes.ended_starts.append(start)
            case fx.Defer(task):
                now = self._draft.now
                timing = task.timing(now, now) if task.result else {"state": "deferred"}
                writes.deferred.append(but(task, **{"since": now, "due_at": now, **timing}))
                writes.filled_outbox |= bool(task.result)
            case fx.Continue():
                writes.continued.append(effect)
                writes.filled_outbox = True
            case fx.DeleteFailedEntry(message_id):
                writes.old_failures.add(message_id)
            case fx.WakeAt(at):
                self._expect(at)
            case fx.Unschedule(key):
                writes.scheduled[key] = None
            case fx.WakeOutbox():
                writes.filled_outbox = True
            case fx.Index(address, values):
                if effect.ending_id:
                    writes.last_values[address, effect.ending_id] = writes.indexes.get(address)
                writes.indexes[address] = values
                if saga_class := self._draft.setup.registry.saga(address.saga_type):
                    for by in saga_class.sent_by:
                        locks = [lock_name(name, by) for name in saga_class.names]
                        writes.lookup_locks[address.saga_type, by] = locks
                        # The value may be no news to the index, if the batch dropped it earlier.
                        ours = {Address(n, text) for n in locks for f, text in values if f == by}
                        writes.opened |= ours & self._draft.held.keys()
            case fx.AddPage(page):
                writes.pages.append(page)
            case fx.DropPages(saga_id):
                writes.pages = [each for each in writes.pages if each.saga_id != saga_id]
                writes.old_pages.add(saga_id)
            case fx.DropDeadline(message_id, failed):
                writes.deadlines.append(message_id)
                writes.old_failures.update([message_id] if failed else [])
            case fx.Lock(saga):
                self._locked[Address(saga.saga_type, saga.key)] = saga
            case fx.Park(row):
                writes.parked.append(row)
            case fx.Revive(row):
                writes.revived.append(row)
                writes.made_ready = True
            case fx.RenewClaim(row, values):
                values = {"leased_until": self._draft.now + LEASE} | values
                writes.updated[False, tuple(values.items())].append(row.seq)
            case fx.HandBack(row) if not row.is_stored and row.address:
                self._post(fx.Post(row.share_for(row.address)))
            case fx.HandBack():
                self._hand_back(effect)

    def finish(self) -> None:
        writes, draft = self.writes, self._draft
        for address, saga in draft.sagas.items():
            if saga.status == "new":
                writes.unused.append(address)
            elif saga is not self._locked[address]:
                writes.sagas.append(saga)
                if saga.version // _TRIM_EVERY > self._locked[address].version // _TRIM_EVERY:
                    writes.trimmed.append(saga)
        for calls in draft.calls.values():
            writes.calls += [row for row in calls.values() if row]
            writes.old_calls += [call_id for call_id, row in calls.items() if not row]
        for box, changed in draft.mail.items():
            writes.mail += filter(None, changed.values())
            # Mail that is taken as it arrives is never stored, and needs no statement.
            if self._locked[box].meta.mail or self._locked[box].status != "live":
                writes.old_mail += [(box, position) for position in changed]
        writes.unique_keys = draft.unique_keys
        writes.answers = list(draft.answers.values())
        writes.starts = list(draft.starts.values())
        old = [row for row in self._stored.values() if row]
        writes.old_timeouts = [row.id for row in old]
        # A staged timeout may have failed since it was read, so it is looked for too.
        triggers = (row.trigger_id for row in old if row.status != "waiting")
        writes.old_failures.update(each for each in triggers if each not in self._fired)
        ended, soon = set(writes.ended), draft.now + self._horizon
        for saga_id, timeouts in draft.timeouts.items():
            for row in filter(None, timeouts.values()):
                if row.due_at <= soon and saga_id not in ended:
                    row = but(row, status="staged")
                    self._post(fx.Post(row.trigger()))
                writes.new_timeouts.append(row)

    def lease(self, lessee: Lessee | None) -> None:
        writes, now = self.writes, self._draft.now
        ready = [row for row in writes.tasks if row.state == "ready"]
        if lessee:
            over = writes.cancelled_jobs | writes.ended_jobs.keys()
            writes.leased = [row for row in ready if row.id not in over][: lessee.most]
            until = now + timedelta(seconds=self._settings.call_lease)
            for row in writes.leased:
                row.state, row.started_at, row.held_until = "running", now, until
                row.token, row.worker = lessee.token, lessee.worker
        writes.has_inline_calls = len(ready) > len(writes.leased)

    def _post(self, post: fx.Post) -> None:
        row = post.row
        if post.once and row.message_id in self.writes.once:
            return
        at = row.available_at or self._draft.due_at(row.type, post.due)
        times = {"available_at": at, "ordered_at": row.ordered_at or at}
        row = but(row, has_wake_up=self._expect(at), lane=in_lane(row), **times)
        self.writes.messages.append(self._expiring(row, post.expires))
        if post.once:
            self.writes.once[row.message_id] = row
        if (outcome := row.meta.outcome) and outcome.job:
            state: TaskState = "done" if row.type == "TaskSucceeded" else "failed"
            self.writes.ended_jobs[outcome.job] = state
            self.writes.filled_outbox |= outcome.limit is not None

    def _publish(self, publish: fx.Publish) -> None:
        row, now = publish.row, self._draft.now
        is_unique = row.unique_key is not None
        at = (
            row.due_at
            if row.kind == "cron" or is_unique
            else self._draft.due_at(row.type, publish.due)
        )
        row = but(row, since=row.since if is_unique else now, **row.timing(at, now))
        row = self._expiring(row, publish.expires)
        self.writes.filled_outbox |= at <= now and row.state != "ready"
        if row.limit_name is not None and row.kind != "spare":
            row.notice_for = row.limit_name
            if row.kind == "task":
                row.limit_rank = self._draft.setup.tasks.rank_of(row.body)
        if is_unique:
            self.writes.unique_tasks[row.id] = row
        elif row.key is None:
            self.writes.tasks.append(row)
        else:
            self.writes.scheduled[row.key] = row
            # A rule may be declared again at every start-up, so its caller says when it is new.
            if row.kind != "cron":
                self.writes.events.append(journal.of_schedule("requested", row, now, at))

    def _hand_back(self, back: fx.HandBack) -> None:
        values = back.values
        if back.delay is not None:
            at = self._draft.now + timedelta(seconds=back.delay)
            values = values | {"available_at": at, "has_wake_up": self._expect(at)}
        if back.addresses is not None and not back.row.routed:
            self.writes.routes.append((back.row, back.addresses))
        self.writes.updated[True, tuple(values.items())].append(back.row.seq)

    def _expiring(self, row: _Row, expires: When | None) -> _Row:
        if expires is not None:
            row.meta = replace(row.meta, expires=resolve(expires, self._draft.now))
        return row

    def _expect(self, at: datetime) -> bool:
        """Arrange a wake-up for a row that is available then, unless that is too far off."""
        now = self._draft.now
        if at <= now:
            self.writes.made_ready = True
        elif at <= now + self._horizon:
            self.writes.wake_ups.add(at)
        return at <= now + self._horizon
