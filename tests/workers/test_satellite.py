"""`celery worker -Q <endpoint>.SagaTimeouts`, driven by a client with only a broker connection."""

import base64
import json
import uuid
import zlib
from datetime import datetime

import pytest

from tests.support.servers import BROKERS
from tests.workers.billing import Broken, Issued, noted
from tests.workers.clients import JSON_BODY, PREFIX, change, connect, operation
from tests.workers.sites import billing_site, from_now

RESCHEDULED, REJECTED = "SagaTimeoutRescheduled", "SagaTimeoutChangeRejected"
OTHER_ID = "6f1f0c0e-3f55-4c43-9d0b-2a3c0f1e7a11"


@pytest.fixture(scope="module", params=BROKERS)
def site(request):
    with billing_site(
        request.param,
        sagas_report_timeouts=True,
        sagas_error_queue="{endpoint}.errors",
        sagas_immediate_retries=1,
        sagas_retry_delays=[0.1],
        sagas_max_bytes=10_000,
        sagas_poll_interval=0.05,
    ) as site:
        site.worker(queues=[site.satellite])
        yield site


@pytest.fixture(scope="module")
def client(site):
    with connect(site) as client:
        yield client


@pytest.fixture
def seen(site, client):
    """The report of a new invoice's timeout, which is due in 30 days."""
    number = uuid.uuid4().hex
    site.sagas.send(Issued(number=number, due=from_now(days=30)))
    return client.report("SagaTimeoutRequested", CorrelationPropertyValue=number)


def overdue(site, seen):
    return site.wait_until(lambda: noted(site, "overdue", seen["CorrelationPropertyValue"]))


def in_error_queue(site, client, header, value):
    return site.wait_until(
        lambda: [m for m in client.received("errors") if m[0].get(header) == value]
    )[0]


def test_a_report_has_the_documented_fields_and_headers(site, client, seen):
    timeout = site.sagas.timeouts.get(seen["TimeoutId"])
    assert datetime.fromisoformat(seen["DueTime"]) == timeout.due_at
    assert datetime.fromisoformat(seen["ChangedAt"]) <= from_now()
    assert json.loads(base64.b64decode(seen["Payload"])) == {"note": "original"}
    assert uuid.UUID(seen["HostId"]).hex == seen["HostId"]
    varying = {"DueTime", "ChangedAt", "Payload", "Host", "HostId", "TriggerId"}
    assert seen == {
        **{name: str(seen[name]) for name in varying},
        "EndpointName": site.endpoint,
        "ManagementAddress": f"{site.endpoint}.SagaTimeouts",
        "SagaType": "Invoice",
        "SagaId": timeout.saga_id,
        "CorrelationPropertyValue": timeout.key,
        "TimeoutId": timeout.id,
        "TimeoutType": "Check",
        "Version": 1,
        "PayloadContentType": "application/json",
    }
    headers, _ = client.received("reports")[-1]
    assert headers["NServiceBus.ContentType"] == "application/json"
    assert headers["NServiceBus.MessageIntent"] == "Send"


def test_a_moved_timeout_fires_with_its_new_payload_when_triggered(site, client, seen):
    due, payload = from_now(days=45), '{ "note": "più tardi" }'.encode()
    moved = client.ask(seen, change(seen, due) | JSON_BODY, RESCHEDULED, payload)
    assert (moved["Version"], datetime.fromisoformat(moved["DueTime"])) == (2, due)
    assert base64.b64decode(moved["Payload"]) == payload
    assert moved["TriggerId"] != seen["TriggerId"]

    now = client.ask(moved, change(moved, from_now()), RESCHEDULED)

    fired = client.report("SagaTimeoutTriggered", TimeoutId=seen["TimeoutId"])
    assert (fired["Version"], fired["TriggerId"]) == (3, now["TriggerId"])
    assert [row.text for row in overdue(site, seen)] == ["più tardi"]
    client.report("SagaCompleted", SagaId=seen["SagaId"])


def test_a_cancelled_timeout_is_gone(site, client, seen):
    cancelled = client.ask(seen, change(seen), "SagaTimeoutCanceled")

    assert cancelled["Version"] == 1
    assert site.sagas.timeouts.list(key=seen["CorrelationPropertyValue"]) == []
    assert client.ask(seen, change(seen, from_now()), REJECTED)["Reason"] == "TimeoutNotFound"


def test_a_duplicate_request_is_applied_once_and_not_rejected(client, seen):
    request = change(seen, from_now(days=45))
    moved = client.ask(seen, request, RESCHEDULED)

    client.publish(seen["ManagementAddress"], request)

    assert client.ask(seen, change(moved), "SagaTimeoutCanceled")["Version"] == 2
    assert client.reports(OperationId=operation(request)) == [moved]


