"""A message that the broker's client cannot parse or hold, and the good one behind it."""

import json
import re
import struct
import uuid
from base64 import b64decode
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import amqp
import kombu
import pytest

from celery_sagas import Client
from tests.support.servers import fresh_database
from tests.support.site import deployed
from tests.workers.billing import Issued
from tests.workers.clients import change, connect
from tests.workers.sites import BILLING, from_now, issue

MIB = 1024 * 1024
on_each_queue = pytest.mark.parametrize("queue", ["satellite", "endpoint"])
on_rabbitmq = pytest.mark.parametrize("site", ["rabbitmq"], indirect=True)
on_redis = pytest.mark.parametrize("site", ["redis"], indirect=True)


@pytest.fixture(scope="module")
def new_site(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def new(broker_url):
            database = fresh_database("sqlite", tmp_path_factory.mktemp("input"))
            site = stack.enter_context(deployed(BILLING, stack.enter_context(database), broker_url))
            site.worker(concurrency=1)
            site.timeout = issue(site, "A-1")
            return site

        yield new


@pytest.fixture(params=["redis", "rabbitmq"])
def site(request, new_site):
    """One worker for each broker lasts through all these tests."""
    server = request.getfixturevalue(request.param)
    server.start()
    return new_site(server.url())


def serve_one_more(site, queue):
    if queue == "endpoint":
        number = uuid.uuid4().hex
        with Client(site.broker_url) as client:
            client.send(Issued(number=number, due=from_now(days=30)), to=site.endpoint)
        site.wait_until(lambda: site.sagas.timeouts.list(saga="Invoice", key=number))
        return
    old = site.sagas.timeouts.get(site.timeout.id)
    seen = {"SagaType": "Invoice", "SagaId": old.saga_id, "TimeoutId": old.id}
    with connect(site) as client:
        client.publish(site.satellite, change(seen | {"Version": old.version}, from_now(days=9)))
    site.wait_until(lambda: site.sagas.timeouts.get(old.id).version > old.version)


def kept(site, queue, publish):
    """The one failed entry that `publish(queue name)` leaves, once the next message is served."""
    publish(getattr(site, queue))
    serve_one_more(site, queue)
    [entry] = site.wait_until(site.sagas.failed.list)
    site.sagas.failed.discard(entry.id)
    assert site.workers[0].process.running
    assert not re.search("will keep trying|Connection to broker lost", site.workers[0].logs())
    return entry


def put(site, queue, body, headers, content_type="application/json"):
    with kombu.Connection(site.broker_url, transport_options={"confirm_publish": True}) as link:
        options = {"content_type": content_type, "content_encoding": "binary"}
        link.Producer().publish(body, queue, headers=headers, **options)


def sized(data):
    return struct.pack(">I", len(data)) + data


def nested_table(depth):
    table = sized(b"")
    for _ in range(depth):
        table = sized(b"\x01aF" + table)
    return table


HEADERS, CONTENT_TYPE = b"\x20\x00", b"\x80\x00"
PROPERTIES = {
    "2000 levels": (HEADERS + nested_table(2000), "nested more than 200 levels"),
    "300 levels": (HEADERS + nested_table(300), "nested more than 200 levels"),
    "a time past the calendar": (HEADERS + sized(b"\x01aT\x7f" + bytes(7)), "cannot be read"),
    "a content type that is no text": (CONTENT_TYPE + b"\x01\xff", "UnicodeDecodeError"),
}


@on_rabbitmq
@on_each_queue
@pytest.mark.parametrize("case", PROPERTIES)
def test_amqp_properties_that_cannot_be_parsed_are_kept_as_they_came(site, queue, case):
    encoded, cause = PROPERTIES[case]

    class Encoded(amqp.Message):
        def _serialize_properties(self):
            return encoded

    def publish(name):
        with connect(site) as client:
            client.channel.basic_publish(Encoded(b"the body"), routing_key=name)

    entry = kept(site, queue, publish)

    assert cause in entry.error
    assert entry.body == b"the body"
    assert b64decode(entry.headers["celery_sagas.properties"]) == encoded


@on_rabbitmq
@on_each_queue
def test_a_routing_key_that_is_no_text_does_not_end_the_connection(site, queue):
    def publish(name):
        with connect(site) as client:
            client.channel.exchange_declare(f"{name}.all", "fanout")
            client.channel.queue_bind(name, f"{name}.all")
            client.channel.basic_publish(amqp.Message(b"the body"), f"{name}.all", b"\xff")

    assert kept(site, queue, publish).body == b"the body"


def frame(headers="{}", tag='"tag"'):
    delivery = '{"exchange": "", "routing_key": "elsewhere"}'
    properties = f'{{"delivery_tag": {tag}, "delivery_info": {delivery}}}'
    return f'{{"body": "", "headers": {headers}, "properties": {properties}}}'.encode()


ITEMS = {
    "20000 levels": (frame('{"a":' * 20_000 + "0" + "}" * 20_000), "nested more than 200 levels"),
    "300 levels": (frame('{"a":' * 300 + "0" + "}" * 300), "nested more than 200 levels"),
    "a tag that Redis refuses": (frame(tag='"\\ud800"'), "Kombu's format"),
    "a type that Kombu lacks": (frame('{"__type__": "x", "__value__": 0}'), "Kombu's format"),
}


@on_redis
@on_each_queue
@pytest.mark.parametrize("case", ITEMS)
def test_a_redis_item_that_cannot_be_parsed_is_kept_as_it_came(site, queue, case):
    item, cause = ITEMS[case]
    with connect(site) as client:
        entry = kept(site, queue, lambda name: client.channel.client.lpush(name, item))

    assert cause in entry.error
    assert entry.body == item


def peak_memory(site):
    status = Path(f"/proc/{site.workers[0].process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


@on_each_queue
@pytest.mark.skipif(not Path("/proc").exists(), reason="reads a process's peak memory in /proc")
def test_a_huge_message_is_never_held_whole(site, queue):
    body, before = b"start" + bytes(100 * MIB), peak_memory(site)

    entry = kept(site, queue, lambda name: put(site, name, body, {"mark": "kept"}))

    assert f"It is {len(body)} bytes" in entry.error
    assert (entry.body == body[: 5 * MIB], entry.headers["mark"]) == (True, "kept")
    if not (find_spec("hiredis") and site.broker_url.startswith("redis")):
        assert peak_memory(site) - before < len(body)


def test_the_apps_own_task_on_the_endpoints_queue_has_no_limit(site):
    mark = uuid.uuid4().hex
    body = b" " * 12 * MIB + json.dumps([[mark], {}, {}]).encode()

    put(site, site.endpoint, body, {"task": "shout", "id": mark})

    site.workers[0].wait_for_log(mark.upper())
    assert site.sagas.failed.list() == []


DEEP = "[" * 600 + "]" * 600
RECEIVE = {"task": "celery_sagas.receive", "id": "a"}
TASKS = {
    "deep arguments": (f"[[{DEEP}], {{}}, {{}}]", RECEIVE, "nested more than"),
    "deep arguments in protocol 1": (
        json.dumps(RECEIVE)[:-1] + f', "args": [{DEEP}], "kwargs": {{}}}}',
        {},
        "nested more than",
    ),
    "a time limit in words": ("[[], {}, {}]", RECEIVE | {"timelimit": ["long", 1]}, "timelimit"),
    "an endless time limit": ("[[], {}, {}]", RECEIVE | {"timelimit": [1e30, 1]}, "timelimit"),
}


@pytest.mark.parametrize("case", TASKS)
def test_a_task_that_would_break_the_pool_is_kept(site, case):
    body, headers, cause = TASKS[case]

    entry = kept(site, "endpoint", lambda name: put(site, name, body.encode(), dict(headers)))

    assert cause in entry.error
    assert entry.body == body.encode()
