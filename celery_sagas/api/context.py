"""What a handler can see and do besides changing its saga's fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import Timeout
from celery_sagas.api.times import Delay

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from celery_sagas.engine.handling import Handling

# A Celery signature, which is a dict. Naming its class would make users' code need Celery stubs.
Signature = Mapping[str, Any]


class Context:
    """Given to each handler. What is done through it commits with the message, or not at all."""

    __slots__ = ("_handling",)

    def __init__(self, handling: Handling) -> None:
        self._handling = handling

    @property
    def now(self) -> datetime:
        """The database's time when this transaction began, in UTC."""
        return self._handling.unit.now

    @property
    def message_id(self) -> str:
        return self._handling.row.message_id

    @property
    def headers(self) -> Mapping[str, str]:
        return self._handling.headers

    @property
    def saga_id(self) -> str | None:
        """The id of the saga instance, or None outside a saga's handler."""
        instance = self._handling.instance
        return instance.row.id if instance else None

    @property
    def is_new(self) -> bool:
        """Whether this message started the saga."""
        return self._handling.is_new

    @property
    def timeout(self) -> Timeout | None:
        """The timeout that is firing."""
        return self._handling.timeout

    @property
    def session(self) -> Session:
        """A SQLAlchemy session in this message's transaction. It cannot be committed."""
        return self._handling.session()

    def send(
        self,
        message: Message,
        *,
        to: str | None = None,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Send to ``to``, else where ``sagas_routes`` says, else here. Returns the message id."""
        return self._handling.sender().send(message, to, times.when(at, delay), headers)

    def publish(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Send to this endpoint's receivers and to every endpoint in ``sagas_routes``."""
        return self._handling.sender().publish(message, times.when(at, delay), headers)

    def reply(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Answer the saga or endpoint that sent the message being handled."""
        address = self._handling.reply_address()
        return self._handling.sender().reply(message, address, times.when(at, delay), headers)

    def reply_to_originator(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Answer whoever sent the message that started this saga."""
        address = self._handling.saga("reply_to_originator").row.meta.get("originator", {})
        return self._handling.sender().reply(message, address, times.when(at, delay), headers)

    def request_timeout(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        name: str | None = None,
    ) -> Timeout:
        """Have ``message`` given to this saga later. A pending ``name`` is rescheduled."""
        timeouts = self._handling.saga("request_timeout").timeouts
        due = times.when(at, delay)
        if due is None:
            raise InvalidArgument("request_timeout needs to know when: give at= or delay=.")
        return timeouts.request(message, due, name, self._handling.sender().headers(None))

    def find_timeouts(self, cls: type[Message] | None = None) -> list[Timeout]:
        """This saga's pending timeouts, soonest first, with this handler's own changes."""
        return self._handling.saga("find_timeouts").timeouts.find(cls)

    def reschedule_timeout(
        self,
        timeout: Timeout | str | None = None,
        *,
        name: str | None = None,
        at: datetime | None = None,
        delay: Delay | None = None,
        message: Message | None = None,
    ) -> Timeout | None:
        """Move a timeout, replace its payload, or both. Returns None if it is gone."""
        timeouts = self._handling.saga("reschedule_timeout").timeouts
        return timeouts.reschedule(timeout, name, times.when(at, delay), message)

    def cancel_timeout(
        self, timeout: Timeout | str | None = None, *, name: str | None = None
    ) -> bool:
        """Returns whether the timeout was pending."""
        return self._handling.saga("cancel_timeout").timeouts.cancel(timeout, name)

    def enqueue(self, signature: Signature) -> str:
        """Publish a Celery task after commit. Returns the task id."""
        return self._handling.sender().enqueue(signature)

    def call(
        self,
        signature: Signature,
        *,
        on_success: str | Callable[..., None] | None = None,
        on_failure: str | Callable[..., None] | None = None,
        undo: Signature | None = None,
        timeout: Delay | None = None,
    ) -> str:
        """Run a Celery task and bring its outcome to the named methods. Returns the task id.

        If the saga aborts after the task succeeded, ``undo`` runs with the task's result.
        """
        limit = None if timeout is None else times.duration(timeout, "timeout")
        return self._handling.calls("call").start(signature, on_success, on_failure, undo, limit)

    def complete(self) -> None:
        """End the saga when this handler returns, erasing its state and its timeouts."""
        self._handling.end("complete", None)

    def abort(self, then: Message | None = None) -> None:
        """Undo the saga's calls, newest first; then publish ``then`` and end the saga."""
        self._handling.end("abort", then)
