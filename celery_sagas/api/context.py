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
    """Lets a handler send messages, request timeouts and run tasks.

    Each handler gets one as ``ctx``. Whatever you do through ``ctx`` takes effect only if the
    handler's transaction commits.
    """

    __slots__ = ("_attempt",)

    def __init__(self, handling: Scope) -> None:
        self._attempt = handling

    @property
    def now(self) -> datetime:
        """The database's time when this transaction began, in UTC."""
        return self._attempt.now

    @property
    def message_id(self) -> str:
        """The id of the message that is being handled."""
        return self._attempt.message_id

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers of the message that is being handled."""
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
        """The timeout that is being handled, or None for any other message."""
        return self._attempt.timeout

    @property
    def session(self) -> Session:
        """A SQLAlchemy session in the handler's transaction. You cannot commit it yourself."""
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
        """Send a message, and return its id.

        It goes to the endpoint ``to``. With no ``to``, it goes where ``sagas_routes`` says, or else
        to this endpoint.
        """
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
        """Publish an event, and return its id.

        It goes to this endpoint's handlers, and to every endpoint that ``sagas_routes`` lists for
        it.
        """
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
        """Answer the sender of the message that is being handled, and return the reply's id.

        The sender may be a saga, an endpoint or a caller of ``sagas.ask``.
        """
        return self._attempt.reply(message, times.when(at, delay), headers)

    def reply_to_originator(
        self,
        message: Message,
        *,
        at: datetime | None = None,
        delay: Delay | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Answer the sender of the message that started this saga, and return the reply's id."""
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
        """Deliver ``message`` to this saga's ``@on_timeout`` handler at ``at``, or after ``delay``.

        The message is stored as it is now. A time in the past fires promptly. If a timeout with
        this ``name`` is pending, it is rescheduled. A timeout is removed before its handler runs,
        so that handler can request the same name again.

        With ``cron``, the timeout repeats until it is cancelled. The rule is read in ``zone``. By
        default, that is UTC for text, and the app's time zone for Celery's ``crontab``.
        """
        timeouts = self._attempt.saga("request_timeout").timeouts
        once = times.when(at, delay)
        due = Cron.checked(cron, zone, once, lambda: self._attempt.sender().app_zone()) or once
        if due is None:
            raise InvalidArgument("request_timeout needs to know when: give at=, delay= or cron=.")
        return timeouts.request(message, due, name, self._attempt.passed_headers())

    def find_timeouts(self, cls: type[Message] | None = None) -> list[Timeout]:
        """Return this saga's pending timeouts, soonest first, or only those of the class ``cls``.

        The list includes the changes that this handler has made.
        """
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
        """Move a timeout, replace its message, or both. Return None if it is no longer pending."""
        timeouts = self._attempt.saga("reschedule_timeout").timeouts
        return timeouts.reschedule(timeout, name, times.when(at, delay), message)

    def cancel_timeout(
        self, timeout: Timeout | str | None = None, *, name: str | None = None
    ) -> bool:
        """Cancel a timeout of this saga, and return whether it was pending."""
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
        """Publish a Celery task once the handler has committed, and return the task's id.

        The options are those of ``sagas.enqueue``.
        """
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
        inline: bool = False,
    ) -> str:
        """Run a Celery task or a child saga, and pass its outcome to a method of this saga.

        Returns the task id, which the outcome carries too. ``on_success`` receives a
        ``TaskSucceeded``, and ``on_failure`` a ``TaskFailed``. The methods' names are stored, so
        keep those methods while such calls are running.

        - ``undo`` is a signature that runs if the saga aborts after the call has succeeded. It gets
          the call's result as its first argument, unless it is immutable.
        - ``if_unknown`` decides about the undo of a call that may have had its effect without
          reporting it. By default (``"park"``) the undo goes to the failed list, for an operator to
          retry or discard. ``"undo"`` runs it, and ``"ignore"`` runs it only if a success is
          reported.
        - ``limit`` names an entry of ``sagas_limits``, and the call waits until that limit has
          room. ``share`` names the call's tenant, and tenants take turns.
        - ``retry`` runs a task that fails again. Only the last attempt has an outcome.
        - ``inline=True`` runs a short task in a worker of this saga, with no trip through the
          broker. Celery's ``revoke`` and ``inspect`` do not see such a task, and a crash can run it
          again after it has finished. A child saga cannot be inline.

        A result that does not fit the annotation of ``on_success`` goes to the failed list, and the
        task is not run again. Correct the annotation or the entry's body, and then run ``celery -A
        proj sagas failed retry ID``.
        """
        options = CallOptions.checked(undo, timeout, if_unknown, limit, share, retry, inline)
        return self._attempt.saga("call").call(signature, on_success, on_failure, options)

    def cancel_call(self, id: str) -> bool:
        """Cancel a call, and return True if its task had not started.

        Such a task never starts, and has no outcome. A task that is already running sees
        ``cancelled()`` become true, is not retried, and still has its outcome.
        """
        return self._attempt.saga("cancel_call").cancel_call(check_name("A call's id", id))

    def complete(self, result: object = None) -> None:
        """End the saga when this handler returns. Its handle, or its parent, gets ``result``."""
        self._attempt.saga("complete").end("complete", result)

    def abort(self, then: Message | None = None) -> None:
        """Run the undos of the saga's calls, newest first, then publish ``then`` and end."""
        self._attempt.saga("abort").end("abort", then)
