"""One pool process and its queue, in the test's own thread, with all that they send counted."""

from collections import deque
from typing import NamedTuple

from celery import Celery

from celery_sagas import Flow, Sagas
from celery_sagas.api.ids import new_id
from celery_sagas.broker import patches
from celery_sagas.broker.publisher import BrokerPublisher
from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.worker.leases import Leases
from celery_sagas.worker.pool import PoolProcess
from celery_sagas.worker.tickets import TICKET
from celery_sagas.worker.tracing import follow_tasks
from tests.support.servers import unique_name

# How far each task moves the stopwatch. Nothing else moves it.
TASK_SECONDS = 2**-10
# A stream of outcomes is timed by a clock this many times as fast as the stopwatch.
SCALE = 2**15


class Cost(NamedTuple):
    messages: float
    transactions: float
    round_trips: float
    statements: float


class CountingPublisher(BrokerPublisher):
    """Each wake-up or ring that is asked for is a message, though a real waker merges some."""

    def __init__(self, app, queue):
        super().__init__(app, queue)
        self.messages, self.queued, self.deadlines = 0, deque(), deque()

    def wake(self, outbox=False):
        self.messages += 1
        self.queued.append((WAKE_TASK, new_id(), (outbox,), {}, {}))

    def wake_at(self, deadline):
        self.deadlines.append(deadline / SCALE)

    def ring(self, hashes):
        self.messages += 1

    def publish(self, row):
        super().publish(row)
        self.messages += 1
        channel = self._link.connection.default_channel
        message = channel.basic_get(self._app.conf.task_default_queue, no_ack=True)
        args, kwargs, links = message.decode()
        request = message.headers | links | {"delivery_info": message.delivery_info}
        self.queued.append((request["task"], request["id"], args, kwargs, request))


class Meter:
    def __init__(self, proxy):
        self._proxy, self.seconds = proxy, 0.0
        app = self._app = Celery(unique_name(), broker="memory://", set_as_current=False)
        app.conf.update(sagas_database_url=proxy.url, task_default_queue=f"{app.main}.tasks")
        self.sagas = Sagas(app)

        @app.task(name="costs.add_one", shared=False)
        def add_one(number):
            self.seconds += TASK_SECONDS
            return number + 1

        @self.sagas.workflow
        async def count(flow: Flow, calls: int, inline: bool) -> int:
            number = 0
            for _ in range(calls):
                number = await flow.call(add_one.s(number), inline=inline)
            return number

        self._count, parts = count, self.sagas._parts
        runtime = parts.runtime
        runtime.stopwatch, runtime.runs_inline = lambda: self.seconds, True
        self._broker = runtime.publisher = CountingPublisher(app, runtime.settings.endpoint)
        follow_tasks(app, PoolProcess(app, parts, Leases(runtime), parts._task_events))
        patches.rebuild_tracers(app, "meter")

    def cost_of(self, workflows, calls, inline):
        """All that the worker spends on workflows that were started while it was away."""
        handles = [self._count.delay(calls, inline) for _ in range(workflows)]
        self._broker.queued.clear()
        self._broker.messages = 0
        self._proxy.trips.clear()
        self._broker.wake()
        self._work()
        trips = [trip.statements for trip in self._proxy.trips]
        # A connection prepares each statement once, so those are no cost of a call.
        statements = [each for trip in trips for each in trip if each.split()[0] != "PREPARE"]
        cost = Cost(self._broker.messages, _transactions(trips), len(trips), len(statements))
        assert [each.get(0) for each in handles] == [calls] * workflows
        return cost

    def _work(self):
        queued, deadlines = self._broker.queued, self._broker.deadlines
        while queued or deadlines:
            if deadlines and (not queued or deadlines[0] <= self.seconds):
                self.seconds = max(self.seconds, deadlines.popleft() + TASK_SECONDS)
                self._broker.wake()
            self._deliver(*queued.popleft())

    def _deliver(self, name, task_id, args, kwargs, request):
        ticket = {
            "token": new_id(),
            "worker": "meter",
            "has_database": True,
            "serves": True,
            "queues": [self._app.conf.task_default_queue],
            "has_time_limit": False,
            "has_error_callbacks": False,
            "events_as": None,
        }
        self._app.tasks[name].__trace__(task_id, args, kwargs, request | {TICKET: ticket})


def _transactions(trips):
    """A round trip outside BEGIN and COMMIT is a transaction by itself."""
    count, is_open = 0, False
    for statements in trips:
        count += not is_open
        for word in (each.split()[0] for each in statements):
            is_open = word == "BEGIN" or (is_open and word not in ("COMMIT", "ROLLBACK"))
    return count
