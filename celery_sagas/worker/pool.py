"""What a pool's process does for sagas once Celery's tracer has returned.

It runs inline calls after a wake-up, and handles a called task's outcome after that task. Neither
happens inside another task, so each has the context that the app gives any task of its own.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from celery_sagas.api.ids import new_id
from celery_sagas.broker import inbox
from celery_sagas.broker.events import TaskEvents
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.engine.rows import Lessee, StoredMessage, TaskRow
from celery_sagas.tasks.inline import InlineJob
from celery_sagas.worker.groups import InlineGroup
from celery_sagas.worker.leases import Leases, Success
from celery_sagas.worker.loop import until_outage
from celery_sagas.worker.pace import Pace
from celery_sagas.worker.tasks import Host, as_wake_up
from celery_sagas.worker.tickets import Ticket

# How long a wake-up runs inline calls before it gives its pool slot back to the app's own tasks.
_TURN_SECONDS = 0.1
# Calls are leased in groups only while their tasks take less than this.
_LARGEST_GROUP, _QUICK_SECONDS = 16, 0.005


class PoolProcess:
    def __init__(self, app: Any, host: Host, leases: Leases, events: TaskEvents) -> None:
        self.leases = leases
        self._app, self._host, self._events = app, host, events
        self._codec = FollowedTasks(app)
        self._pace = Pace()

    def finish(self, success: Success, ticket: Ticket) -> None:
        """Store the success of a task that came through the broker.

        Its outcome is handled here too, unless others could share a batch with it. Nor is it if
        the task's time limit could stop the handler, or a handler's crash call the task's errbacks.
        """
        runtime, address = self.leases.runtime, success.run.address
        is_ours = ticket["serves"] and address["endpoint"] == runtime.settings.endpoint
        is_safe = not (ticket["has_time_limit"] or ticket["has_error_callbacks"])
        is_own = success.outcome and is_ours and is_safe and not inbox.has_backlog(runtime, address)
        token = new_id()
        # It is stored first, so that a handler's crash cannot make the task run again.
        if rows := self.leases.store_successes([success], token if is_own else None):
            as_wake_up(self._app, ticket, partial(self._handle_claimed, token, rows))

    def run_inline_calls(self, ticket: Ticket) -> None:
        """Run the calls that have waited longest, and then those that follow, for a short while."""
        loop, runtime = self._host.loop, self.leases.runtime
        deadline, has_asked_for_help = runtime.stopwatch() + _TURN_SECONDS, False
        jobs: list[InlineJob] = []
        with until_outage():
            while jobs or (loop.has_inline_calls and runtime.stopwatch() <= deadline):
                if loop.has_inline_calls and (room := self._group_size() - len(jobs)) > 0:
                    jobs += self._take(ticket, room)
                if loop.has_inline_calls and not has_asked_for_help:
                    has_asked_for_help = True
                    runtime.publisher.wake(outbox=True)
                group = InlineGroup(self._codec, self.leases, self._events, ticket)
                successes = group.run(jobs)
                self._pace.learn(group.started, group.seconds)
                lessee = Lessee(ticket["token"], ticket["worker"], self._group_size())
                goes_on = runtime.stopwatch() <= deadline
                jobs = self._handle_successes(successes, ticket, lessee if goes_on else None)
            if loop.has_inline_calls:
                runtime.publisher.wake(outbox=True)

    def _group_size(self) -> int:
        each = self._pace.seconds_each
        return _LARGEST_GROUP if each is not None and each < _QUICK_SECONDS else 1

    def _take(self, ticket: Ticket, most: int) -> list[InlineJob]:
        loop = self._host.loop
        # Cleared first, since another thread may make more meanwhile.
        loop.has_inline_calls = False
        jobs, are_more = self.leases.take_inline(ticket["token"], ticket["worker"], most)
        loop.has_inline_calls |= are_more and bool(jobs)
        return jobs

    def _handle_successes(
        self, successes: Sequence[Success], ticket: Ticket, lessee: Lessee | None
    ) -> list[InlineJob]:
        """Give the outcomes to their sagas. Returns the next calls, which the lessee holds."""
        leased: list[TaskRow] = []
        is_safe = False

        def store(token: str | None) -> list[StoredMessage]:
            nonlocal is_safe
            is_safe = True
            return self.leases.store_successes(successes, token)

        def handle() -> None:
            nonlocal is_safe
            outcomes = [each.outcome for each in successes if each.outcome]
            leased.extend(self._host.loop.handle_unstored(outcomes, store, lessee))
            is_safe = True

        if successes:
            as_wake_up(self._app, ticket, handle)
            # The app's base class may have raised, or not have called the wake-up.
            if not is_safe:
                store(None)
        return [InlineJob(row.id, row.type, row.body, row.meta) for row in leased]

    def _handle_claimed(self, token: str, rows: list[StoredMessage]) -> None:
        with until_outage():
            self._host.loop.handle_claimed(token, *rows)
