"""``Client``: sending to endpoints from a service that has a broker and no database."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime

from celery import Celery

from celery_sagas.api import codec, times
from celery_sagas.api.errors import ConfigurationError, InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import check_endpoint, check_headers, check_name
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.settings import Settings, read_settings
from celery_sagas.broker import context
from celery_sagas.broker.config import values_of
from celery_sagas.broker.publisher import BrokerPublisher
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.rows import OutboxRow


class Client:
    """Sends messages to sagas from a program that has the broker but not the sagas' database.

    It publishes straight to the broker, and waits for the broker to confirm. If the broker does
    not, it raises ``BrokerUnavailable`` within seconds.

    ``broker`` is a URL, or a Celery app whose broker, ``sagas_routes`` and ``sagas_max_bytes`` are
    used. One client may be shared by threads, made before a fork, and used in a ``with`` block. A
    client cannot join a transaction, delay a message or receive a reply.
    """

    def __init__(
        self, broker: object, *, routes: Mapping[str, str | Sequence[str]] | None = None
    ) -> None:
        if isinstance(broker, str) and broker.strip():
            self._app = Celery(broker=broker.strip(), set_as_current=False, fixups=[])
            # Unlike broker_url, this one is not outranked by the variable CELERY_BROKER_URL.
            self._app.conf.broker_write_url = broker.strip()
        elif isinstance(broker, Celery):
            self._app = broker
        else:
            raise ConfigurationError(
                'Client needs a Celery app or a broker URL, such as "redis://localhost".'
            )
        self._given = {"sagas_endpoint": "client", **({"sagas_routes": routes} if routes else {})}
        self._settings: Settings | None = None
        self._publisher = BrokerPublisher(self._app, "")

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def send(
        self,
        message: Message,
        *,
        to: str | None = None,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Send a message to the endpoint ``to``, or else to its one route, and return its id.

        After ``BrokerUnavailable``, the message may or may not have arrived. Send it again with the
        same ``message_id``, and it is handled once.
        """
        check_message(message)
        endpoints = self._routes(message) if to is None else (check_endpoint(to),)
        if len(endpoints) != 1:
            raise InvalidArgument(
                f"The routes list {len(endpoints)} endpoints for {message.__stored_names__[0]}, "
                "but send needs one destination. Name it with to=, or use publish."
            )
        return self._post(message, endpoints, message_id, headers, times.expiry(expires))

    def publish(
        self,
        message: Message,
        *,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Send an event to every endpoint in its route, if it has any, and return its id."""
        check_message(message)
        return self._post(
            message, self._routes(message), message_id, headers, times.expiry(expires)
        )

    def close(self) -> None:
        """Close the connection. Later use opens it again."""
        self._publisher.close()

    def _read_settings(self) -> Settings:
        if self._settings is None:
            self._settings = read_settings(values_of(self._app) | self._given, None)
        return self._settings

    def _routes(self, message: Message) -> tuple[str, ...]:
        return self._read_settings().endpoints_for(message.__stored_names__)

    def _post(
        self,
        message: Message,
        endpoints: Sequence[str],
        message_id: str | None,
        headers: Mapping[str, str] | None,
        expires: times.When | None,
    ) -> str:
        message_id = new_id() if message_id is None else check_name("message_id", message_id)
        name = message.__stored_names__[0]
        checked = check_headers(context.here(self._app) | check_headers(headers or {}))
        body = codec.dump(message, self._read_settings().max_bytes)
        end = None if expires is None else times.resolve(expires, times.utc_now())
        meta = TaskMeta(expires=end)
        for endpoint in endpoints:
            row = OutboxRow(message_id, "envelope", name, endpoint, body, checked, meta)
            self._publisher.publish_now(row)
        return message_id
