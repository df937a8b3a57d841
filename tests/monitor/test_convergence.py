"""A running monitor and a satellite on a real broker, which loses and muddles their messages."""

import random
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa

from celery_sagas import SagasError
from celery_sagas.admin.monitor.syncing import Syncer
from celery_sagas.admin.operations.status import read_status
from celery_sagas.api.times import UTC, utc_now
from celery_sagas.broker.publisher import BrokerPublisher
from celery_sagas.broker.satellite import Satellite
from celery_sagas.broker.threads import Supervised
from tests.monitor.reporting import text_of
from tests.monitor.syncing import (
    Account,
    Closed,
    Opened,
    at_endpoint,
    at_monitor,
    copy_database,
    holds,
)
from tests.support import wait_until
from tests.support.brokers import delete_queues
from tests.support.driven import Driven, RecordingPublisher
from tests.support.site import deployed


class Muddler(RecordingPublisher):
    """Drops, repeats and holds back that share of an endpoint's messages, snapshots included."""

    def __init__(self, publisher, seed):
        super().__init__()
        self.publisher, self.random, self.share = publisher, random.Random(seed), 0
        self.held, self.lock = [], threading.Lock()

    def publish(self, row):
        with self.lock:
            if self.random.random() >= self.share:
                self.publisher.publish_now(row)
            else:
                self.held += [row] * self.random.choice([0, 1, 2])

    def release(self):
        with self.lock:
            self.random.shuffle(self.held)
            while self.held:
                self.publisher.publish_now(self.held.pop())


class World:
    def __init__(self, rig, database_url, seed=0):
        self.rig, self.file = rig, sa.make_url(database_url).database
        settings = {"report_timeouts": True, "report_queue": rig.reports.name}
        self.endpoint = Driven(database_url, Account, endpoint=rig.name, **settings)
        self.endpoint.migrate()
        rig.stack.callback(self.endpoint.close)
        publisher = BrokerPublisher(rig.app, rig.name)
        rig.stack.callback(publisher.close)
        self.network = Muddler(publisher, seed)
        self.endpoint.publisher = self.endpoint.runtime.publisher = self.network
        self.skipped = timedelta()
        rig.start()
        self.store = rig.monitor.store
        self.store.now = lambda: utc_now() + self.skipped

    def start_satellite(self):
        handle = self.endpoint.sagas._parts.loop.handle_claimed
        satellite = Satellite(self.rig.app, self.endpoint.runtime, handle)
        thread = Supervised("satellite", satellite.turn, satellite.close)
        self.rig.stack.callback(thread.stop)
        thread.start()

    def wipe_broker(self):
        """Delete this test's own queues, with all that is in them."""
        delete_queues(self.rig.broker_url, self.rig.name)

    def wait_until(self, condition, what):
        """The monitor's clock runs fast meanwhile."""

        def check():
            self.skipped += timedelta(seconds=10)
            self.rig.monitor._wanted.set()
            self.endpoint.run()
            return condition()

        wait_until(check, what)

    def agrees(self):
        return at_monitor(self.store) == at_endpoint(self.endpoint)


def change_something(endpoint, chance, secrets):
    key = chance.choice("ABCDEFGH")
    timeouts = sorted(endpoint.timeouts.list(), key=lambda each: each.key)
    action = chance.choice(["open"] * 4 + ["move", "move", "fire", "cancel", "close", "operate"])
    endpoint.now += timedelta(seconds=1)
    if action == "open" or not timeouts:
        secrets.append(secret := f"secret-{key}-{len(secrets)}.")
        endpoint.run(Opened(id=key, secret=secret, cron=chance.choice([None, "0 9 1 1 *"])))
    elif action == "move":
        endpoint.timeouts.reschedule(chance.choice(timeouts).id, by=timedelta(hours=1))
    elif action == "fire":
        endpoint.timeouts.trigger(chance.choice(timeouts).id)
    elif action == "cancel":
        endpoint.timeouts.cancel(chance.choice(timeouts).id)
    elif action == "close":
        endpoint.run(Closed(id=key))
    else:
        with suppress(SagasError):
            operate = chance.choice(["pause", "pause", "resume", "terminate", "erase"])
            getattr(endpoint.instances, operate)(Account, key)
    endpoint.run()


@pytest.mark.parametrize("seed", [1])
def test_the_list_comes_to_equal_the_endpoints(
    rig_on, broker_url, new_database, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(Syncer, "page_size", 4)
    world, secrets = World(rig_on(broker_url), new_database("sqlite"), seed), []
    endpoint, chance = world.endpoint, random.Random(seed)
    world.start_satellite()
    endpoint.run(Opened(id="first"))
    world.wait_until(world.agrees, "first contact")
    world.network.share = 0.3

    for disaster in chance.sample(["none", "wipe", "restore"], 3):
        copy_database(world.file, tmp_path / "backup")
        for step in range(30):
            change_something(endpoint, chance, secrets)
            world.skipped += timedelta(seconds=10)
            if step == 20 and disaster == "wipe":
                world.wipe_broker()
            elif step == 20 and disaster == "restore":
                copy_database(tmp_path / "backup", world.file)
            elif chance.random() < 0.1:
                world.network.release()
        world.wait_until(world.agrees, f"the lists to agree after {disaster}")
        world.network.release()

    endpoint.now += timedelta(seconds=1)
    for key in "ABCD":
        endpoint.instances.erase(Account, key)
    world.wait_until(
        lambda: world.agrees() and not any(holds(world.store, f"secret-{k}") for k in "ABCD"),
        "the erasures",
    )
    assert at_endpoint(endpoint)
    assert world.rig.items("parked") == []


def test_a_change_that_the_broker_lost_is_sent_again(rig_on, broker_url, new_database):
    world = World(rig_on(broker_url), new_database("sqlite"))
    world.endpoint.run(Opened(id="A"))
    rig = world.rig
    [timeout] = wait_until(lambda: rig.items("timeouts"), "the report")
    rig.client.post(f"/api/timeouts/{timeout['id']}/cancel", json={})
    wait_until(lambda: rig.items("operations")[0]["sent_at"], "the request")
    world.skipped += timedelta(minutes=1)
    wait_until(lambda: "Nothing reads the queue" in text_of(rig.client, "/"), "the warning")
    satellite = rig.declare("SagaTimeouts")
    assert satellite.queue_declare().message_count == 2

    satellite.purge()
    world.start_satellite()

    world.wait_until(lambda: rig.items("operations")[0]["status"] == "applied", "the answer")
    assert world.endpoint.timeouts.list() == []


def test_status_says_when_no_worker_reads_the_satellite_queue(redis_url, sqlite_url):
    with deployed("tests.console.billing", sqlite_url, redis_url) as site:

        def notes():
            return str(read_status(site.sagas._parts.runtime, timedelta(hours=1), None, UTC).notes)

        site.worker(pool="threads", concurrency=1, queues=[site.endpoint])
        assert f"No worker reads the queue {site.satellite}" in notes()
        site.worker(pool="threads", concurrency=1)
        assert "No worker" not in notes()
