"""Making a signature's tasks report to their job, and finding the queues that they go to."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

from celery import canvas
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.utils.functional import maybe_list

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Registry
from celery_sagas.api.starting import IS_WORKFLOW
from celery_sagas.api.times import utc_now
from celery_sagas.broker import canvases, hooks, signatures
from celery_sagas.broker.exact import CANVASES
from celery_sagas.broker.signatures import FAILED_TASK, SENT_AS, SUCCEEDED_TASK, CeleryTasks
from celery_sagas.broker.workflow_signatures import CONCLUSION, continuation_body, workflow_named
from celery_sagas.engine import canvas as order
from celery_sagas.engine.canvas import CanvasTask, Line

_LONGEST_QUEUE = 255
# A workflow's signature with one of these options is called as a task, which heeds them.
_ONLY_FOR_TASKS = ("link", "link_error", "countdown", "eta", "expires", "task_id", "headers")
# The task's row holds these parts of a retry.
_STORED_APART = ("args", "kwargs", "countdown", "eta", "retries")


class FollowedTasks(CeleryTasks):
    def follow(self, body: bytes, address: ReportTo) -> tuple[bytes, list[CanvasTask]]:
        """Add plain Celery callbacks, so that a worker needs neither our code nor our database."""
        signature = signatures.load(self._app, body)
        found = list(_with_paths(signature))
        ids = [task.options["task_id"] for task, _ in found]
        routes = [self.route(task) for task, _ in found]
        runs_once = len(set(ids)) == len(ids) and not any(map(_is_broadcast, routes))
        if not (runs_once or "call" in address or "limit" in address):
            return body, []
        paths = [path for _, path in found]
        earlier = order.before(paths, paths)
        for task, path in found:
            self.link(task, address, is_last=path not in earlier)
        return self.dumps(signature), self._steps(found, routes)

    def link(self, task: Any, address: ReportTo, *, is_last: bool = True) -> None:
        """Give one task the callbacks by which it reports to the address."""
        report_errors(task, address)
        _unlink(task, "link", SUCCEEDED_TASK)
        if is_last:
            task.link(self._success_callback(task, address))

    @property
    def app(self) -> Any:
        return self._app

    def child_in(self, signature: Any, registry: Registry, *, is_undo: bool) -> Message | None:
        is_plain = isinstance(signature, dict) and not signature.get("subtask_type")
        if not (is_plain and isinstance(name := signature.get("task"), str)):
            return None
        options = signature.get("options") or {}
        if "." not in name and not options.get(IS_WORKFLOW):
            return None
        saga = workflow_named(self._app, registry, name)
        # An undo that takes the result does not have all its arguments yet.
        if saga is None or (is_undo and not signature.get("immutable")):
            return None
        start = saga.start_from_task(signature.get("args") or (), signature.get("kwargs") or {})
        return None if any(map(options.get, _ONLY_FOR_TASKS)) else start

    def is_workflow(self, name: str, registry: Registry) -> bool:
        return workflow_named(self._app, registry, name) is not None

    def start_in(self, body: bytes, registry: Registry) -> Message | None:
        # What cannot be read fails when it is published, with its cause.
        with suppress(Exception):
            signature = signatures.load(self._app, body)
            if saga := workflow_named(self._app, registry, signature["task"]):
                return saga.start_from_task(signature.args, signature.kwargs)
        return None

    def conclude(self, body: bytes, conclusion: str, queue: str) -> tuple[bytes, Line]:
        signature = signatures.load(self._app, body).set(queue=queue)
        signature.kwargs[CONCLUSION] = conclusion
        return self.dumps(signature), self.line(queue, signature.options.get("priority"))

    def erasing(self, continuation: str, task_id: str) -> bytes | None:
        if isinstance(self._app.backend, DisabledBackend | RPCBackend):
            return None
        return continuation_body(self, continuation, {"task_id": task_id, "ignore_result": False})

    def steps(self, signature: Any) -> list[CanvasTask]:
        found = list(_with_paths(signature))
        return self._steps(found, [self.route(task) for task, _ in found])

    def line(self, queue: str, priority: object) -> Line:
        priority = self._app.conf.task_default_priority if priority is None else priority
        level = priority if isinstance(priority, int) and 0 <= priority <= 255 else 0
        return Line(queue if len(queue) <= _LONGEST_QUEUE else "", level)

    def line_of(self, route: dict[str, Any]) -> Line:
        return self.line(self._queue_name(route), route.get("priority"))

    def rank(self, priority: object) -> int:
        level = self.line("", priority).priority
        return level if self._delivers_lowest_first else -level

    def rank_of(self, body: bytes) -> int:
        # What cannot be read or routed fails when it is published, with its cause.
        with suppress(Exception):
            first, _ = next(_with_paths(signatures.load(self._app, body)))
            return self.rank(self.route(first).get("priority"))
        return 0

    @cached_property
    def _delivers_lowest_first(self) -> bool:
        return bool(self._app.connection_for_write().get_transport_cls().driver_type == "redis")

    def _steps(
        self, found: list[tuple[Any, str]], routes: list[dict[str, Any]]
    ) -> list[CanvasTask]:
        return [
            CanvasTask(task.options["task_id"], task.task, path, self.line_of(route))
            for (task, path), route in zip(found, routes, strict=True)
        ]

    def _success_callback(self, task: Any, address: ReportTo) -> Any:
        named: dict[str, Any] = {"address": address}
        if "call" not in address:
            # Nobody wants its result, which need not be one that can be sent.
            named["task_id"] = task.options["task_id"]
            return callback(task.app, SUCCEEDED_TASK, named).set(immutable=True)
        if (serializer := signatures.result_serializer(self._app, task)) != "json":
            named[SENT_AS] = serializer
        return callback(task.app, SUCCEEDED_TASK, named, serializer)

    def route(self, step: Any) -> dict[str, Any]:
        """Return the options that one task would be published with."""
        task = self._app.tasks.get(step.task)
        own = {
            name: getattr(task, name, None)
            for name in ("queue", "exchange", "routing_key", "priority")
        }
        options = {name: value for name, value in own.items() if value is not None} | step.options
        return dict(self._app.amqp.router.route(options, step.task, step.args, step.kwargs, task))

    def _queue_name(self, route: dict[str, Any]) -> str:
        """A route always names a queue, but an exchange or a routing key may lead elsewhere."""
        queue, key = route.get("queue"), route.get("routing_key")
        exchange = getattr(route.get("exchange"), "name", route.get("exchange"))
        if queue is None:
            return ""
        own = getattr(queue.exchange, "name", "")
        if not (exchange and key) and getattr(queue.exchange, "type", "direct") == "direct":
            return str(queue.name)
        wanted = exchange or own, key or queue.routing_key
        bound = (
            each.name
            for each in (queue, *self._app.amqp.queues.values())
            if (getattr(each.exchange, "name", ""), each.routing_key) == wanted
        )
        return str(next(bound, ""))


def retry_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return those options of a ``self.retry`` that a later copy of it must have too."""
    options = hooks.storable({k: v for k, v in given.items() if k not in _STORED_APART})
    if isinstance(expires := options.get("expires"), int | float) and expires:
        options["expires"] = utc_now() + timedelta(seconds=expires)
    return options


