"""What a ``Context`` asks of the engine."""

from collections.abc import Mapping
from datetime import datetime, tzinfo
from typing import Any, Literal, Protocol

from celery_sagas.api.addresses import ReplyTo
from celery_sagas.api.calls import CallOptions, RetryPolicy
from celery_sagas.api.cron import Cron
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import Timeout
from celery_sagas.api.times import When
from celery_sagas.api.unique import Unique

# A Celery signature, which is a dict. Naming its class would make users' code need Celery stubs.
Signature = Mapping[str, Any]
Headers = Mapping[str, str] | None
Ending = Literal["complete", "abort"]


class ScopeSender(Protocol):
    def send(
        self,
        message: Message,
        to: str | None,
        due: When | None,
        headers: Headers,
        message_id: str | None,
        expires: When | None,
    ) -> str: ...

    def publish(
        self,
        message: Message,
        due: When | None,
        headers: Headers,
        message_id: str | None,
        expires: When | None,
    ) -> str: ...

    def reply(
        self, message: Message, to: ReplyTo | None, due: When | None, headers: Headers
    ) -> str: ...

    def enqueue(
        self,
        signature: Signature,
        due: When | None,
        key: str | None,
        limit: str | None,
        share: object,
        retry: RetryPolicy | None,
        unique: Unique | None,
    ) -> str: ...

    def app_zone(self) -> tzinfo: ...


class ScopeTimeouts(Protocol):
    def request(
        self, message: Message, due: When | Cron, name: str | None, headers: dict[str, str]
    ) -> Timeout: ...

    def find(self, cls: type[Message] | None) -> list[Timeout]: ...

    def reschedule(
        self, timeout: object, name: str | None, due: When | None, message: Message | None
    ) -> Timeout | None: ...

    def cancel(self, timeout: object, name: str | None) -> bool: ...


class SagaScope(Protocol):
    """The saga whose handler is running."""

    saga_type: str
    key: str
    id: str
    is_new: bool
    originator: ReplyTo | None

    @property
    def timeouts(self) -> ScopeTimeouts: ...

    def call(
        self, target: Signature | Message, on_success: Any, on_failure: Any, options: CallOptions
    ) -> str: ...

    def cancel_call(self, call_id: str) -> bool: ...

    def end(self, ending: Ending, given: Any) -> None: ...


class Scope(Protocol):
    """One attempt at one message."""

    now: datetime
    message_id: str
    headers: Mapping[str, str]
    timeout: Timeout | None
    running: SagaScope | None

    def saga(self, method: str) -> SagaScope: ...

    def sender(self) -> ScopeSender: ...

    def passed_headers(self) -> dict[str, str]: ...

    def session(self) -> Any: ...

    def reply(self, message: Message, due: When | None, headers: Headers) -> str: ...
