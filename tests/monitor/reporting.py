"""Reports as an endpoint writes them, and a monitor that is fed by hand."""

import base64
import html
import json
import re
import uuid
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa

from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.ingestion import ingest

NOW = datetime(2031, 3, 4, 10, 0, tzinfo=timezone.utc)
SAGA = "5a9a0000-0000-4000-8000-00000000000a"
TIMEOUT = "71de0000-0000-4000-8000-00000000000b"


def report(name, **fields):
    """Headers and body. A time may be a timedelta from NOW, and a payload bytes."""
    document = {
        "EndpointName": "billing",
        "SagaType": "OverdueInvoice",
        "SagaId": SAGA,
        "CorrelationPropertyValue": "A-1",
        "ChangedAt": NOW,
        "Host": "web-1",
        "HostId": "0" * 32,
        "ManagementAddress": "billing.SagaTimeouts",
        **fields,
    }
    headers = {
        "NServiceBus.EnclosedMessageTypes": f"NServiceBus.{name}",
        "NServiceBus.ContentType": "application/json",
        "NServiceBus.MessageId": str(uuid.uuid4()),
    }
    return headers, json.dumps(document, default=_plain).encode()


def _plain(value):
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return (NOW + value if isinstance(value, timedelta) else value).isoformat()


def _about_timeout(name, version, **fields):
    timeout = {"TimeoutId": TIMEOUT, "TimeoutType": "CheckPayment", "Version": version}
    return report(name, **{**timeout, **fields})


def _schedule(name, version, **fields):
    schedule = {
        "DueTime": timedelta(days=version),
        "Payload": b'{"reminders":%d}' % version,
        "PayloadContentType": "application/json",
    }
    return _about_timeout(name, version, **{**schedule, **fields})


def requested(**fields):
    return _schedule("SagaTimeoutRequested", 1, **fields)


def rescheduled(version, **fields):
    return _schedule("SagaTimeoutRescheduled", version, **fields)


def triggered(version, **fields):
    return _about_timeout("SagaTimeoutTriggered", version, **fields)


def cancelled(version, **fields):
    return _about_timeout("SagaTimeoutCanceled", version, **fields)


def rejected(reason="VersionMismatch", **fields):
    refusal = {"TimeoutId": TIMEOUT, "RequestedChange": "Cancel", "Reason": reason}
    return report("SagaTimeoutChangeRejected", **{**refusal, **fields})


def completed(**fields):
    return report("SagaCompleted", **fields)


def feed(store, *deliveries):
    with store.writing() as connection:
        ingest(connection, store.now(), deliveries)


def dump(store, *which):
    """Every row of the tables, by default all."""
    return {
        table.name: store.rows(sa.select(table).order_by(*table.primary_key))
        for table in which or tables.metadata.sorted_tables
    }


def wipe(store):
    with store.writing() as connection:
        for table in tables.metadata.sorted_tables:
            connection.execute(table.delete())


def text_of(client, path):
    answer = client.get(path, follow_redirects=True)
    assert answer.status_code == 200, answer.text
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", answer.text)).split())
