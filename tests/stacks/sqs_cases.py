"""SQS, as moto plays it on loopback."""

import json
import uuid
from base64 import b64encode
from contextlib import closing, suppress
from types import SimpleNamespace

import boto3
import botocore.handlers
import pytest
from botocore.exceptions import ClientError
from celery import Celery

from celery_sagas import BrokerUnavailable, Client, InvalidArgument
from celery_sagas.testing.waiting import wait_until
from celery_sagas.testing.workers import WorkerExited
from tests.stacks.brokers import NO_AWS, Moto
from tests.support.servers import fresh_database, unique_name
from tests.support.site import deployed
from tests.tasks.conftest import Driver
from tests.tasks.work import Journal
from tests.workers.billing import Issued, noted, notes
from tests.workers.clients import RedisClient, change
from tests.workers.sites import BILLING, from_now, issue

OPTIONS = {"wait_time_seconds": 1, "polling_interval": 0.05}


@pytest.fixture(scope="module")
def moto():
    with Moto() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in (NO_AWS | {"AWS_ENDPOINT_URL": server.endpoint_url}).items():
            patch.setenv(name, value)
        server.sqs = boto3.client("sqs", endpoint_url=server.endpoint_url)
        yield server


@pytest.fixture(scope="module", params=["a prefix", "predefined queues"])
def site(request, moto, tmp_path_factory):
    """The endpoint's name has a dot, which SQS does not allow."""
    name, options = f"{unique_name()}.eu", dict(OPTIONS)
    stored = name.replace(".", "-")
    if request.param == "predefined queues":
        names = [stored + end for end in ("", "-SagaTimeouts", "-tasks", "-reports")]
        urls = {each: moto.sqs.create_queue(QueueName=each)["QueueUrl"] for each in names}
        options["predefined_queues"] = {each: {"url": url} for each, url in urls.items()}
    else:
        options["queue_name_prefix"] = "prod-"
        stored = f"prod-{stored}"
    settings = {"sagas_endpoint": name, "broker_transport_options": options}
    with (
        fresh_database("sqlite", tmp_path_factory.mktemp("sqs")) as database_url,
        deployed(BILLING, database_url, moto.url(), sagas_report_timeouts=True, **settings) as site,
    ):
        notes.create(site.engine)
        site.worker(concurrency=1)
        site.urls = {
            queue: site.wait_until(lambda n=stored + end: url_of(moto, n), queue)
            for queue, end in {"endpoint": "", "satellite": "-SagaTimeouts"}.items()
        }
        yield site
        assert site.workers[0].process.stop() == 0
        assert "will keep trying" not in site.workers[0].logs()


def url_of(moto, name):
    urls = moto.sqs.list_queues(QueueNamePrefix=name).get("QueueUrls", [])
    return next((url for url in urls if url.endswith(f"/{name}")), None)


def is_empty(moto, url):
    found = moto.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
    return (
        found["ApproximateNumberOfMessages"]
        == found["ApproximateNumberOfMessagesNotVisible"]
        == "0"
    )


def test_a_clients_message_starts_a_saga_whose_timeout_fires(site):
    with Client(site.app) as client:
        client.send(Issued(number="due", due=from_now(seconds=1)), to=site.endpoint)
    site.wait_until(lambda: noted(site, "overdue", "due"))


class SqsClient(RedisClient):
    def get(self, queue):
        return super().get(self.channel.entity_name(queue))


def test_a_timeout_is_reported_and_moved_by_a_request(site, moto):
    timeout = issue(site, "moved")
    with closing(SqsClient(site)) as client:
        seen = client.report("SagaTimeoutRequested", TimeoutId=timeout.id)
        client.ask(seen, change(seen, from_now(days=9)), "SagaTimeoutRescheduled")
    assert site.sagas.timeouts.get(timeout.id).version == 2
    site.wait_until(lambda: is_empty(moto, site.urls["satellite"]))


UNREADABLE = {
    "text": "hello, world",
    "text that is also base64": "junk",
    "a notification": json.dumps({"Type": "Notification", "Message": "{}"}),
    "a list": "[1, 2]",
    "properties of the wrong type": '{"properties": 5}',
    "headers of the wrong type": '{"body": "", "headers": [1], "properties": {}}',
    "a body that is not base64": '{"body": "a", "properties": {"body_encoding": "base64"}}',
    "an unknown JSON type": '{"__type__": "nothing", "__value__": 1}',
    "deep nesting": "[" * 100_000,
    "the same in base64": b64encode(b"[" * 100_000).decode(),
}


@pytest.mark.parametrize("queue", ["endpoint", "satellite"])
def test_unreadable_input_is_kept_as_it_came(site, moto, queue):
    for body in UNREADABLE.values():
        moto.sqs.send_message(QueueUrl=site.urls[queue], MessageBody=body)

    site.wait_until(lambda: len(site.sagas.failed.list()) == len(UNREADABLE))
    entries = site.sagas.failed.list()
    for entry in entries:
        site.sagas.failed.discard(entry.id)
    assert sorted(entry.body.decode() for entry in entries) == sorted(UNREADABLE.values())
    site.wait_until(lambda: is_empty(moto, site.urls[queue]))
    assert issue(site, uuid.uuid4().hex)


