"""Publishing the rows of ``tasks`` that are due."""

import time
from collections import defaultdict, deque
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial

from celery_sagas.api.errors import BrokerUnavailable, SagasError
from celery_sagas.api.outcomes import Conclusion
from celery_sagas.engine import crash, recovery, reports, unique
from celery_sagas.engine.canvas import CanvasTask, Line
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import EndJob, Publish
from celery_sagas.engine.ports import Setup
from celery_sagas.engine.rows import Address, StoredMessage, TaskRow, but
from celery_sagas.operations.passwords import masked
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Store
from celery_sagas.tasks import admission, envelopes
from celery_sagas.tasks.jobs import Job, address_of, park
from celery_sagas.tasks.statements import UNREADABLE, TaskRows

_BATCH = 200
# No transaction is open while we wait for the broker, so rows are leased rather than locked.
# The lease outlasts a turn plus one publish that times out.
_LEASE = timedelta(seconds=6)
_TURN_SECONDS = 1.0
_PAUSE = timedelta(seconds=1)


def relay(runtime: Runtime, limit: str | None = None) -> bool:
    """Give out the free places of the limits, or of that one, and publish what is due."""
    if not admission.admit(runtime, limit).placed and limit is not None:
        return False
    return publish_due(runtime)


def publish_due(runtime: Runtime) -> bool:
    """Publish one batch of due rows. Returns whether more can be published at once."""
    try:
        runtime.publisher.connect()
    except BrokerUnavailable:
        return False
    with runtime.connect_for_queue() as store:
        rows = TaskRows(store.sql).claim(_BATCH, _LEASE)
    if not rows:
        return False
    crash.reach("outbox_claimed", rows)
    turn = _Turn(runtime, rows)
    turn.publish()
    crash.reach("published", rows)
    with runtime.connect_for_queue() as store:
        turn.record_confirmed(store)
    if turn.untried or turn.unconfirmed or turn.refused or turn.too_early:
        runtime.commit(turn.record_the_rest)
    return turn.unconfirmed is None and (len(rows) == _BATCH or bool(turn.untried))


def send_again(draft: Draft, parked: StoredMessage) -> None:
    """Retry an "outgoing" entry of the failed list."""
    outgoing = parked.meta.outgoing
    assert outgoing is not None
    content = outgoing.destination, parked.body, parked.headers, outgoing.meta
    row = TaskRow(parked.message_id, outgoing.kind, parked.type, *content)
    if place := outgoing.place:
        row.limit_name, row.share = place["limit"], place["share"]
    row = row.caused_by(Address.of(outgoing.caused_by))
    if (key := outgoing.unique_key) is None:
        draft.add(Publish(row))
    else:
        unique.add_behind(draft, but(row, unique_key=key), unique.unfinished(draft, key), draft.now)


def concluded(setup: Setup, body: bytes, stored: bytes) -> tuple[bytes, Line]:
    """Return a continuation as it is published, with its workflow's stored conclusion in it."""
    conclusion = Conclusion.load(stored.decode())
    shown = replace(conclusion, cause=conclusion.cause and masked(conclusion.cause))
    return setup.tasks.conclude(body, shown.dump().decode(), setup.settings.endpoint)


