"""Checking, addressing and routing what a caller or a handler sends."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.context import Signature
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_endpoint, check_headers, check_name, check_size
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.times import When
from celery_sagas.core.rows import Kind, MessageRow, OutboxRow, SagaRow
from celery_sagas.engine.mail import Mail, Sent
from celery_sagas.engine.runtime import Runtime

Headers = Mapping[str, str] | None
# Where a reply goes: "endpoint" (absent for this one), and "saga_type", "key" and "saga_id".
Address = dict[str, Any]


def address_of(saga: SagaRow) -> Address:
    return {"saga_type": saga.saga_type, "key": saga.key, "saga_id": saga.id}


class Sender:
    def __init__(
        self,
        runtime: Runtime,
        mail: Mail,
        *,
        cause: Mapping[str, str] | None = None,
        saga: SagaRow | None = None,
    ) -> None:
        """``cause`` holds the headers of the message being handled, and is None outside one."""
        self._runtime = runtime
        self._settings = runtime.settings
        self._mail = mail
        self._cause = cause
        self._origin = address_of(saga) if saga else {}

    def headers(self, given: Headers) -> dict[str, str]:
        """The given headers, and those that pass from message to message."""
        cause = self._cause or {}
        headers = {name: cause[name] for name in self._settings.propagate_headers if name in cause}
        for stamp in self._runtime.registry.header_stamps:
            stamp(headers)
        return headers if given is None else check_headers(headers | check_headers(given))

    def send(
        self,
        message: Message,
        to: str | None,
        due: When | None,
        headers: Headers,
        message_id: str | None = None,
    ) -> str:
        sent = self._addressed(message, to, headers, message_id)
        return self._post(sent, "message", due, once=message_id is not None)

    def send_many(
        self,
        messages: Sequence[Message],
        to: str | None,
        due: When | None,
        headers: Headers,
        ids: Sequence[str | None],
    ) -> list[str]:
        checked = [
            (self._addressed(message, to, headers, given), given is not None)
            for message, given in zip(messages, ids, strict=True)
        ]
        return [self._post(sent, "message", due, once=once) for sent, once in checked]

    def publish(
        self, message: Message, due: When | None, headers: Headers, message_id: str | None = None
    ) -> str:
        names, body = self.encode(message)
        wanted = bool(self._runtime.registry.receivers(type(message)))
        return self.publish_encoded(names, body, wanted, due, headers, message_id)

    def publish_encoded(
        self,
        names: tuple[str, ...],
        body: bytes,
        wanted_here: bool,
        due: When | None = None,
        headers: Headers = None,
        message_id: str | None = None,
    ) -> str:
        endpoints = self._settings.endpoints_for(names)
        wanted_here = wanted_here or self._here in endpoints
        # A web process may not have imported the receivers, so only a worker can rule them out.
        if wanted_here or self._cause is None:
            endpoints = tuple(dict.fromkeys((self._here, *endpoints)))
        sent = self._record(names, body, headers, endpoints, message_id)
        kind: Kind = "message" if wanted_here else "event"
        return self._post(sent, kind, due, once=message_id is not None)

    def reply(
        self, message: Message, address: Address | None, due: When | None, headers: Headers
    ) -> str:
        names, body = self.encode(message)
        if address is None:
            raise InvalidArgument(
                f"{names[0]} cannot be sent as a reply: the sender has no endpoint to receive "
                "one. Use send or publish."
            )
        sent = self._record(names, body, headers, (address.get("endpoint", self._here),), None)
        saga = {name: value for name, value in address.items() if name != "endpoint"}
        return self._post(sent, "reply" if saga else "message", due, saga=saga)

    def enqueue(self, signature: Signature, due: When | None = None, key: str | None = None) -> str:
        if key is not None:
            check_name("A schedule's key", key)
        return self.post_task(self.capture(signature), self.headers(None), due=due, key=key)

    def capture(self, signature: Signature, *, called: bool = False) -> bytes:
        captured = self._runtime.tasks.capture(signature, called=called)
        check_size("The task's signature", len(captured), self._settings.max_bytes)
        return captured

    def post_task(
        self,
        captured: bytes,
        headers: dict[str, str],
        *,
        due: When | None = None,
        key: str | None = None,
        report_to: Address | None = None,
        argument: bytes | None = None,
    ) -> str:
        task = self._runtime.tasks.prepare(captured, headers, report_to, argument)
        if due is not None and task.due is not None:
            raise InvalidArgument(
                f"{task.name} has a countdown or eta, and at= or delay= was given too. Keep one."
            )
        meta = {"report_to": report_to} if report_to else {}
        row = OutboxRow(task.id, "task", task.name, None, task.body, headers, meta, key)
        self._mail.add_outgoing(row, task.due if due is None else due)
        return task.id

    def encode(self, message: Message) -> tuple[tuple[str, ...], bytes]:
        check_message(message)
        return message.__stored_names__, codec.capture(message, self._settings.max_bytes)[0]

    @property
    def _here(self) -> str:
        return self._settings.endpoint

    def _addressed(
        self, message: Message, to: str | None, headers: Headers, message_id: str | None
    ) -> Sent:
        names, body = self.encode(message)
        endpoints = self._settings.endpoints_for(names) if to is None else (check_endpoint(to),)
        if len(endpoints) > 1:
            raise InvalidArgument(
                f"sagas_routes lists {len(endpoints)} endpoints for {names[0]}, but send has one "
                "destination. Use publish, or choose one with to=."
            )
        return self._record(names, body, headers, endpoints or (self._here,), message_id)

    def _record(
        self,
        names: tuple[str, ...],
        body: bytes,
        headers: Headers,
        endpoints: tuple[str, ...],
        message_id: str | None,
    ) -> Sent:
        message_id = new_id() if message_id is None else check_name("message_id", message_id)
        return Sent(message_id, names[0], body, self.headers(headers), endpoints)

    def _post(
        self,
        sent: Sent,
        kind: Kind,
        due: When | None,
        *,
        once: bool = False,
        saga: Address | None = None,
    ) -> str:
        message_id, name, body, headers, endpoints = sent
        for endpoint in endpoints:
            if endpoint == self._here:
                meta = {"reply_to": self._origin} if self._origin else {}
                row = MessageRow(message_id, kind, name, body, headers, meta, **saga or {})
                row.routed = bool(saga)
                (self._mail.add_once if once else self._mail.add)(row, due)
            else:
                meta = {"reply_to": {"endpoint": self._here, **self._origin}, "saga": saga or {}}
                envelope = OutboxRow(message_id, "envelope", name, endpoint, body, headers, meta)
                self._mail.add_outgoing(envelope, due)
        self._mail.sent.append(sent)
        return message_id
