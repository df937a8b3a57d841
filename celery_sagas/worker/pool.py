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
from celery_sagas.engine.rows import StoredMessage
from celery_sagas.worker.groups import Group
from celery_sagas.worker.leases import Leases, Success
from celery_sagas.worker.loop import until_outage
from celery_sagas.worker.pace import Pace
from celery_sagas.worker.tasks import Host, as_wake_up
from celery_sagas.worker.tickets import Ticket

# Then the pool slot goes back to the app's own tasks.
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
        if success.outcome and is_ours and is_safe and not inbox.has_backlog(runtime, address):
            self._store_and_handle([success], ticket, runs_inline=False)
        else:
            self.leases.store_successes([success])

    def run_inline_calls(self, ticket: Ticket) -> None:
        """Run the calls that have waited longest, and then those that follow, for a short while."""
        loop, runtime = self._host.loop, self.leases.runtime
        deadline, has_asked_for_help = runtime.stopwatch() + _TURN_SECONDS, False
        with until_outage():
            while loop.has_inline_calls and runtime.stopwatch() <= deadline:
                loop.has_inline_calls = False
                holder = ticket["token"], ticket["worker"]
                jobs, more = self.leases.take_inline(*holder, self._group_size())
                if not jobs:
                    return
                loop.has_inline_calls |= more
                if more and not has_asked_for_help:
                    has_asked_for_help = True
                    runtime.publisher.wake(outbox=True)
                group = Group(self._codec, self.leases, self._events, ticket)
                successes = group.run(jobs)
                self._pace.learn(group.started, group.seconds)
                self._store_and_handle(successes, ticket, runs_inline=True)
            if loop.has_inline_calls:
                runtime.publisher.wake(outbox=True)

    def _group_size(self) -> int:
        each = self._pace.seconds_each
        return _LARGEST_GROUP if each is not None and each < _QUICK_SECONDS else 1

    def _store_and_handle(
        self, successes: Sequence[Success], ticket: Ticket, *, runs_inline: bool
    ) -> None:
        if rows := self.leases.store_successes(successes, token := new_id()):
            as_wake_up(self._app, ticket, partial(self._handle, token, rows, runs_inline))

    def _handle(self, token: str, rows: list[StoredMessage], runs_inline: bool) -> None:
        with until_outage():
            self._host.loop.handle_claimed(token, *rows, runs_inline=runs_inline)
