"""The two ways to run the engine that scripts are given to."""

import json

from celery_sagas import Sagas
from celery_sagas.api.ids import new_id
from celery_sagas.api.registry import Registry
from celery_sagas.api.settings import read_settings
from celery_sagas.engine.effects import Sent
from celery_sagas.full_store import FullStore
from celery_sagas.instances.replaying import awaited_results
from celery_sagas.runtime import Runtime
from celery_sagas.testing import Harness
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.loop import Loop
from tests.model_based.account import (
    SETTINGS,
    Account,
    OrderedAccount,
    Statement,
    instant,
    milliseconds_of,
)

KEYS = ("x", "y")
START = 30_000


class System:
    def __init__(self, ordered):
        self.ordered, self.cls = ordered, OrderedAccount if ordered else Account

    def snapshot(self):
        states = {key: self.sagas.state(self.cls, key) for key in KEYS}
        failed = self.sagas.failed.list()
        return {
            "totals": {key: state.total for key, state in states.items() if state},
            "timeouts": {
                (each.key, each.name): (milliseconds_of(each.due_at), each.version, each.failed)
                for each in self.sagas.timeouts.list()
            },
            "failed messages": sorted(each.id for each in failed if each.kind != "timeout"),
            "failed timeouts": sorted(each.key for each in failed if each.kind == "timeout"),
            "statements": sorted(self.statements()),
        }


class Worker(System):
    """A worker's parts, with batches, that knows only its wake-ups and its polls."""

    def __init__(self, database, ordered):
        super().__init__(ordered)
        self.now, self.down_until = START, 0
        self.woken, self.sent = False, []
        registry = Registry()
        registry.add_saga(self.cls)
        settings = read_settings(SETTINGS, new_id())
        runtime = Runtime(
            settings,
            registry,
            self,
            self,
            database,
            self,
            lambda: instant(self.now),
            new_store=FullStore,
            awaited_results=awaited_results,
        )
        self.loop, self.dispatcher = Loop(runtime), Dispatcher(runtime)
        self.sagas = Sagas()
        self.sagas._parts.stand_in(runtime)

    def outage(self, until):
        self.down_until = until

    def deliver_wake_ups(self, lost=False):
        while self.woken and not lost and self.now >= self.down_until:
            self.woken = False
            self.loop.work()
        self.woken = False

    def step_to(self, moment, poll):
        self.now = moment
        if poll and moment >= self.down_until:
            self.dispatcher.tick()
            self.deliver_wake_ups()

    def statements(self):
        return [json.loads(each.body)["text"] for each in self.sent if each.type == "Statement"]

    # The engine's publisher, listener and tasks. Every ETA wake-up is lost.

    def context(self, headers):
        return {}

    def wake(self, outbox=False):
        self.woken = True

    def committed(self, effects):
        self.sent += [each for each in effects if isinstance(each, Sent)]

    def _ignore(self, *arguments):
        pass

    wake_at = changing = attempt_failed = _ignore


class InHarness(System):
    def __init__(self, ordered):
        super().__init__(ordered)
        self.harness = Harness(self.cls, now=instant(START), raise_errors=False, **SETTINGS)
        self.sagas = self.harness.sagas

    def outage(self, until):
        self.harness.outage(instant(until) - self.harness.now)

    def deliver_wake_ups(self, lost=False):
        assert not lost

    def step_to(self, moment, poll):
        self.harness.advance_to(instant(moment))

    def statements(self):
        return [each.text for each in self.harness.messages(Statement)]
