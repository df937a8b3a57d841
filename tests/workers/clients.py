"""Management clients written from docs/protocol.md. They import nothing of celery_sagas."""

import json
import uuid
from contextlib import closing
from urllib.parse import urlsplit

import amqp
import kombu

PREFIX = "NServiceBus.SagaTimeoutManagement."
JSON_BODY = {"NServiceBus.ContentType": "application/json"}


def connect(site):
    return closing((AmqpClient if site.broker_url.startswith("amqp") else RedisClient)(site))


def change(seen, due=None, **fields):
    """Headers that move the timeout of report `seen` to `due`, or with no `due` cancel it."""
    values = {
        "OperationId": str(uuid.uuid4()),
        **{name: seen[name] for name in ("SagaType", "SagaId", "TimeoutId")},
        "ExpectedVersion": str(seen["Version"]),
        "Change": "Reschedule" if due else "Cancel",
        "DueTime": due and due.strftime("%Y-%m-%d %H:%M:%S:%f Z"),
        **fields,
    }
    return {PREFIX + name: value for name, value in values.items() if value is not None}


def operation(headers):
    return headers[PREFIX + "OperationId"]


class Client:
    def __init__(self, site):
        self.site = site
        self._received = {}

    def received(self, suffix):
        """Headers and body of everything that has reached `<endpoint>.<suffix>`."""
        messages = self._received.setdefault(suffix, [])
        while message := self.get(f"{self.site.endpoint}.{suffix}"):
            body = message.body
            messages.append((message.headers, body.encode() if isinstance(body, str) else body))
        return messages

    def reports(self, kind=None, **fields):
        """Matching reports. One that arrived twice under its id counts once."""
        found = {
            headers["NServiceBus.MessageId"]: json.loads(body)
            for headers, body in self.received("reports")
            if kind is None or headers["NServiceBus.EnclosedMessageTypes"] == f"NServiceBus.{kind}"
        }
        return [report for report in found.values() if fields.items() <= report.items()]

    def report(self, kind, **fields):
        return self.site.wait_until(lambda: self.reports(kind, **fields), f"{kind} {fields}")[0]

    def ask(self, seen, headers, expected, body=b""):
        """Send a request, and wait for the report that answers it."""
        self.publish(seen["ManagementAddress"], headers, body)
        return self.report(expected, OperationId=operation(headers).lower())

    def close(self):
        self.connection.close()


class AmqpClient(Client):
    def __init__(self, site):
        super().__init__(site)
        url = urlsplit(site.broker_url)
        self.connection = amqp.Connection(
            f"{url.hostname}:{url.port or 5672}",
            url.username or "guest",
            url.password or "guest",
            virtual_host=url.path[1:] or "/",
            confirm_publish=True,
        )
        self.connection.connect()
        self.channel = self.connection.channel()

    def publish(self, queue, headers, body=b"", **properties):
        message = amqp.Message(body, application_headers=headers, delivery_mode=2, **properties)
        self.channel.basic_publish(message, routing_key=queue)

    def get(self, queue):
        try:
            return self.channel.basic_get(queue, no_ack=True)
        except amqp.NotFound:  # The endpoint declares a queue when it first sends to it.
            self.channel = self.connection.channel()
            return None


class RedisClient(Client):
    """Redis has no headers of its own, so this one speaks through Kombu."""

    def __init__(self, site):
        super().__init__(site)
        self.connection = kombu.Connection(
            site.broker_url, transport_options=site.settings["broker_transport_options"]
        )
        self.channel = self.connection.default_channel

    def publish(self, queue, headers, body=b"", content_type="application/octet-stream"):
        kombu.Producer(self.channel).publish(
            body, queue, headers=headers, content_type=content_type, content_encoding="binary"
        )

    def get(self, queue):
        return self.channel.basic_get(queue, no_ack=True)