def report_errors(task: Any, address: ReportTo) -> None:
    """Give one task the error callback, which also tells its worker which job it belongs to."""
    _unlink(task, "link_error", FAILED_TASK)
    task.link_error(callback(task.app, FAILED_TASK, {"address": address}))


def callback(app: Any, name: str, named: dict[str, Any], serializer: str = "json") -> Any:
    options = signatures.callback_options(named["address"]["endpoint"], serializer)
    return canvas.Signature(name, kwargs=named, options=options, app=app)


def _unlink(task: Any, option: str, name: str) -> None:
    if links := maybe_list(task.options.get(option), scalars=(dict,)):
        task.options[option] = [each for each in links if each["task"] != name]


def _is_broadcast(route: dict[str, Any]) -> bool:
    exchange = getattr(route.get("queue"), "exchange", None)
    return "fanout" in (getattr(exchange, "type", None), route.get("exchange_type"))


def _with_paths(signature: Any, path: str = "") -> Iterator[tuple[Any, str]]:
    if signature.subtask_type not in CANVASES:
        yield signature, path
        return
    body = signature.kwargs.get("body") and canvases.parts(signature)[-1]
    for at, part in enumerate(canvases.parts(signature)):
        if signature.subtask_type == "chord":
            place = "s1." if part is body else f"s0.p{at}."
        else:
            place = f"{'s' if signature.subtask_type == 'chain' else 'p'}{at}."
        yield from _with_paths(part, path + place)
