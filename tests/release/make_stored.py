"""Write stored/<revision>.json: this version's rows of every kind, and queued messages."""

import json
import tempfile
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import sqlalchemy as sa
from celery import Celery, signature

from celery_sagas import Client, Sagas
from celery_sagas.api.ids import new_id
from celery_sagas.broker import unreadable
from celery_sagas.broker.requests import parse_request, request_headers
from celery_sagas.core.rows import Kind
from celery_sagas.engine import inbox, relay
from celery_sagas.engine.requests import request_row
from celery_sagas.store.schema import REVISION
from celery_sagas.store.tables import metadata
from tests.release import stored_app
from tests.release.stored_app import WAITS, Begin, Note

ENDPOINT = "stored_endpoint"
QUEUES = [ENDPOINT + suffix for suffix in ("", ".tasks", ".SagaTimeouts", ".reports")]
NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)


def take(app, queue):
    with app.connection_for_read() as connection:
        return list(iter(lambda: connection.default_channel.basic_get(queue, no_ack=True), None))


def request(sagas, key, change):
    [timeout] = sagas.timeouts.list(key=key)
    return request_headers(
        operation_id=new_id(),
        saga_type="Case",
        saga_id=timeout.saga_id,
        timeout_id=timeout.id,
        expected_version=1,
        change=change,
        due_at=NOW,
        content_type="application/json",
    )


def start_sagas(app, sagas):
    """Returns the tasks that are still queued."""
    calling = ["calls", "answered", "refused", "aborts", "parked"]
    for name in [*WAITS, *calling, "asks", "completed", "notes"]:
        sagas.send(Begin(name=name), message_id=f"begin-{name}")
    for name, text in [("notes", "retrying"), ("notes", "failed"), ("early", "held")]:
        sagas.send(Note(name=name, text=text), headers={"tenant": "north"})
    while sagas._parts.pump.step():
        pass
    tasks = {message.payload[0][0]: message for message in take(app, f"{ENDPOINT}.tasks")}
    callback = {name: message.payload[2]["callbacks"][0] for name, message in tasks.items()}
    address = {name: each["kwargs"]["address"] for name, each in callback.items()}
    app.signature(callback["answered"]).apply_async(("answered",))
    app.signature(tasks["refused"].payload[2]["errbacks"][0]).apply_async((new_id(),))
    inbox.accept_failure(sagas._parts.runtime, address["parked"], new_id(), "Not yet.")
    inbox.accept_success(sagas._parts.runtime, address["aborts"], new_id(), "aborts", '"aborts"')
    while sagas._parts.pump.step():
        pass
    return [(f"{ENDPOINT}.tasks", tasks["calls"])]


def leave_unfinished(app, sagas):
    runtime = sagas._parts.runtime
    sagas.enqueue(signature("note", ["outgoing"]))
    publish, runtime.publisher.publish = runtime.publisher.publish, lambda row: 1 / 0
    for seconds in (0, 1, 12):
        runtime.clock = lambda seconds=seconds: NOW + timedelta(seconds=seconds)
        relay.publish_due(runtime)
    runtime.publisher.publish = publish
    sagas.timeouts.reschedule(sagas.timeouts.list(key="waiting")[0], delay=7200, actor="ops")
    sagas.schedule(signature("note", ["scheduled"]), delay=3600, key="later")
    sagas.send(Note(name="notes", text="ready"))
    sagas.send(Note(name="notes", text="delayed"), delay=3600)
    sagas.send(Note(name="notes", text="elsewhere"), to=f"{ENDPOINT}.errors")
    sagas.publish(stored_app.Due())
    unreadable.keep(runtime, "Envelope", "It cannot be decoded.", b"\xff\x00", {}, "garbage")
    headers = request(sagas, "cancelled", "Cancel")
    row = request_row(*parse_request(headers, b"", None, 99), headers)
    row.key, row.ordered_at, row.available_at = "cancelled", NOW, NOW
    runtime.transact(lambda store: store.messages.add([row]))
    with Client(app) as client:
        client.send(Note(name="notes", text="envelope"), to=ENDPOINT)
    with app.producer_or_acquire() as producer:
        producer.publish(
            b'{"text": "moved"}',
            exchange="",
            routing_key=f"{ENDPOINT}.SagaTimeouts",
            headers=request(sagas, "moved", "Reschedule"),
        )


def plain(value):
    if isinstance(value, bytes):
        return {"bytes": value.decode("latin-1")}
    return {"time": value.isoformat()}


def main(folder):
    app = Celery(ENDPOINT, broker="memory://")
    app.conf.update(
        task_default_queue=f"{ENDPOINT}.tasks",
        sagas_database_url=f"sqlite:///{folder}/stored.sqlite3",
        sagas_report_timeouts=True,
        sagas_report_queue=f"{ENDPOINT}.reports",
        sagas_retry_delays=[10],
        sagas_early_wait=100 * stored_app.YEAR,
    )
    sagas = Sagas(app)
    stored_app.register(sagas, app)
    stored_app.broken = True
    sagas.migrate()
    sagas._parts.runtime.clock = lambda: NOW
    queued = start_sagas(app, sagas)
    leave_unfinished(app, sagas)
    sagas.close()
    queued += [(queue, message) for queue in QUEUES for message in take(app, queue)]
    with sagas._parts.runtime.database.engine.connect() as connection:
        rows = {
            name: [dict(row) for row in connection.execute(sa.select(table)).mappings()]
            for name, table in metadata.tables.items()
        }
    assert all(rows.values())
    assert {row["kind"] for row in rows["celery_sagas_messages"]} == set(get_args(Kind))
    messages = [
        {
            "queue": queue,
            "headers": {
                **message.headers,
                **({"origin": "a"} if "origin" in message.headers else {}),
            },
            "content_type": message.content_type,
            "content_encoding": message.content_encoding,
            "body": message.body,
        }
        for queue, message in queued
    ]
    text = json.dumps({"rows": rows, "queued": messages}, default=plain, indent=1)
    # Tracebacks name this checkout's folder.
    text = text.replace(f"{Path(__file__).parents[2]}/", "")
    target = Path(__file__).with_name("stored") / f"{REVISION}.json"
    with target.open("x", encoding="utf-8") as file:
        file.write(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, patch("socket.gethostname", lambda: "host"):
        main(temporary)
