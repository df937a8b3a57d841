"""What a handler can see and do besides changing its saga's fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING

from celery_sagas.api import times
from celery_sagas.api.calls import CallOptions, IfUnknown, RetryPolicy
from celery_sagas.api.cron import Cron, Crontab
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message
from celery_sagas.api.scopes import Scope
from celery_sagas.api.scopes import Signature as Signature
from celery_sagas.api.timeouts import Timeout
from celery_sagas.api.times import Delay
from celery_sagas.api.unique import Unique

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


class Context:
    """Given to each handler. What is done through it commits with the message, or not at all."""

    __slots__ = ("_attempt",)

    def __init__(self, handling: Scope) -> None:
        self._attempt = handling

    @property
    def now(self) -> datetime:
        """The database's time when this transaction began, in UTC."""
        return self._attempt.now

    @property
    def message_id(self) -> str:
        return self._attempt.message_id

    @property
    def headers(self) -> Mapping[str, str]:
        return self._attempt.headers

    @property
    def saga_id(self) -> str | None:
        """The id of the saga instance, or None outside a saga's handler."""
        saga = self._attempt.running
        return saga.id if saga else None

    @property
    def is_new(self) -> bool:
        """Whether this message started the saga."""
        saga = self._attempt.running
        return saga.is_new if saga else False

    @property
    def timeout(self) -> Timeout | None:
        """The timeout that is firing."""
        return self._attempt.timeout

    @property
    def session(self) -> Session:
        """A SQLAlchemy session in this message's transaction. It cannot be committed."""
        session: Session = self._attempt.session()
        return session

    def send(
        self,
        message: Message,
        *,
        to: str | None = None,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | Delay | None = None,
    ) -> str:
        """Send to ``to``, else where ``sagas_routes`` says, else here. Returns the message id."""
        sender = self._attempt.sender()
        return sender.send(message, to, times.when(at, delay), headers, None, times.expiry(expires))

    def publish(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | Delay | None = None,
    ) -> str:
        """Send to this endpoint's receivers and to every endpoint in ``sagas_routes``."""
        sender = self._attempt.sender()
        return sender.publish(message, times.when(at, delay), headers, None, times.expiry(expires))

    def reply(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Answer whoever sent the message being handled: a saga, an endpoint or ``ask``."""
        return self._attempt.reply(message, times.when(at, delay), headers)

    def reply_to_originator(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Answer whoever sent the message that started this saga."""
        address = self._attempt.saga("reply_to_originator").originator
        return self._attempt.sender().reply(message, address, times.when(at, delay), headers)

    def request_timeout(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        name: str | None = None,
        cron: str | Crontab | None = None,
        zone: str | tzinfo | None = None,
    ) -> Timeout:
        """Have ``message`` given to this saga later. A pending ``name`` is rescheduled.

        The message is captured now. A time in the past fires promptly. A timeout is removed before
        its handler runs, so that handler can request the same name again. With ``cron``, a rule
        that holds in ``zone`` or in UTC, it repeats until it is cancelled. A ``crontab`` holds in
        the app's time zone by default.
        """
        timeouts = self._attempt.saga("request_timeout").timeouts
        once = times.when(at, delay)
        due = Cron.checked(cron, zone, once, lambda: self._attempt.sender().app_zone()) or once
        if due is None:
            raise InvalidArgument("request_timeout needs to know when: give at=, delay= or cron=.")
        return timeouts.request(message, due, name, self._attempt.passed_headers())

    def find_timeouts(self, cls: type[Message] | None = None) -> list[Timeout]:
        """This saga's pending timeouts, soonest first, with this handler's own changes."""
        return self._attempt.saga("find_timeouts").timeouts.find(cls)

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
        timeouts = self._attempt.saga("reschedule_timeout").timeouts
        return timeouts.reschedule(timeout, name, times.when(at, delay), message)

    def cancel_timeout(
        self, timeout: Timeout | str | None = None, *, name: str | None = None
    ) -> bool:
        """Returns whether the timeout was pending."""
        return self._attempt.saga("cancel_timeout").timeouts.cancel(timeout, name)

    def enqueue(
        self,
        signature: Signature,
        *,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        unique: str | None = None,
        debounce: Delay | None = None,
        max_wait: Delay | None = None,
    ) -> str:
        """Publish a Celery task after commit, as ``sagas.enqueue`` does. Returns the task id."""
        alike = Unique.checked(unique, debounce, max_wait)
        return self._attempt.sender().enqueue(signature, None, None, limit, share, retry, alike)

    def call(
        self,
        signature: Signature | Message,
        *,
        on_success: str | Callable[..., None] | None = None,
        on_failure: str | Callable[..., None] | None = None,
        undo: Signature | Message | None = None,
        timeout: Delay | None = None,
        if_unknown: IfUnknown | None = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
    ) -> str:
        """Run a Celery task, or start a child saga, and bring its outcome to the named methods.

        Returns the task id, which the outcome carries too. A method's name is stored, so keep the
        method while calls that name it are running. A result that does not fit ``on_success`` goes
        to the failed list, and the task is not run again: fix the annotation or the body, and
        retry.

        If the saga aborts after a success, ``undo`` runs with the result, unless it is immutable.
        ``if_unknown`` says what becomes of the undo of a call that may have had its effect; by
        default it is parked. With ``limit``, the call waits for a place in that entry of
        ``sagas_limits``, and shares take turns. With ``retry``, a task that fails runs again, and
        only its last attempt has an outcome.
        """
        options = CallOptions.checked(undo, timeout, if_unknown, limit, share, retry)
        return self._attempt.saga("call").call(signature, on_success, on_failure, options)

    def cancel_call(self, id: str) -> bool:
        """Cancel a call. Returns True if it had not started: it never will, and has no outcome.

        A task that is running is not retried, sees ``cancelled()``, and still has its outcome.
        """
        return self._attempt.saga("cancel_call").cancel_call(check_name("A call's id", id))

    def complete(self, result: object = None) -> None:
        """End the saga when this handler returns. A parent that called it is given ``result``."""
        self._attempt.saga("complete").end("complete", result)

    def abort(self, then: Message | None = None) -> None:
        """Undo the saga's calls, newest first; then publish ``then`` and end the saga."""
        self._attempt.saga("abort").end("abort", then)
