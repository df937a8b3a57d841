from datetime import datetime, timezone

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from celery_sagas.admin.monitor.reports import MAX_REPORT_BYTES, UnreadableReport, read_report
from tests.monitor.reporting import SAGA, TIMEOUT, rejected, requested

HEADERS, BODY = requested()
TYPE = "NServiceBus.EnclosedMessageTypes"


def test_a_report_as_dotnet_writes_it_reads_the_same():
    _, body = requested(
        SagaId=SAGA.upper(),
        TimeoutId=TIMEOUT.upper(),
        ChangedAt="2031-03-04T11:00:00.0000000+01:00",
        AddedInALaterVersion={"any": "thing"},
    )
    headers = {TYPE: b"NServiceBus.SagaTimeoutRequested, NServiceBus.Core, Version=10.0;IMessage"}

    assert read_report(headers, b"\xef\xbb\xbf" + body) == read_report(HEADERS, BODY)


def test_the_latest_time_that_dotnet_has_is_read():
    report = read_report(*requested(DueTime="9999-12-31T23:59:59.9999999+00:00"))

    assert report.due_at == datetime.max.replace(tzinfo=timezone.utc)


def test_a_rejection_may_name_no_timeout_and_no_key():
    report = read_report(
        *rejected("TimeoutNotFound", TimeoutId=None, CorrelationPropertyValue=None)
    )

    assert (report.timeout_id, report.key, report.reason) == (None, None, "TimeoutNotFound")


@pytest.mark.parametrize(
    ("delivery", "cause"),
    [
        (({}, BODY), f"{TYPE} is missing"),
        (({TYPE: "ServiceControl.Heartbeat"}, BODY), "'ServiceControl.Heartbeat' is not a timeout"),
        ((HEADERS, b""), "not JSON"),
        ((HEADERS, b"\xff\xfe\xfd"), "not JSON"),
        ((HEADERS, b"[" * 100_000), "not JSON"),
        ((HEADERS, b"[]"), "not an object"),
        ((HEADERS, b" " * MAX_REPORT_BYTES + BODY), "the limit is 6,291,456"),
        (requested(TimeoutId=None, SagaId=None), "lacks SagaId, TimeoutId"),
        (requested(Version="1"), "Version"),
        (requested(Version=True), "Version"),
        (requested(Version=2**31), "Version"),
        (requested(DueTime="2031-03-04T10:00:00"), "DueTime .* UTC offset"),
        (requested(DueTime="1930384800"), "DueTime .* ISO 8601"),
        (requested(DueTime="9999-12-31T23:59:59-05:00"), "DueTime"),
        (requested(Payload="not base64!"), "Payload"),
        (requested(EndpointName="e" * 256), "EndpointName .* 255"),
        (requested(ManagementAddress=""), "ManagementAddress"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_report_names_its_cause(delivery, cause):
    with pytest.raises(UnreadableReport, match=cause):
        read_report(*delivery)


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(st.integers(0, len(BODY)), st.integers(0, 8), st.binary(max_size=8))
def test_damaged_bytes_are_read_or_refused_and_never_crash(start, length, patch):
    try:
        report = read_report(HEADERS, BODY[:start] + patch + BODY[start + length :])
    except UnreadableReport as error:
        assert str(error).endswith(".")
    else:
        assert report.kind == "requested"
