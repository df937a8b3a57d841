"""Two endpoints with real workers, on one database and on two."""

import json
import zlib

import kombu.compression
import pytest
from kombu import Connection, Producer

from celery_sagas import Client
from tests.services.apps import Audit, Clock, Note, Order, Pack, PlaceOrder, Stock, Watch


def steps(firm, key, count):
    def enough():
        found = getattr(firm.shop.sagas.state(Order, key), "steps", [])
        return len(found) >= count and found

    return firm.shop.wait_until(enough, f"{count} answers")


@pytest.mark.parametrize("publish", [False, True])
def test_a_reply_reaches_the_saga_that_asked_whatever_its_key_says(firm, key, publish):
    firm.shop.sagas.send(PlaceOrder(order=key, publish=publish), headers={"tenant": "acme"})

    assert steps(firm, key, 1) == ["reserved"]
    assert firm.shop.sagas.state(Order, key).tenant == "acme"
    assert firm.shop.sagas.state(Order, "wrong") is None


def test_the_originator_is_answered_from_a_later_handler_and_from_a_timeout(firm, key):
    firm.shop.sagas.send(PlaceOrder(order=key))
    steps(firm, key, 1)

    firm.warehouse.sagas.send(Pack(item=f"item-{key}"))

    assert sorted(steps(firm, key, 3)) == ["packed", "reserved", "shipped"]


def test_an_event_starts_sagas_here_and_there_each_by_its_own_key(firm, key):
    firm.shop.sagas.send(PlaceOrder(order=key, publish=True))

    steps(firm, key, 1)
    assert firm.warehouse.sagas.state(Stock, f"item-{key}") == Stock(item=f"item-{key}")
    assert firm.shop.wait_until(lambda: firm.shop.sagas.state(Audit, f"item-{key}")).events == 1
    assert firm.shop.sagas.state(Stock, f"item-{key}") is None


def test_each_endpoint_handles_one_id_once_and_fires_only_its_own_timeouts(firm, key):
    sites = {"shop": firm.shop, "warehouse": firm.warehouse}
    for site in [*sites.values()] * 2:
        firm.shop.sagas.send(Watch(name=key), to=site.endpoint, message_id=key)
    firm.settle()

    for role, site in sites.items():
        site.wait_until(lambda s=site: getattr(s.sagas.state(Clock, key), "fired_on", None))
        assert site.sagas.state(Clock, key) == Clock(name=key, started=1, fired_on=[role])


def test_a_reply_to_a_sender_with_no_saga_goes_to_its_endpoints_handlers(firm, key):
    firm.shop.sagas.send(Note(text=key, reply=True), to=firm.warehouse.endpoint)
    assert [note["role"] for note in firm.notes(key, 2)] == ["warehouse", "shop"]


def test_any_text_and_any_id_cross_unchanged(firm, key):
    text, message_id = f'{key} \x00 \ud83d "é" {{"__type__": 1}}', key + "語" * 200
    headers = {"note": "語" * 10_000}
    firm.shop.sagas.send(
        Note(text=text), to=firm.warehouse.endpoint, message_id=message_id, headers=headers
    )
    (note,) = firm.notes(key)
    assert (note["label"], note["id"], note["headers"]) == (text, message_id, headers)


def test_a_delayed_message_for_another_endpoint_waits_in_the_senders_database(firm, key):
    message_id = firm.shop.sagas.send(Note(text=key), to=firm.warehouse.endpoint, delay=86_400)
    firm.settle()
    query = "select destination from celery_sagas_tasks where message_id = :id"
    assert firm.shop.sql(query, id=message_id) == [(firm.warehouse.endpoint,)]


def test_a_message_that_its_endpoint_does_not_handle_is_parked_there(firm, key):
    message_id = firm.shop.sagas.send(PlaceOrder(order=key), to=firm.warehouse.endpoint)

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(message_id))
    assert 'Nothing in this worker handles "PlaceOrder"' in entry.error
    assert firm.shop.sagas.failed.get(message_id) is None


def test_a_client_sends_and_publishes_with_no_database(firm, key):
    routes = {"Note": [firm.shop.endpoint, firm.warehouse.endpoint]}
    with Client(firm.url, routes=routes) as client:
        for _ in range(2):
            client.send(Note(text=f"{key} sent"), to=firm.warehouse.endpoint, message_id=key)
        event_id = client.publish(Note(text=f"{key} published"), headers={"tenant": "acme"})

    notes = firm.notes(f"{key} published", 2)
    assert {note["role"] for note in notes} == {"shop", "warehouse"}
    assert [(note["id"], note["headers"]) for note in notes] == [(event_id, {"tenant": "acme"})] * 2
    firm.settle()
    assert len(firm.notes(f"{key} sent")) == 1


def test_a_reply_to_a_client_is_parked_with_the_cause(firm, key):
    with Client(firm.url) as client:
        message_id = client.send(Note(text=key, reply=True), to=firm.warehouse.endpoint)

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(message_id))
    assert "the sender has no endpoint" in entry.error


