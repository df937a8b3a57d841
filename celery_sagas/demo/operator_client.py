"""An operator's tool. It knows nothing of the database: only reports and requests on the broker."""

import json
import uuid
from datetime import datetime
from typing import Any

from kombu import Connection, Producer, Queue

Report = dict[str, Any]

_PREFIX = "NServiceBus.SagaTimeoutManagement."


class Operator:
    def __init__(self, connection: Connection, report_queue: str) -> None:
        self._channel = connection.default_channel
        self._queue = Queue(report_queue, channel=self._channel)
        self._queue.declare()
        self._reports: list[Report] = []

    def find(self, **fields: object) -> Report | None:
        """The first report so far with these fields. ``Report`` holds its kind."""
        while message := self._queue.get(no_ack=True):
            kind = message.headers["NServiceBus.EnclosedMessageTypes"].removeprefix("NServiceBus.")
            self._reports.append({"Report": kind, **json.loads(message.body)})
        return next((r for r in self._reports if fields.items() <= r.items()), None)

    def reschedule(self, seen: Report, due: datetime) -> str:
        """Ask to move the timeout as ``seen`` describes it, and return the operation's id."""
        operation = str(uuid.uuid4())
        fields = {
            **{name: seen[name] for name in ("SagaType", "SagaId", "TimeoutId")},
            "OperationId": operation,
            "ExpectedVersion": seen["Version"],
            "Change": "Reschedule",
            "DueTime": due.isoformat(),
        }
        Producer(self._channel).publish(
            b"",
            routing_key=seen["ManagementAddress"],
            headers={_PREFIX + name: value for name, value in fields.items()},
            content_type="application/octet-stream",
            content_encoding="binary",
        )
        return operation
