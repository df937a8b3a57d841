"""Sentry: one event for each message that goes to the failed list.

``Sagas`` finds this module once the program imports ``sentry_sdk``, and it does nothing until
``sentry_sdk.init`` is called.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

import sentry_sdk
from sentry_sdk import consts

from celery_sagas import signals
from celery_sagas.api.context import Context
from celery_sagas.api.message import Message
from celery_sagas.endpoint import Sagas
from celery_sagas.engine.decide import current_attempt
from celery_sagas.failed.models import FailedMessage
from celery_sagas.worker.listener import PARKED

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint

__all__: list[str] = []

# The last message whose handler raised in this thread, and the scope that the handler had.
_last_failure: ContextVar[tuple[str, sentry_sdk.Scope] | None] = ContextVar(
    "celery_sagas.sentry", default=None
)


def attach(sagas: Sagas) -> None:
    # That version has no isolation scopes, and makes an event of the log record by itself.
    if consts.VERSION.startswith("1."):
        return
    registry = sagas._own_parts.declared
    registry.middleware[:] = [_isolated, *(m for m in registry.middleware if m is not _isolated)]
    _listen()


@cache
def _listen() -> None:
    signals.message_failed.connect(_capture)
    sentry_sdk.scope.add_global_event_processor(_complete)


def _isolated(message: Message, ctx: Context, call_next: Callable[[], None]) -> None:
    """Sentry gives each task a scope, but one wake-up handles the messages of many users."""
    if not sentry_sdk.is_initialized():
        call_next()
        return
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        try:
            call_next()
        except BaseException:
            _last_failure.set((ctx.message_id, scope))
            raise


def _complete(event: "Event", hint: "Hint") -> "Event | None":
    """Tag what a handler reports itself, and drop the logging integration's copy of our event."""
    if getattr(hint.get("log_record"), "msg", None) is PARKED:
        return None
    if attempt := current_attempt.get():
        saga, endpoint = attempt.running or attempt.row, attempt.draft.setup.settings.endpoint
        _name(event, endpoint, attempt.row.type, attempt.message_id, saga.saga_type, saga.key)
    return event


def _capture(
    sender: Sagas,
    failed: FailedMessage,
    exception: BaseException | None,
    saga: str | None,
    key: str | None,
    **_: Any,
) -> None:
    if not sentry_sdk.is_initialized():
        return
    endpoint = sender.settings.endpoint

    def describe(event: "Event", _: "Hint") -> "Event":
        _name(event, endpoint, failed.type, failed.id, saga, key)
        for raised in event.get("exception", {}).get("values", [])[-1:]:
            raised.setdefault("mechanism", {}).update(type="celery_sagas", handled=False)
        return event

    message_id, handlers_scope = _last_failure.get() or (None, None)
    _last_failure.set(None)
    if handlers_scope is None or message_id != failed.id:
        handlers_scope = sentry_sdk.get_isolation_scope()
    with sentry_sdk.scope.use_isolation_scope(handlers_scope), sentry_sdk.new_scope() as scope:
        scope.add_event_processor(describe)
        scope.set_extra("attempts", failed.attempts)
        if exception is not None:
            sentry_sdk.capture_exception(exception)
        else:
            # The text may quote ids, which would make an issue of each event.
            scope.fingerprint = ["celery_sagas", endpoint, failed.kind, failed.type]
            cause = failed.error.partition("\n")[0]
            sentry_sdk.capture_message(f"{failed.type} is in the failed list. {cause}", "error")


def _name(
    event: "Event", endpoint: str, type_name: str, message_id: str, saga: object, key: object
) -> None:
    event["transaction"] = f"{endpoint}.{type_name}"
    tags = {"endpoint": endpoint, "message_id": message_id, "saga": saga, "key": key}
    ours = {f"sagas.{name}": str(value) for name, value in tags.items() if value is not None}
    event["tags"] = {**event.get("tags", {}), **ours}
