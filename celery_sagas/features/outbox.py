"""Publishing what the outbox holds."""

import time
from collections import deque
from contextlib import ExitStack
from datetime import timedelta

from celery_sagas.api.errors import BrokerUnavailable
from celery_sagas.core import crash, recovery, reports
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import EndJob, StartJob
from celery_sagas.core.rows import (
    JobRow,
    MessageRow,
    OutboxRow,
    StoredMessage,
    StoredOutboxRow,
)
from celery_sagas.features import limits
from celery_sagas.features.parking import park_new
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_BATCH = 200
# No transaction is open while we wait for the broker, so rows are leased rather than locked.
# The lease outlasts a turn plus one publish that times out.
_LEASE = timedelta(seconds=6)
_TURN_SECONDS = 1.0
_PAUSE = timedelta(seconds=1)


def relay(runtime: Runtime, limit: str | None = None) -> bool:
    """Give out the free places of the limits, or of that one, and publish what is due."""
    if not limits.admit(runtime, limit).placed and limit is not None:
        return False
    return publish_due(runtime)


def publish_due(runtime: Runtime) -> bool:
    """Publish one batch of due rows. Returns whether more can be published at once."""
    try:
        runtime.publisher.connect()
    except BrokerUnavailable:
        return False
    with runtime.connect_for_queue() as store:
        rows = store.outbox.claim(_BATCH, _LEASE)
    if not rows:
        return False
    crash.reach("outbox_claimed", rows)
    turn = _Turn(runtime, rows)
    turn.publish()
    crash.reach("published", rows)
    with runtime.connect_for_queue() as store:
        store.outbox.forget(turn.confirmed)
    if len(turn.confirmed) < len(rows):
        runtime.commit(turn.record_the_rest)
    return turn.unconfirmed is None and (len(rows) == _BATCH or bool(turn.untried))


def send_again(draft: Draft, parked: StoredMessage) -> None:
    """Retry an "outgoing" entry of the failed list."""
    kind, destination, meta = (parked.meta[name] for name in ("kind", "destination", "meta"))
    content = parked.type, destination, parked.body, parked.headers
    if job := parked.meta.get("job"):
        place = None, job["limit"], job["share"]
        again = JobRow(job["id"], "waiting", parked.message_id, kind, *content, job["meta"], *place)
        draft.add(StartJob(again))
    else:
        draft.add_outgoing(OutboxRow(parked.message_id, kind, *content, meta))


def fail_job(draft: Draft, store: Store, job: JobRow, error: str, *, unknown: bool = False) -> None:
    """Tell its saga. A task that has none goes to the failed list."""
    if address := job.meta["row"].get("report_to"):
        draft.add(reports.failure(address, error, unknown=unknown))
        return
    again = {"id": job.id, "meta": job.meta, "limit": job.limit_name, "share": job.share}
    meta = {"kind": job.kind, "destination": None, "meta": job.meta["row"], "job": again}
    draft.add(EndJob(job.id))
    parked = MessageRow(job.message_id, "outgoing", job.type, job.body, job.headers, meta)
    park_new(draft, parked, error, job.deaths + 1)


class _Turn:
    def __init__(self, runtime: Runtime, rows: list[StoredOutboxRow]) -> None:
        self._runtime = runtime
        self.untried = deque(rows)
        self.unconfirmed: StoredOutboxRow | None = None
        self.confirmed: list[int] = []
        self._refused: list[tuple[StoredOutboxRow, Exception]] = []

    def publish(self) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while self.untried and time.monotonic() < deadline:
            row = self.untried.popleft()
            try:
                self._publish(row)
            except BrokerUnavailable:
                self.unconfirmed = row
                return
            except Exception as error:
                self._refused.append((row, error))
            else:
                self.confirmed.append(row.seq)

    def record_the_rest(self, draft: Draft, store: Store) -> None:
        if self.untried:
            seqs = [row.seq for row in self.untried]
            store.outbox.update(seqs, available_at=self.untried[0].due_at)
        if self.unconfirmed:
            # Behind the others, in case it is only this row's queue that is full.
            store.outbox.update([self.unconfirmed.seq], available_at=draft.now + _PAUSE)
        for row, error in self._refused:
            self._charge(draft, store, row, error)

    def _publish(self, row: StoredOutboxRow) -> None:
        with ExitStack() as stack:
            for scope in self._runtime.registry.publish_scopes:
                stack.enter_context(scope(row.headers))
            self._runtime.publisher.publish(row)

    def _charge(self, draft: Draft, store: Store, row: StoredOutboxRow, error: Exception) -> None:
        # In ASCII, which every connection can store.
        text = recovery.describe(error).encode("ascii", "backslashreplace").decode()
        delays = (0, *self._runtime.settings.retry_delays)
        attempts = row.attempts + 1
        if row.attempts < len(delays):
            at = draft.now + timedelta(seconds=delays[row.attempts])
            store.outbox.update([row.seq], available_at=at, attempts=attempts)
            names, fields = (row.type, row.message_id), {"message_id": row.message_id}
            problem = type(error).__name__
            recovery.logger.warning(
                "%s %s is not yet published: %s.", *names, problem, extra=fields
            )
        elif store.outbox.delete([row.seq]):
            _give_up(draft, store, row, text, attempts, error)


def _give_up(
    draft: Draft, store: Store, row: StoredOutboxRow, error: str, attempts: int, cause: Exception
) -> None:
    if address := row.meta.get("report_to") or row.meta.get("parent"):
        # Its saga is waiting for an outcome, and would otherwise never get one.
        address = {"task_id": row.message_id, **address}
        draft.add(reports.failure(address, f"The task could not be published. {error}"))
    elif "job" in row.meta:
        for job in draft.lock_jobs([row.meta["job"]], ["placed"]):
            fail_job(draft, store, job, error)
    else:
        meta = {"kind": row.kind, "destination": row.destination, "meta": row.meta}
        parked = MessageRow(row.message_id, "outgoing", row.type, row.body, row.headers, meta)
        park_new(draft, parked, error, attempts, cause)
