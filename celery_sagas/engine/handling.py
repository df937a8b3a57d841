"""One attempt at one message: running users' code, and keeping what it did."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

from celery_sagas.api.context import Context
from celery_sagas.api.definition import Handler
from celery_sagas.api.errors import InvalidArgument, SagasError
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.timeouts import Timeout
from celery_sagas.core.rows import StoredMessage
from celery_sagas.engine.calls import SagaCalls
from celery_sagas.engine.instance import Instance
from celery_sagas.engine.runtime import current_handling
from celery_sagas.engine.sender import Address, Sender
from celery_sagas.engine.unit import Unit

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

Ending = Literal["complete", "abort"]


class Handling:
    """What stands behind a ``Context``."""

    def __init__(self, unit: Unit, row: StoredMessage) -> None:
        self.unit = unit
        self.row = row
        self.headers: Mapping[str, str] = MappingProxyType(row.headers)
        self.timeout: Timeout | None = None
        # The saga whose handler is running.
        self.instance: Instance | None = None
        self.is_new = False
        self._ending: Ending | None = None
        self._session: Session | None = None
        self._over = False

    def run(self, message: Message, receivers: Callable[[Context], None]) -> None:
        """Run the message's receivers inside the middleware."""
        context = Context(self)
        token = current_handling.set(self)
        try:
            if self.unit.runtime.registry.middleware:
                self._through_middleware(message, context, receivers)
                self._flush()
            else:
                receivers(context)
        finally:
            current_handling.reset(token)
            self._over = True
            if self._session is not None:
                self._session.close()

    def run_function(self, function: Callable[..., object], *arguments: object) -> None:
        function(*arguments)
        self._flush()

    def run_saga(
        self,
        instance: Instance,
        handler: Handler,
        message: Message,
        context: Context,
        *,
        is_new: bool = False,
    ) -> None:
        saga = instance.saga()
        self.instance, self.is_new, self._ending = instance, is_new, None
        self.run_function(handler.function, saga, message, context)
        if is_new or not (self._ending or self.timeout):
            instance.note("started" if is_new else "handled", self.row)
        if self._ending == "complete":
            instance.check_key(saga, handler.label)
        else:
            instance.save(saga, handler.label)
        self._settle(instance)
        self.instance, self.is_new = None, False

    def saga(self, method: str) -> Instance:
        self._check_not_over()
        if self.instance is None:
            raise InvalidArgument(
                f"ctx.{method} needs a live saga, and this handler has none. A plain handler can "
                "use ctx.send(..., delay=...) and ctx.enqueue instead."
            )
        return self.instance

    def sender(self) -> Sender:
        self._check_not_over()
        saga = self.instance.row if self.instance else None
        return Sender(self.unit.runtime, self.unit.mail, cause=self.headers, saga=saga)

    def calls(self, method: str) -> SagaCalls:
        return SagaCalls(self, self.saga(method))

    def session(self) -> Session:
        self._check_not_over()
        if self._session is None:
            self._session = self.unit.store.handler_session()
        return self._session

    def use_session(self, session: Session) -> None:
        """Make a framework's session, on this transaction's connection, the context's own."""
        self._session = session

    def reply_address(self) -> Address | None:
        if self.row.kind in ("timeout", "outcome"):
            raise InvalidArgument(
                f"A {self.row.kind} has no sender to reply to. Use ctx.reply_to_originator."
            )
        address: Address | None = self.row.meta.get("reply_to", {})
        return address

    def end(self, ending: Ending, then: Message | None) -> None:
        calls = self.calls(ending)
        if self._ending not in (None, ending):
            raise InvalidArgument("One handler called both ctx.complete and ctx.abort. Keep one.")
        if then is not None:
            check_message(then)
            calls.publish_when_undone(then)
        self._ending = ending

    def _settle(self, instance: Instance) -> None:
        if self._ending is None:
            instance.timeouts.keep_changes()
            return
        had_timeouts = instance.timeouts.end()
        if self._ending == "complete":
            SagaCalls(self, instance).complete(report=had_timeouts)
        else:
            instance.row.status = "aborting"
            instance.note("aborted", self.row, report=had_timeouts)
            SagaCalls(self, instance).continue_abort()

    def _through_middleware(
        self, message: Message, context: Context, receivers: Callable[[Context], None]
    ) -> None:
        outcomes: list[Exception | None] = []

        def innermost() -> None:
            if outcomes:
                raise SagasError("Middleware called call_next twice. To try again, raise.")
            outcomes.append(None)
            try:
                receivers(context)
            except Exception as error:
                outcomes[0] = error
                raise

        call_next: Callable[[], None] = innermost
        for middleware in reversed(self.unit.runtime.registry.middleware):
            call_next = partial(middleware, message, context, call_next)
        call_next()
        # Half of a handler's work must not commit because middleware hid its error.
        if outcomes and outcomes[0] is not None:
            raise outcomes[0]

    def _flush(self) -> None:
        if self._session is not None:
            self._session.flush()
        self.unit.runtime.database.check_usable()
        self.unit.store.check_intact()

    def _check_not_over(self) -> None:
        if self._over:
            raise SagasError("This context's message has been handled. Use sagas.send instead.")
