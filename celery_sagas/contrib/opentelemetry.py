"""OpenTelemetry: one trace from ``send`` through handlers, timeouts and tasks.

``Sagas`` finds this module once the program imports OpenTelemetry, and it does nothing until a
tracer provider is set. Spans carry names and ids, but no payloads and no error texts.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from celery import signals
from opentelemetry import context, propagate, trace

from celery_sagas.api.context import Context
from celery_sagas.api.message import Message
from celery_sagas.broker.envelope import RECEIVE_TASK, RECEIVED_TASK
from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.endpoint import Sagas
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.effects import Log

__all__: list[str] = []

_tracer = trace.get_tracer("celery_sagas")
_NO_PROVIDER = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
_OPEN_SPAN = "_celery_sagas_span"


def attach(sagas: Sagas) -> None:
    registry = sagas._own_parts.declared
    registry.middleware[:] = [_traced, *(m for m in registry.middleware if m is not _traced)]
    if _stamp not in registry.header_stamps:
        registry.header_stamps.append(_stamp)
        registry.publish_scopes.append(_continuing)
    signals.task_prerun.connect(_task_began)
    signals.task_postrun.connect(_task_ended)


def _is_on() -> bool:
    # Asked each time, since a prefork worker sets its provider in each child, after start-up.
    return not isinstance(trace.get_tracer_provider(), _NO_PROVIDER)


def _stamp(headers: dict[str, str]) -> None:
    if _is_on():
        propagate.inject(headers)


@contextmanager
def _continuing(headers: Mapping[str, str]) -> Iterator[None]:
    """Be in the headers' trace, and not in that of the wake-up, which serves many messages."""
    token = context.attach(propagate.extract(headers, context.Context()))
    try:
        yield
    finally:
        context.detach(token)


@contextmanager
def _span(
    operation: str, subject: str, message_id: str, links: list[trace.Link]
) -> Iterator[trace.Span]:
    with _tracer.start_as_current_span(
        f"{operation} {subject}",
        kind=trace.SpanKind.CONSUMER,
        attributes={
            "messaging.system": "celery",
            "messaging.operation.name": operation,
            "messaging.operation.type": "process",
            "messaging.message.id": message_id,
        },
        links=links,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            _mark_failed(span, error)
            raise


def _mark_failed(span: trace.Span, error: object) -> None:
    span.set_attribute("error.type", type(error).__name__)
    span.set_status(trace.StatusCode.ERROR, type(error).__name__)


def _traced(message: Message, ctx: Context, call_next: Callable[[], None]) -> None:
    if not _is_on():
        call_next()
        return
    attempt = cast(Attempt, ctx._attempt)
    # A workflow is given each task's result as a TaskSucceeded[Any].
    name = message.__stored_names__[0].removesuffix("[Any]")
    earlier = len(attempt.draft.effects)
    with _continuing(ctx.headers):
        request = trace.get_current_span().get_span_context()
        links = [trace.Link(request)] if ctx.timeout and request.is_valid else []
        with _span("timeout" if ctx.timeout else "handle", name, ctx.message_id, links) as s:
            try:
                call_next()
            finally:
                s.set_attributes(_saga_of(attempt, earlier))


def _saga_of(attempt: Attempt, earlier: int) -> dict[str, str]:
    """The saga whose handler failed, or else the first one that the message reached."""
    changes = (
        e.entry for e in attempt.draft.effects[earlier:] if isinstance(e, Log) and e.entry.saga_type
    )
    saga = attempt.running or next(changes, None) or attempt.row
    found = {
        "messaging.destination.name": attempt.draft.setup.settings.endpoint,
        "saga.type": saga.saga_type,
        "saga.key": saga.key,
    }
    return {name: value for name, value in found.items() if value is not None}


def _task_began(task: Any, task_id: str, **_: Any) -> None:
    if task.name in (WAKE_TASK, RECEIVE_TASK, RECEIVED_TASK):
        return
    headers = task.request.headers or {}
    fields = propagate.get_global_textmap().fields
    if _is_on() and not fields.isdisjoint(headers) and not _celery_is_instrumented():
        stack = ExitStack()
        stack.enter_context(_continuing(headers))
        span = stack.enter_context(_span("run", task.name, task_id, []))
        setattr(task.request, _OPEN_SPAN, (stack, span))


def _task_ended(task: Any, state: str | None = None, retval: object = None, **_: Any) -> None:
    if opened := vars(task.request).pop(_OPEN_SPAN, None):
        stack, span = opened
        if state == "FAILURE":
            _mark_failed(span, retval)
        stack.close()


def _celery_is_instrumented() -> bool:
    """OpenTelemetry's own Celery instrumentation makes task spans from the same headers."""
    module = sys.modules.get("opentelemetry.instrumentation.celery")
    return module is not None and bool(module.CeleryInstrumentor().is_instrumented_by_opentelemetry)