class _Turn:
    def __init__(self, runtime: Runtime, rows: list[TaskRow]) -> None:
        self._runtime = runtime
        self.untried = deque(rows)
        self.unconfirmed: TaskRow | None = None
        self.refused: list[tuple[TaskRow, Exception]] = []
        # New runs of calls whose earlier runs have yet to stop.
        self.too_early: list[TaskRow] = []
        # What the broker has confirmed: tasks and envelopes by their line, and all the rest.
        self._queued: defaultdict[Line, list[TaskRow]] = defaultdict(list)
        self._unfollowed: list[TaskRow] = []
        # Continuations of tasks that another job follows.
        self._handed_back: list[str] = []

    def publish(self) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while self.untried and time.monotonic() < deadline:
            row = self.untried.popleft()
            try:
                self._publish(row)
            except Exception as error:
                if isinstance(error, BrokerUnavailable) or fault_of(error, follow_context=False):
                    self.unconfirmed = row
                    return
                self.refused.append((row, error))

    def record_confirmed(self, store: Store) -> None:
        for line, rows in self._queued.items():
            TaskRows(store.sql).confirm(rows, line)
        TaskRows(store.sql).discard(self._unfollowed)
        TaskRows(store.sql).end(dict.fromkeys(self._handed_back, "done"))

    def record_the_rest(self, draft: Draft, store: Store) -> None:
        if self.untried:
            TaskRows(store.sql).update_claimed(self.untried, available_at=self.untried[0].due_at)
        if self.unconfirmed:
            # Behind the others, in case it is only this row's queue that is full.
            TaskRows(store.sql).update_claimed([self.unconfirmed], available_at=draft.now + _PAUSE)
        TaskRows(store.sql).update_claimed(self.too_early, available_at=draft.now + _PAUSE)
        for row, error in self.refused:
            self._charge(draft, store, row, error)

    def _publish(self, row: TaskRow) -> None:
        runtime = self._runtime
        if row.error == UNREADABLE:
            raise SagasError(UNREADABLE)
        if self._would_overlap(row):
            self.too_early.append(row)
            return
        if row.meta.is_continuation and row.result:
            row.body, line = concluded(runtime, row.body, row.result)
            if row.meta.resumes:
                runtime.commit(partial(_resume, row, line))
        body, steps = row.body, list[CanvasTask]()
        if row.kind == "task" and row.meta.resumes is None:
            body, steps = runtime.tasks.follow(body, address_of(row, runtime.settings.endpoint))
        is_new_canvas = row.path == "" and any(step.id != row.message_id for step in steps)
        if is_new_canvas and not runtime.commit(partial(_add_members, row.id, steps)):
            return
        sent = but(row, body=body)
        if row.kind == "envelope":
            sent.meta = replace(row.meta, report_to=address_of(row, runtime.settings.endpoint))
        with ExitStack() as stack:
            for scope in runtime.registry.publish_scopes:
                stack.enter_context(scope(row.headers))
            runtime.publisher.publish(sent)
        if steps:
            self._queued[steps[0].line].append(row)
        elif row.meta.is_continuation:
            self._handed_back.append(row.id)
        elif row.kind == "envelope":
            self._queued[envelopes.line_of(row)].append(row)
        else:
            self._unfollowed.append(row)

    def _would_overlap(self, row: TaskRow) -> bool:
        if not (row.meta.report_to and (earlier := row.meta.report_to.get("after"))):
            return False
        with self._runtime.connect_for_queue() as store:
            return any(not job.has_ended for job in TaskRows(store.sql).get([earlier]))

    def _charge(self, draft: Draft, store: Store, row: TaskRow, error: Exception) -> None:
        text = recovery.in_ascii(recovery.describe(error))
        delays = (0, *self._runtime.settings.retry_delays)
        refusals = row.refusals + 1
        if row.refusals < len(delays):
            at = draft.now + timedelta(seconds=delays[row.refusals])
            TaskRows(store.sql).update_claimed([row], available_at=at, refusals=refusals)
            names, fields = (row.type, row.message_id), {"message_id": row.message_id}
            problem = type(error).__name__
            recovery.logger.warning(
                "%s %s is not yet published: %s.", *names, problem, extra=fields
            )
        elif any(
            each.available_at == row.available_at for each in TaskRows(store.sql).lock([row.id])
        ):
            _give_up(draft, store, row, text, refusals, error)


def _resume(continuation: TaskRow, line: Line, draft: Draft, store: Store) -> None:
    job = Job.lock(draft, store, str(continuation.meta.resumes))
    if job and not job.root.has_ended and (row := job.row_of(continuation.message_id)):
        job.resume(row, line)


def _add_members(job_id: str, steps: list[CanvasTask], draft: Draft, store: Store) -> bool:
    """Give each task of a canvas a row. Returns False if the job has ended meanwhile."""
    job = Job.lock(draft, store, job_id)
    if job is None or job.root.has_ended:
        return False
    if job.root.path == "":
        job.spread(job.root, steps)
    return True


def _give_up(
    draft: Draft, store: Store, row: TaskRow, error: str, attempts: int, cause: Exception
) -> None:
    if row.kind == "task" or row.call_id:
        draft.add(EndJob(row.id, "failed"))
    else:
        TaskRows(store.sql).discard([row])
    if address := row.meta.report_to or row.meta.parent:
        # Its saga is waiting for an outcome, and would otherwise never get one.
        address = {"task_id": row.message_id, **address}
        problem = f"The task could not be published. {error}"
        draft.add(reports.failure(address, problem, unknown=row.is_in_doubt))
    else:
        park(draft, row, error, attempts, cause)
