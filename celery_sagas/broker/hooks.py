"""Running a program's publishing hooks without publishing, and publishing without its hooks.

The hooks are a task's own ``apply_async``, an app's own ``send_task``, whatever a tracing library
has wrapped around either, and the receivers of Celery's publishing signals.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

import kombu
from celery import Celery, Task, signals
from celery.app.task import extract_exec_options
from celery.backends.base import DisabledBackend
from celery.exceptions import AlwaysEagerIgnored

from celery_sagas.broker.diverting import divert, is_replaced
from celery_sagas.engine.decide import on_direct_effect

_APPLY_ASYNC, _SEND_TASK = inspect.unwrap(Task.apply_async), inspect.unwrap(Celery.send_task)
# OpenTelemetry, for one, ends in the second a span that it began in the first.
_SIGNALS = signals.before_task_publish, signals.after_task_publish, signals.task_sent
# Options that are objects of the sending process.
_LOCAL = ("task_type", "result_cls", "producer", "publisher", "connection", "event_dispatcher")
# Where create_task_message takes the options that a router is not shown.
_POSITIONS = {"countdown": 4, "eta": 5, "expires": 8, "link": 11, "link_error": 12}
_POSITIONS |= {"time_limit": 14, "soft_time_limit": 15, "shadow": 19}

# What frameworks put around a run of the hooks. Each can ask whether anything was published.
scopes: set[Callable[[Callable[[], bool]], AbstractContextManager[None]]] = set()


class RecordedTask(NamedTuple):
    """What would have been published, as the arguments of a ``send_task`` that has no hooks."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    # Those of options["headers"] that are not Celery's own, such as a hidden "argsrepr".
    custom_headers: dict[str, Any]


def exist(app: Any, task: Any) -> bool:
    """Whether any hook would see this task. ``task`` is None if only its name is known."""
    receivers = (each for signal in _SIGNALS for _, each in signal.receivers)
    return (
        is_replaced(app, "send_task", _SEND_TASK)
        or (task is not None and is_replaced(task, "apply_async", _APPLY_ASYNC))
        or not all(map(_is_ours, receivers))
    )


def _is_ours(receiver: Any) -> bool:
    function = receiver() if isinstance(receiver, weakref.ref) else receiver
    return function is None or str(getattr(function, "__module__", "")).startswith("celery_sagas.")


def defaults_of(task: Any) -> dict[str, Any]:
    """The options that a task's attributes stand for."""
    return (
        {} if task is None else extract_exec_options(task) | {"ignore_result": task.ignore_result}
    )


def run(
    app: Any,
    task: Any,
    name: str,
    args: Any,
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
    messages: list[RecordedTask],
) -> None:
    """Send a task as far as the broker's door, and add to ``messages`` what arrives there."""

    def by_name(_: object, args: Any, kwargs: Any, **options: Any) -> Any:
        return app.send_task(name, args, kwargs, task_type=task, **options)

    def send() -> None:
        # The hooks run once, so they may do what a workflow's own code may not.
        on_direct_effect.set(None)
        with ExitStack() as stack:
            stack.enter_context(divert(app, "send_task", partial(_record, app, messages)))
            if app.conf.task_always_eager:
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", AlwaysEagerIgnored)
                if task is not None:
                    stack.enter_context(divert(task, "apply", by_name))
            for scope in scopes:
                stack.enter_context(scope(lambda: bool(messages)))
            apply_async = partial(app.send_task, name) if task is None else task.apply_async
            apply_async(args, dict(kwargs), **options)

    copy_context().run(send)


class Nowhere:
    """A producer and an event dispatcher that publish nothing."""

    connection = kombu.Connection("memory://")
    serializer = None

    def publish(self, *args: Any, **kwargs: Any) -> None:
        """The message is read from the objects that Celery made for it."""


class _Recording:
    """One call of ``send_task``. It is that call's router, and sees its message being made."""

    def __init__(self, router: Any, options: dict[str, Any]) -> None:
        self._router = router
        self._options = options
        self._message: Any = None

    def route(self, options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # The route itself is not kept, since it is looked up again when the task is published.
        self._options |= options
        return self._router.route(options, *args, **kwargs)

    def create(self, create: Callable[..., Any], /, *args: Any, **routed: Any) -> Any:
        routed["ignore_result"] = self._options.get("ignore_result")
        message = create(*args, **routed)
        self._options |= {name: args[at] for name, at in _POSITIONS.items()} | {"task_id": args[0]}
        self._name, self._message = args[1], message
        self._headers, self._properties = dict(message.headers), message.properties | routed
        return message

    def messages(self) -> Iterator[RecordedTask]:
        """The message as the signals' receivers left it, if one was made."""
        if self._message is None:
            return
        headers, properties, body, _ = self._message
        args, kwargs = (body["args"], body["kwargs"]) if isinstance(body, dict) else body[:2]
        options = self._options | changes(self._properties, properties)
        options["headers"] = changes(self._headers, headers)
        custom = {name: headers[name] for name in headers.keys() - self._headers.keys()}
        yield RecordedTask(self._name, tuple(args), dict(kwargs), storable(options), custom)


def _record(
    app: Any,
    messages: list[RecordedTask],
    send_task: Callable[..., Any],
    /,
    name: str,
    args: Any = None,
    kwargs: Any = None,
    *,
    router: Any = None,
    add_to_parent: bool = False,
    **options: Any,
) -> Any:
    recording = _Recording(router or app.amqp.router, dict(options))
    # With these, Celery opens no connection, and subscribes to no result.
    options |= {"producer": Nowhere(), "event_dispatcher": Nowhere(), "connection": None}
    options["result_cls"] = partial(app.AsyncResult, backend=DisabledBackend(app))
    options["ignore_result"] = True
    with divert(app.amqp, "create_task_message", recording.create):
        result = send_task(name, args, kwargs, router=recording, add_to_parent=False, **options)
    messages.extend(recording.messages())
    return result


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {name: new for name, new in after.items() if name not in before or before[name] != new}


def storable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options without the objects of this process."""
    return {name: _by_name(value) for name, value in options.items() if name not in _LOCAL}


def _by_name(option: Any) -> Any:
    return option.name if isinstance(option, kombu.Queue | kombu.Exchange) else option


@contextmanager
def skipped(app: Any, tasks: list[Any], adjust: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Publish with no hooks. ``adjust`` has the last word on each message's options."""

    def send_task(_: object, /, name: str, args: Any, kwargs: Any, **options: Any) -> Any:
        adjust(options)
        return _SEND_TASK(app, name, args, kwargs, **options)

    def apply_async(task: Any, _: object, /, args: Any, kwargs: Any, **options: Any) -> Any:
        options = defaults_of(task) | options | {"task_type": task, "result_cls": task.AsyncResult}
        options["shadow"] = options.get("shadow") or task.shadow_name(args, kwargs, options)
        return send_task(None, task.name, args, kwargs, **options)

    with ExitStack() as stack:
        stack.enter_context(divert(app, "send_task", send_task))
        for task in tasks:
            stack.enter_context(divert(task, "apply_async", partial(apply_async, task)))
        for signal in _SIGNALS:
            stack.enter_context(divert(signal, "_live_receivers", lambda *_: []))
        yield
