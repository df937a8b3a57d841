"""The hooks around each task of a worker. A task that is not followed pays one look at a field."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context as Variables
from contextvars import ContextVar, copy_context
from typing import Any

from celery import signals

from celery_sagas.api.calls import BackOff
from celery_sagas.broker import callbacks, patches
from celery_sagas.broker.signatures import is_our_task
from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.worker import awaiting
from celery_sagas.worker.delivery import (
    Delivery,
    await_body,
    delivery_of,
    note_published,
    raised_by_body,
)
from celery_sagas.worker.pool import PoolProcess
from celery_sagas.worker.tickets import TICKET

_is_eager = ContextVar("eager_task", default=False)
# The context variables that an eager task's body was called with.
_eager_variables: ContextVar[Variables | None] = ContextVar("eager_variables", default=None)


def follow_tasks(app: Any, pool: PoolProcess | None) -> None:
    """Put our hooks around the app's tasks, before Celery builds their tracers.

    With no ``pool``, tasks take no leases and report their ends through the broker.
    """
    hooks = _Hooks(pool)
    for name, task in app.tasks.items():
        if name == WAKE_TASK or not is_our_task(name):
            patches.intercept_task(task, hooks)
    signals.after_task_publish.connect(note_published)


@contextmanager
def awaiting_eagerly(tasks: Iterable[Any]) -> Iterator[None]:
    """Have ``apply`` await those of the tasks that are ``async def``, inside the block."""
    for task in tasks:
        if inspect.iscoroutinefunction(inspect.unwrap(task.run)):
            patches.intercept_task(task, _Hooks(None), replaces_hooks=False)
    tokens = _is_eager.set(True), _eager_variables.set(None)
    try:
        yield
    finally:
        _is_eager.reset(tokens[0])
        _eager_variables.reset(tokens[1])


class _Hooks:
    def __init__(self, pool: PoolProcess | None) -> None:
        self._pool = pool

    def trace(
        self, task: Any, tracer: Any, task_id: str, args: Any, kwargs: Any, request: Any
    ) -> Any:
        address = callbacks.address_in(request and request.get("errbacks"))
        if task.name != WAKE_TASK and (address is None or "job" not in address):
            return tracer(task_id, args, kwargs, request)
        request = dict(request or {})
        ticket = request.pop(TICKET, {})
        pool = self._pool if ticket else None
        try:
            if task.name == WAKE_TASK or address is None:
                traced = tracer(task_id, args, kwargs, request)
                if pool:
                    pool.run_inline_calls(ticket)
                return traced
            delivery = Delivery(task, task_id, address, request)
            if pool:
                delivery.take_lease(pool.leases, ticket, args, kwargs)
            traced = delivery.run(tracer, args, kwargs)
            if pool and delivery.success:
                pool.finish(delivery.success, ticket)
            return traced
        finally:
            # Not every pool tells the main process of a run that a BaseException has ended.
            ticket["is_over"] = True

    def call(self, task: Any, code: Any, args: Any, kwargs: Any) -> Any:
        delivery = delivery_of(task)
        # A task may call itself as a function.
        if delivery is not None and not delivery.has_entered:
            return delivery.call(code, args, kwargs)
        result = code(*args, **kwargs)
        if inspect.iscoroutine(result) and _is_eager.get() and task.request.is_eager:
            return await_body(task, result, _eager_variables.get())
        return result

    def body(self, task: Any, body: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self._body(task, body, args, kwargs)
        except BackOff as asked:
            # Here, or ``autoretry_for`` would spend a retry on it.
            if delivery := delivery_of(task):
                delivery.back_off(asked)
            raise

    def _body(self, task: Any, body: Any, args: Any, kwargs: Any) -> Any:
        if (error := raised_by_body.get()) is not None:
            raised_by_body.set(None)
            raise error
        delivery = delivery_of(task)
        if delivery is not None and delivery.variables is None:
            delivery.variables = copy_context()
        elif not _is_eager.get():
            return body(*args, **kwargs)
        elif patches.has_own_call(task) or not task.request.is_eager:
            _eager_variables.set(copy_context())
            return body(*args, **kwargs)
        result = body(*args, **kwargs)
        # A base class with a __call__ of its own may be about to await it.
        if inspect.iscoroutine(result) and not patches.has_own_call(task):
            return awaiting.complete(task, result)
        return result

    def replace(self, task: Any, replace: Any, signature: Any) -> Any:
        delivery = delivery_of(task)
        return replace(signature) if delivery is None else delivery.replace(replace, signature)
