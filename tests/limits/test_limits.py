import json
import subprocess
import sys
import zlib
from uuid import uuid4

import pytest
from kombu import Connection, Producer, Queue

from celery_sagas import InvalidArgument
from celery_sagas.broker.requests import request_headers
from tests.limits.app import Data, Grow, Hoard, nested
from tests.support.site import ROOT

MIB = 1024 * 1024

REFUSALS = {
    "gzip bomb": "expands to more than 1048576 bytes",
    "bzip2 bomb": "expands to more than 1048576 bytes",
    "lzma bomb": "expands to more than 1048576 bytes",
    "other compression": "is not gzip, bzip2, lzma, brotli or zstd",
    "large message": "sagas_max_bytes",
    "deep message": "the limit is 200 levels",
    "deep body": "the limit is 200 levels",
    "deep body after a surrogate": "the limit is 200 levels",
    "long number": "not valid JSON",
    "many wrong items": "numbers.0: Input should be a valid integer",
    "large envelope": "sagas_max_bytes",
    "envelope with many headers": "the limit is 100",
    "envelope with a long id": "the limit is 255",
    "request with many headers": "the limit is 100",
    "large request": "sagas_max_bytes",
}


@pytest.fixture(scope="module")
def refusals():
    command = [sys.executable, "-m", "tests.limits.capped"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("case", REFUSALS)
def test_hostile_input_is_refused_under_a_cap_on_memory_and_time(refusals, case):
    assert REFUSALS[case] in refusals[case]
    assert len(refusals[case]) < 500


def sized(size):
    return Data(anything="x" * (size - len(Data(anything="").model_dump_json())))


@pytest.mark.every_database
def test_each_limit_is_reached_and_not_passed(deploy, database_url, any_broker_url):
    sagas = deploy("tests.limits.app", database_url, any_broker_url).sagas
    limits = [
        (MIB, lambda n: sagas.send(sized(n))),
        (200, lambda n: sagas.send(Data(anything=nested(n - 1)))),
        (255, lambda n: sagas.send(Data(key="😀" * 255), message_id="😀" * n)),
        (100, lambda n: sagas.send(Data(), headers={str(each): "" for each in range(n)})),
        (32_768, lambda n: sagas.send(Data(), headers={"é" * 16_000: "x" * (n - 32_000)})),
        (100, lambda n: sagas.send(Data(), to="e" * n, delay=3600)),
    ]
    for limit, send in limits:
        send(limit)
        with pytest.raises(InvalidArgument, match=str(limit)):
            send(limit + 1)

    while sagas._parts.loop.step():
        pass
    assert sagas.failed.list() == []
    assert sagas.state(Hoard, "😀" * 255) is not None


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (Grow(key="k", size=MIB), "sagas_max_bytes"),
        (Grow(key="k", depth=201), "200 levels"),
        (Grow(key="k" * 256), "255"),
    ],
)
def test_state_past_a_limit_is_parked_with_no_retries(
    deploy, sqlite_url, any_broker_url, message, words
):
    sagas = deploy("tests.limits.app", sqlite_url, any_broker_url).sagas
    message_id = sagas.send(message)
    sagas._parts.loop.work()

    entry = sagas.failed.get(message_id)
    assert (words in entry.error, entry.attempts) == (True, 1)
    assert sagas.state(Hoard, "k") is None


def test_a_worker_keeps_what_it_cannot_read_and_goes_on(deploy, postgresql_url, broker_url):
    site = deploy("tests.limits.app", postgresql_url, broker_url)
    worker = site.worker(pool="solo")
    bomb, operation = zlib.compress(bytes(50 * MIB)), str(uuid4())
    headers = request_headers(
        operation_id=operation,
        saga_type="Hoard",
        saga_id=operation,
        timeout_id=operation,
        expected_version=1,
        change="Cancel",
    )
    with Connection(broker_url) as connection:
        Producer(connection).publish(
            bomb,
            routing_key=site.satellite,
            declare=[Queue(site.satellite)],
            headers=headers | {"compression": "application/x-gzip"},
            content_type="application/json",
            content_encoding="binary",
        )
        unframed = [b"\xffhello", b'{"version": 1}', b'{"body": "x", "properties": {}}']
        unframed = unframed if broker_url.startswith("redis") else []
        for item in unframed:
            for queue in (site.endpoint, site.satellite):
                connection.default_channel.client.lpush(queue, item)

    site.wait_until(lambda: len(site.sagas.failed.list()) == 1 + 2 * len(unframed))
    entries = site.sagas.failed.list()
    assert sorted(entry.body for entry in entries) == sorted([bomb, *unframed * 2])
    for entry in entries:
        assert ("expands to more" if entry.body == bomb else "Kombu's format") in entry.error
    site.sagas.send(Data())
    site.wait_until(lambda: site.sagas.state(Hoard, "k"))
    assert worker.process.running
