"""Finding the tasks and envelopes that were lost: with a worker, or with the broker."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from celery_sagas.api.times import EARLIEST
from celery_sagas.engine import canvas
from celery_sagas.engine.canvas import Line
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.recovery import logger
from celery_sagas.engine.rows import STARTABLE, TaskRow
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.tasks import envelopes
from celery_sagas.tasks.isolation import process_each
from celery_sagas.tasks.jobs import Job
from celery_sagas.tasks.leases import LeaseRows
from celery_sagas.tasks.publishing import concluded
from celery_sagas.tasks.queues import Queues
from celery_sagas.tasks.statements import TaskRows

_BATCH = 200
_MOST_BATCHES = 25
_LONGEST_PAUSE = timedelta(hours=1)


def recover_expired(runtime: Runtime) -> bool:
    """See to the leases and reservations that have run out. Returns whether more remain."""
    with runtime.connect_for_queue() as store:
        ids = LeaseRows(store.sql).expired(store.now(), _BATCH)
    return process_each(runtime, ids, _recover_expired_job) > 0


def _recover_expired_job(draft: Draft, store: Store, root: TaskRow) -> None:
    job = Job(draft, store, root)
    rows = {row.id: row for row in (root, *job.rows)}.values()
    if expired := [row for row in rows if row.held_until and row.held_until <= draft.now]:
        job.recover(expired)


def list_long_lost(runtime: Runtime) -> bool:
    """Give up the tasks that have been lost for the retention. Returns whether more remain."""
    with runtime.connect_for_queue() as store:
        before = store.now() - timedelta(seconds=runtime.settings.retention)
        ids = TaskRows(store.sql).lost_since(before, _BATCH)
    return process_each(runtime, ids, _list_lost_job) == _BATCH


def _list_lost_job(draft: Draft, store: Store, root: TaskRow) -> None:
    if root.state != "lost":
        return
    if root.meta.is_continuation and root.result:
        root.body, _ = concluded(draft.setup, root.body, root.result)
    problem = (
        f"{root.type} is gone from its queue, and may have run: no worker has reported on it. "
        "Retry it to run it again, or discard it."
    )
    job = Job(draft, store, root)
    job.park_unless_called(problem, root.copies + 1)
    job.end("failed")


class QueueSearch:
    """Looks for evidence that published tasks are no longer in their queues.

    That is an empty queue, or the start of a task that joined the same line later. Evidence is
    used only in the round after it was found, by when a worker that has just fetched a task has
    said so. A round costs a few queries for each line, however long the line is.
    """

    def __init__(self, runtime: Runtime, depth: Callable[[str], int | None]) -> None:
        """``depth`` gives the number of messages in a queue, or None if that is not known."""
        self._runtime = runtime
        self._depth = depth
        self._lease = timedelta(seconds=runtime.settings.call_lease)
        # Whatever joined a line before its time here has left the broker.
        self._gone_before: dict[Line, datetime] = {}
        self._wanted: set[Line] = set()

    def forget(self) -> None:
        self._gone_before = {}

    def round(self) -> None:
        with self._runtime.connect_for_queue() as store:
            now = store.now()
            queued, lost = (dict(LeaseRows(store.sql).lines(state)) for state in ("queued", "lost"))
            queues = Queues(self._runtime.settings, store, now)
            lost = {line: oldest for line, oldest in lost.items() if queues.is_leased(line.queue)}
        old, self._wanted = now - self._lease, set()
        for state, lines in (("queued", queued), ("lost", lost)):
            for line, oldest in lines.items():
                if oldest < old:
                    self._wanted.add(line)
                if oldest < self._gone_before.get(line, EARLIEST):
                    self._search(line, state)
        depths = {queue: self._depth_of(queue) for queue in {line.queue for line in self._wanted}}
        self._gone_before = {
            line: old if depths[line.queue] == 0 else min(self._delivered_until(line), old)
            for line in self._wanted
        }

    def _depth_of(self, queue: str) -> int | None:
        if queue:
            return self._depth(queue)
        # Nobody can look into an unknown queue. Only the setting vouches for a blind copy.
        return 0 if "*" in (self._runtime.settings.leased_queues or ()) else None

    def _delivered_until(self, line: Line) -> datetime:
        if not line.queue:
            return EARLIEST
        with self._runtime.connect_for_queue() as store:
            return LeaseRows(store.sql).delivered_until(line) or EARLIEST

    def _search(self, line: Line, state: str) -> None:
        for _ in range(_MOST_BATCHES):
            with self._runtime.connect_for_queue() as store:
                ids = LeaseRows(store.sql).unheld(line, state, self._gone_before[line], _BATCH)
            if process_each(self._runtime, ids, partial(self._check, state)) < _BATCH:
                return

    def _check(self, state: str, draft: Draft, store: Store, root: TaskRow) -> None:
        if root.state != state or root.published_at is None:
            return
        job = Job(draft, store, root)
        if any(row.held_until for row in job.rows):
            job.set(root, state="queued", check_at=draft.now + self._lease)
            return
        rows = _next_to_start(job)
        lines = {job.line_of(row) for row in rows if not row.meta.is_deferred}
        self._wanted |= lines
        if not rows:
            job.settle()
        elif not lines:
            # It waits only for workflows, so it is in no queue until one of them ends.
            job.set(root, state="queued", queue=None)
        elif lines <= self._gone_before.keys():
            if busy := [line for line in lines if self._gone_before[line] <= root.published_at]:
                job.set(root, state="queued", **busy[0]._asdict())
            elif root.kind != "envelope":
                self._handle_gone(job, lines, Queues(draft.setup.settings, store, draft.now))
            elif envelopes.may_be_sent_again(draft, root):
                self._publish_again(job)
            else:
                envelopes.give_up(draft, job)

    def _handle_gone(self, job: Job, lines: set[Line], queues: Queues) -> None:
        root = job.root
        if unleased := [line for line in lines if not queues.is_leased(line.queue)]:
            job.set(root, state="lost", check_at=job.now, **unleased[0]._asdict())
        elif not job.is_awaited:
            job.cancel_unawaited()
        else:
            self._publish_again(job)

    def _publish_again(self, job: Job) -> None:
        root = job.root
        names, fields = (root.type, root.message_id), {"message_id": root.message_id}
        logger.warning(
            "%s %s is gone from its queue, and is published again.", *names, extra=fields
        )
        pause = min(self._lease * 2 ** min(root.copies, 20), _LONGEST_PAUSE)
        job.publish_again()
        job.set(root, copies=root.copies + 1, check_at=job.now + pause)


def _next_to_start(job: Job) -> list[TaskRow]:
    """Return the unfinished tasks that wait for no other."""
    job.catch_up([row for row in job.rows if row.started_at])
    waiting = [row for row in job.rows if row.state in STARTABLE]
    paths = [str(row.path) for row in waiting]
    later = canvas.after(paths, paths)
    return [row for row in waiting if row.path not in later]