def put(firm, body, headers, content_type="application/json", **properties):
    with Connection(firm.url) as connection:
        Producer(connection).publish(
            body,
            routing_key=firm.warehouse.endpoint,
            headers=dict(headers),
            content_type=content_type,
            content_encoding="utf-8" if body.isascii() else "binary",
            **properties,
        )


def task_body(envelope):
    return json.dumps([[envelope], {}, {}]).encode()


@pytest.mark.parametrize("compression", [None, "gzip", "bzip2", "lzma"])
def test_the_documented_envelope_is_enough(firm, key, compression):
    envelope = {"version": 1, "id": key, "type": "Note", "body": {"text": key}, "headers": None}
    headers = {"task": "celery_sagas.receive", "id": key}
    put(firm, task_body(envelope), headers, compression=compression)
    assert firm.notes(key)[0]["id"] == key


RECEIVE = {"task": "celery_sagas.receive"}
GARBAGE = {
    "bytes": (b"\xff\x00\xfe", {}, "cannot be decoded"),
    "a bare envelope": (b'{"version": 1}', {}, "not a Celery task"),
    "broken JSON": (b"[[{", RECEIVE, "not a valid task"),
    "null": (b"null", RECEIVE, "must be [args, kwargs, options]"),
    "args that are no list": (b"[5, {}, {}]", RECEIVE, "must be [args, kwargs, options]"),
    "a null wake-up": (b"null", {"task": "celery_sagas.wake"}, "not a valid task"),
    "a task name that is a list": (b"[[], {}, {}]", {"task": ["a"]}, "not a valid task"),
    "a misspelt task": (b"[[], {}, {}]", {"task": "celery_sagas.recieve"}, "has no task"),
    "a bad eta": (b"[[], {}, {}]", RECEIVE | {"eta": "soon"}, "not a valid task"),
    "deep nesting": (b"[" * 100_000, RECEIVE, "not a valid task"),
    "false compression": (b"\xffplain", RECEIVE | {"compression": "gzip"}, "cannot be decoded"),
    "a bomb": (zlib.compress(b" " * 20_000_000), RECEIVE | {"compression": "gzip"}, "expands"),
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_on_the_queue_is_kept_whole(firm, key, kind):
    body, headers, words = GARBAGE[kind]
    put(firm, body, {"id": key, "mark": "kept", **headers})

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(key))
    assert (entry.body, entry.headers["mark"]) == (body, "kept")
    assert words in entry.error


@pytest.mark.parametrize("method", ["brotli", "zstd"])
def test_an_optional_compression_is_read_only_up_to_the_limit(firm, key, method):
    try:
        bomb, name = kombu.compression.compress(b" " * 20_000_000, method)
    except KeyError:
        pytest.skip(f"Kombu has no library for {method}.")
    envelope = {"version": 1, "id": key, "type": "Note", "body": {"text": key}}
    put(firm, task_body(envelope), RECEIVE | {"id": key}, compression=method)
    put(firm, bomb, RECEIVE | {"id": f"{key}-bomb", "compression": name})

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(f"{key}-bomb"))
    assert (entry.body, "expands" in entry.error) == (bomb, True)
    assert firm.notes(key)[0]["id"] == key


def test_a_task_with_no_id_is_kept_and_the_worker_lives(firm, key):
    body = task_body({"version": 1, "id": key})
    put(firm, body, RECEIVE)
    firm.settle()
    assert [entry.body for entry in firm.warehouse.sagas.failed.list()].count(body) == 1


def test_a_pickle_is_kept_and_never_loaded(firm, key):
    body = b"\x80\x02cno_such_module\nname\n."
    put(firm, body, RECEIVE | {"id": key}, "application/x-python-serialize")

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(key))
    assert (entry.body, "ContentDisallowed" in entry.error) == (body, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "version"),
        ({"type": None}, "type: Input should be a valid string"),
        ({"headers": {"n": 1}}, "must be strings"),
        ({"body": {"text": "x" * 2_000_000}}, "sagas_max_bytes"),
    ],
)
def test_a_bad_envelope_is_kept_with_its_cause(firm, key, change, words):
    envelope = {"version": 1, "id": key, "type": "Note", "body": {"text": key}} | change
    put(firm, task_body(envelope), RECEIVE | {"id": key})

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(key))
    assert json.loads(entry.body) == envelope
    assert words in entry.error


def test_input_too_large_for_a_database_is_cut_and_says_so(firm, key):
    # Just under the most that RabbitMQ 4 takes.
    put(firm, b"\xff" * 16_777_000, {"id": key})

    entry = firm.warehouse.wait_until(lambda: firm.warehouse.sagas.failed.get(key))
    assert "Only the first 5242880 of its 16777000 bytes" in entry.error
    assert len(entry.body) == 5_242_880