def test_a_duplicate_of_a_rejected_request_is_not_judged_again(client, seen):
    premature = change(seen, ExpectedVersion="2")
    rejection = client.ask(seen, premature, REJECTED)
    moved = client.ask(seen, change(seen, from_now(days=45)), RESCHEDULED)

    client.publish(seen["ManagementAddress"], premature)  # By now its version would match.

    assert client.ask(seen, change(moved, from_now(days=50)), RESCHEDULED)["Version"] == 3
    assert client.reports(OperationId=operation(premature)) == [rejection]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"SagaId": OTHER_ID, "TimeoutId": OTHER_ID}, "SagaNotFound"),
        ({"SagaType": "NoSuchSaga"}, "SagaNotFound"),
        ({"TimeoutId": OTHER_ID, "ExpectedVersion": "7"}, "TimeoutNotFound"),
        ({"ExpectedVersion": "7"}, "VersionMismatch"),
    ],
)
def test_a_rejected_request_changes_nothing(site, client, seen, fields, reason):
    before, due = site.sagas.timeouts.get(seen["TimeoutId"]), from_now()

    rejection = client.ask(seen, change(seen, due, **fields), REJECTED)

    assert (rejection["Reason"], rejection["RequestedChange"]) == (reason, "Reschedule")
    assert datetime.fromisoformat(rejection["RequestedDueTime"]) == due
    assert (rejection["CorrelationPropertyValue"] is None) == (reason == "SagaNotFound")
    assert site.sagas.timeouts.get(seen["TimeoutId"]) == before


def test_upper_case_ids_a_numeric_version_and_an_iso_time_are_understood(client, seen):
    fields = {"OperationId": str(uuid.uuid4()).upper(), "SagaId": seen["SagaId"].upper()}
    request = change(
        seen, from_now(), ExpectedVersion=1, DueTime="2090-01-01T02:00+02:00", **fields
    )

    moved = client.ask(seen, request, RESCHEDULED)

    assert datetime.fromisoformat(moved["DueTime"]).isoformat() == "2090-01-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("fields", "headers", "body", "cause"),
    [
        ({"ExpectedVersion": None}, {}, b"", "ExpectedVersion"),
        ({"DueTime": "2090-01-01T00:00:00"}, {}, b"", "DueTime"),
        ({"Change": "Cancel"}, JSON_BODY, b"{}", "body"),
        ({}, {}, b"\xff\x00 not text", "NServiceBus.ContentType"),
        ({}, JSON_BODY, b" " * 10_001, "sagas_max_bytes"),
        ({}, {**JSON_BODY, "compression": "application/x-gzip"}, b"not gzip", "compress"),
        ({}, {**JSON_BODY, "compression": "unheard-of"}, b"{}", "compress"),
    ],
    ids=["no version", "naive", "cancel body", "no type", "too big", "bad gzip", "odd codec"],
)
def test_a_malformed_request_is_kept_whole_and_the_next_is_served(
    site, client, seen, fields, headers, body, cause
):
    request = change(seen, from_now(), **fields) | headers

    client.publish(seen["ManagementAddress"], request, body)

    assert client.ask(seen, change(seen), "SagaTimeoutCanceled")["Version"] == 1
    entry = site.sagas.failed.get(operation(request))
    assert cause in entry.error
    assert (entry.body, entry.attempts) == (body, 1)
    assert request.items() <= entry.headers.items()
    copied_headers, copied_body = in_error_queue(
        site, client, PREFIX + "OperationId", operation(request)
    )
    assert copied_body == body
    assert request.items() <= copied_headers.items()


def test_a_message_with_no_headers_is_kept_and_never_deserialized(site, client, seen):
    client.publish(site.satellite, None, b"{ not json", content_type="application/json")

    client.ask(seen, change(seen), "SagaTimeoutCanceled")
    [entry] = [entry for entry in site.sagas.failed.list() if entry.body == b"{ not json"]
    assert "OperationId" in entry.error


def test_a_compressed_payload_is_unpacked(site, client, seen):
    request = change(seen, from_now()) | JSON_BODY | {"compression": "application/x-gzip"}

    client.ask(seen, request, RESCHEDULED, zlib.compress(b'{"note": "packed"}'))

    assert [row.text for row in overdue(site, seen)] == ["packed"]


@pytest.mark.parametrize(("hopeless", "attempts"), [(False, 4), (True, 1)])
def test_a_failed_message_is_copied_to_the_error_queue(site, client, hopeless, attempts):
    message_id = site.sagas.send(Broken(text="x", hopeless=hopeless), headers={"tenant": "a"})

    headers, body = in_error_queue(site, client, "celery_sagas.message_id", message_id)

    entry = site.sagas.failed.get(message_id)
    assert (entry.attempts, entry.body) == (attempts, body)
    assert headers["tenant"] == "a"
    assert headers["celery_sagas.endpoint"] == site.endpoint
    assert "broke on x" in headers["celery_sagas.error"]