def test_a_frame_with_no_routing_key_and_no_task_is_kept(site, moto):
    frame = {"body": "{}", "content-type": "application/json", "properties": {}}
    moto.sqs.send_message(QueueUrl=site.urls["endpoint"], MessageBody=json.dumps(frame))
    [entry] = site.wait_until(site.sagas.failed.list)
    site.sagas.failed.discard(entry.id)
    assert (entry.body, "not a Celery task" in entry.error) == (b"{}", True)


def test_what_arrives_while_the_database_refuses_it_is_not_lost(site, moto):
    logs, number = site.workers[0].logs, uuid.uuid4().hex
    site.sql("alter table celery_sagas_receipts rename to away")
    moto.sqs.send_message(QueueUrl=site.urls["endpoint"], MessageBody="junk")
    with Client(site.app) as client:
        client.send(Issued(number=number, due=from_now(days=1)), to=site.endpoint)
    site.wait_until(lambda: "unstored" in logs() and "waits for the database" in logs())
    site.sql("alter table away rename to celery_sagas_receipts")

    site.wait_until(lambda: site.sagas.timeouts.list(saga="Invoice", key=number))
    [entry] = site.wait_until(site.sagas.failed.list)
    site.sagas.failed.discard(entry.id)
    site.wait_until(lambda: is_empty(moto, site.urls["endpoint"]))


def test_a_call_brings_its_outcome_back_and_a_task_too_large_fails_it(moto, sqlite_url, tmp_path):
    settings = {"journal": str(tmp_path), "broker_transport_options": OPTIONS}
    with deployed(
        "tests.tasks.app", sqlite_url, moto.url(), sagas_retry_delays=[], **settings
    ) as site:
        site.journal, job = Journal(tmp_path), Driver(site)
        site.worker(pool="threads")
        job.call(job.work("small", result=7), on_success="counted")
        assert job.wait_for("results") == [7]

        job.call(job.work("large", "x" * 900_000), on_failure="failed")
        [failure] = job.wait_for("failures")
        assert "SQS refused it as too large" in failure.error

        # A worker that has the database stores the result itself, so SQS's limit does not apply.
        job.call(job.work("long", result="x", repeat=900_000), on_success="succeeded")
        assert job.wait_for("results", 2) == [7, "x" * 900_000]

        apart = unique_name()
        site.worker(pool="solo", queues=[apart], settings={"sagas_database_url": None})
        task = job.work("long, by the broker", result="x", repeat=900_000).set(queue=apart)
        job.call(task, on_success="succeeded", on_failure="failed")
        assert "must be shorter" in job.wait_for("failures", 2)[1].error
        assert len(job.state().results) == 2


def test_a_message_too_large_for_sqs_is_refused_with_the_cause(moto):
    with Client(moto.url()) as client:
        client.send(Issued(number="x" * 580_000, due=from_now()), to="large")
        with pytest.raises(InvalidArgument, match=r"SQS refused it as too large.*1048576"):
            client.send(Issued(number="x" * 900_000, due=from_now()), to="large")


@pytest.mark.parametrize("name", ["x" * 81, "two words", "café"])
def test_a_name_that_sqs_does_not_allow_is_refused(moto, name):
    with Client(moto.url()) as client, pytest.raises(InvalidArgument, match="80 letters, digits"):
        client.send(Issued(number="1", due=from_now()), to=name)


def test_a_worker_does_not_start_if_its_satellites_name_is_too_long(moto, sqlite_url):
    with (
        deployed(BILLING, sqlite_url, moto.url(), sagas_endpoint="x" * 70) as site,
        pytest.raises(WorkerExited, match=r"SagaTimeouts.*80 letters, digits"),
    ):
        site.worker(pool="solo")


@pytest.mark.parametrize(
    ("status", "code", "raised"),
    [
        (503, "ServiceUnavailable", BrokerUnavailable),
        (400, "RequestThrottled", BrokerUnavailable),
        (403, "ExpiredToken", BrokerUnavailable),
        (400, "InvalidMessageContents", ClientError),
    ],
)
def test_an_answer_that_is_not_about_the_message_is_an_outage(
    moto, monkeypatch, status, code, raised
):
    """Moto gives none of these, so they are put in the place of its answer."""
    handlers = botocore.handlers.BUILTIN_HANDLERS
    answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    refuse = (
        "before-call.sqs.SendMessage",
        lambda **_: (SimpleNamespace(status_code=status), answer),
    )
    monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", [*handlers, refuse])
    with Client(moto.url()) as client, pytest.raises(raised, match=code):
        client.send(Issued(number="1", due=from_now()), to="refusing")


def test_an_outage_is_one_and_a_lost_queue_is_made_again(moto):
    with Moto() as own, Client(Celery(broker=own.url(), set_as_current=False)) as client:
        message = Issued(number="1", due=from_now())
        client.send(message, to="outage")
        own.kill()
        with pytest.raises(BrokerUnavailable):
            client.send(message, to="outage")
        own.start()
        sqs = own.sqs = boto3.client("sqs", endpoint_url=own.endpoint_url)

        def is_sent():
            with suppress(BrokerUnavailable):
                return client.send(message, to="outage")

        wait_until(is_sent, "the client's pause after a failure to end")
        sqs.delete_queue(QueueUrl=url_of(own, "outage"))
        client.send(message, to="outage")
        assert not is_empty(own, url_of(own, "outage"))
