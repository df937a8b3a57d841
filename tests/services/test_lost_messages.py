"""A message to another endpoint is kept until it is stored there, and sent again if it is lost."""

from datetime import timedelta
from functools import partial

import pytest
import sqlalchemy as sa
from kombu import Connection

from celery_sagas.store.tables import tasks
from celery_sagas.tasks import envelopes
from tests.calls.parts import Begin, calling, task
from tests.calls.test_queues import LEASE, Broker
from tests.services.apps import Note
from tests.support.brokers import fresh_endpoint
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.tasks.work import Journal


class Sender(Broker):
    def __init__(self, harness, monkeypatch):
        super().__init__(harness)
        self.published = []
        monkeypatch.setattr(self.runtime.publisher, "publish", self.published.append)

    def send(self, text):
        self.harness.sagas.send(Note(text=text), to="there", message_id=text)
        self.harness.run()
        return self.published[-1]

    def receive(self, row):
        self.runtime.commit(partial(envelopes.note_received, row.meta.report_to["job"]))

    def sent_after(self, seconds):
        self.copies_after(seconds)
        return [row.message_id for row in self.published]


@pytest.fixture
def sender(harness, monkeypatch):
    return Sender(harness(calling(task("unused"))), monkeypatch)


@pytest.mark.every_database
def test_a_message_is_sent_again_only_when_it_is_gone_and_until_it_is_stored(sender):
    first = sender.send("a")
    assert sender.sent_after(LEASE - 1) == ["a"]
    sender.depths["there"] = 1
    assert sender.sent_after(3600) == ["a"]
    sender.depths["there"] = 0
    assert sender.sent_after(0) == ["a", "a"]
    assert sender.published[1].body == first.body
    sender.receive(first), sender.receive(first)
    assert (sender.sent_after(3600), sender.harness.failed) == (["a", "a"], [])


@pytest.mark.every_database
def test_the_storing_of_a_later_message_shows_that_it_is_gone_from_a_long_queue(sender):
    sender.depths["there"] = 10_000
    sender.send("a"), sender.harness.advance(1)
    sender.receive(sender.send("b"))
    assert sender.sent_after(2 * LEASE) == ["a", "b", "a"]


@pytest.mark.every_database
def test_a_limited_childs_start_is_sent_again_and_keeps_its_place_once_stored(harness, monkeypatch):
    settings = {"sagas_routes": {"Note": "there"}, "sagas_limits": {"one": {"concurrency": 1}}}
    h = harness(calling(Note(text="child"), limit="one"), **settings)
    sender = Sender(h, monkeypatch)
    h.send(Begin(key="a")), h.send(Begin(key="b"))
    start, copy = sender.sent_after(2 * LEASE)
    sender.receive(sender.published[0])
    assert sender.sent_after(3600) == [start, copy] == [start, start]


def test_a_message_that_is_never_answered_goes_to_the_failed_list_and_can_be_retried(sender):
    h, first = sender.harness, sender.send("a")
    for _ in range(13):
        sender.sent_after(3601)
    [entry] = h.failed
    assert (len(sender.published), "no worker has said" in entry.error) == (11, True)
    h.failed.retry(entry)
    assert (sender.sent_after(0), sender.published[-1].body) == (["a"] * 12, first.body)


def test_no_copy_is_sent_once_the_receiver_may_have_forgotten_its_id(sender):
    sender.send("a")
    assert (sender.sent_after(timedelta(days=4)), len(sender.harness.failed)) == (["a"], 1)


@pytest.mark.parametrize(("broker", "kind"), [("redis", "postgresql"), ("rabbitmq", "mysql")])
def test_a_message_that_a_real_broker_loses_is_handled_once(broker, kind, tmp_path):
    url = server_url(broker)
    with fresh_database(kind) as database, fresh_endpoint(url) as one, fresh_endpoint(url) as two:
        site = partial(deployed, "tests.services.apps", database, url, journal=str(tmp_path))
        with (
            site(role="shop", sagas_endpoint=one, sagas_call_lease=2) as shop,
            site(role="warehouse", sagas_endpoint=two) as warehouse,
            Connection(url) as connection,
        ):

            def states():
                with shop.sagas._parts.runtime.connect() as store:
                    found = sa.select(tasks.c.state).where(tasks.c.kind == "envelope")
                    return store.sql.execute(found).scalars().all()

            shop.worker(concurrency=1)
            shop.sagas.send(Note(text="lost"), to=two)
            shop.wait_until(lambda: states() == ["queued"])
            assert connection.default_channel.queue_purge(two) == 1
            warehouse.worker(concurrency=1)

            shop.wait_until(lambda: states() == ["done"])
            notes = warehouse.wait_until(lambda: Journal(str(tmp_path)).entries("lost"))
            assert [each["role"] for each in notes] == ["warehouse"]
