"""Checking and addressing what a caller or a handler sends, and turning it into effects."""

from collections.abc import Callable, Mapping, Sequence

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.failures import Kind
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_endpoint, check_headers, check_name, check_size
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.scopes import Headers, ReplyTo, Signature
from celery_sagas.api.times import When
from celery_sagas.core import lanes
from celery_sagas.core.effects import Effect, Post, Publish, Sent
from celery_sagas.core.ports import Setup
from celery_sagas.core.rows import MessageRow, OutboxRow


class Sender:
    def __init__(
        self,
        setup: Setup,
        add: Callable[[Effect], None],
        cause: Mapping[str, str] | None = None,
        origin: ReplyTo | None = None,
    ) -> None:
        """``cause`` holds the headers of the message being handled, and is None outside one."""
        self._setup = setup
        self._settings = setup.settings
        self._here = setup.settings.endpoint
        self._add = add
        self._cause = cause
        self._origin = origin or {}

    def headers(self, given: Headers) -> dict[str, str]:
        """The given headers, and those that pass from message to message."""
        cause = self._cause or {}
        headers = {name: cause[name] for name in self._settings.propagate_headers if name in cause}
        for stamp in self._setup.registry.header_stamps:
            stamp(headers)
        return headers if given is None else check_headers(headers | check_headers(given))

    def send(
        self,
        message: Message,
        to: str | None,
        due: When | None,
        headers: Headers,
        message_id: str | None = None,
        expires: When | None = None,
    ) -> str:
        return self.send_many([message], to, due, headers, [message_id], expires)[0]

    def send_many(
        self,
        messages: Sequence[Message],
        to: str | None,
        due: When | None,
        headers: Headers,
        ids: Sequence[str | None],
        expires: When | None = None,
    ) -> list[str]:
        """They are all checked before any is added."""
        checked = []
        for message, given in zip(messages, ids, strict=True):
            names, body = self.encode(message)
            routes = self._settings.endpoints_for(names) if to is None else (check_endpoint(to),)
            if len(routes) > 1:
                raise InvalidArgument(
                    f"sagas_routes lists {len(routes)} endpoints for {names[0]}, but send has one "
                    "destination. Use publish, or choose one with to=."
                )
            checked.append(self._sent(names, body, headers, routes or (self._here,), given))
        return [
            self._post(sent, "message", message, due, expires, once=given is not None)
            for sent, message, given in zip(checked, messages, ids, strict=True)
        ]

    def publish(
        self,
        message: Message,
        due: When | None,
        headers: Headers,
        message_id: str | None = None,
        expires: When | None = None,
    ) -> str:
        names, body = self.encode(message)
        endpoints, kind = self._audience(names, bool(self._setup.registry.receivers(type(message))))
        sent = self._sent(names, body, headers, endpoints, message_id)
        return self._post(sent, kind, message, due, expires, once=message_id is not None)

    def publish_encoded(
        self, names: tuple[str, ...], body: bytes, wanted_here: bool, headers: Headers
    ) -> None:
        endpoints, kind = self._audience(names, wanted_here)
        self._post(self._sent(names, body, headers, endpoints, None), kind)

    def reply(
        self, message: Message, to: ReplyTo | None, due: When | None, headers: Headers
    ) -> str:
        names, body = self.encode(message)
        if to is None:
            raise InvalidArgument(
                f"{names[0]} cannot be sent as a reply: the sender has no endpoint to receive "
                "one. Use send or publish."
            )
        sent = self._sent(names, body, headers, (to.get("endpoint", self._here),), None)
        saga = {name: value for name, value in to.items() if name != "endpoint"}
        return self._post(sent, "reply" if saga else "message", due=due, saga=saga)

    def enqueue(self, signature: Signature, due: When | None = None, key: str | None = None) -> str:
        if key is not None:
            check_name("A schedule's key", key)
        return self.post_task(self.capture(signature), self.headers(None), due=due, key=key)

    def capture(self, signature: Signature, *, called: bool = False) -> bytes:
        captured = self._setup.tasks.capture(signature, called=called)
        check_size("The task's signature", len(captured), self._settings.max_bytes)
        return captured

    def post_task(
        self,
        captured: bytes,
        headers: dict[str, str],
        *,
        due: When | None = None,
        key: str | None = None,
        report_to: ReplyTo | None = None,
        argument: bytes | None = None,
    ) -> str:
        task = self._setup.tasks.prepare(captured, headers, report_to, argument)
        if due is not None and task.due is not None:
            raise InvalidArgument(
                f"{task.name} has a countdown or eta, and at= or delay= was given too. Keep one."
            )
        meta = {"report_to": report_to} if report_to else {}
        row = OutboxRow(task.id, "task", task.name, None, task.body, headers, meta, key)
        self._add(Publish(row, task.due if due is None else due))
        return task.id

    def encode(self, message: Message) -> tuple[tuple[str, ...], bytes]:
        check_message(message)
        return message.__stored_names__, codec.dump(message, self._settings.max_bytes)

    def _audience(self, names: tuple[str, ...], wanted_here: bool) -> tuple[tuple[str, ...], Kind]:
        endpoints = self._settings.endpoints_for(names)
        wanted_here = wanted_here or self._here in endpoints
        # A web process may not have imported the receivers, so only a worker can rule them out.
        if wanted_here or self._cause is None:
            endpoints = tuple(dict.fromkeys((self._here, *endpoints)))
        return endpoints, "message" if wanted_here else "event"

    def _sent(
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
        message: Message | None = None,
        due: When | None = None,
        expires: When | None = None,
        *,
        once: bool = False,
        saga: ReplyTo | None = None,
    ) -> str:
        message_id, name, body, headers = sent.message_id, sent.type, sent.body, sent.headers
        for endpoint in sent.endpoints:
            if endpoint == self._here:
                meta = {"reply_to": self._origin} if self._origin else {}
                row = MessageRow(message_id, kind, name, body, headers, meta, **saga or {})
                row.routed = bool(saga)
                # A delayed message may outlive this routing.
                if message is not None and due is None:
                    row.lane, row.key_hash = lanes.hint(self._setup.registry, message, headers)
                self._add(Post(row, due, expires, once))
            else:
                meta = {"reply_to": {"endpoint": self._here, **self._origin}, "saga": saga or {}}
                envelope = OutboxRow(message_id, "envelope", name, endpoint, body, headers, meta)
                self._add(Publish(envelope, due, expires))
        self._add(sent)
        return message_id
