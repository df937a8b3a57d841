"""Turning a stored signature into the request that the broker would have delivered."""

from collections.abc import Container
from typing import Any, NamedTuple

from celery import Task
from celery.utils.functional import maybe_list

from celery_sagas.api.addresses import ReportTo
from celery_sagas.broker import capture, exact, patches, signatures
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.broker.workflow_signatures import is_workflow
from celery_sagas.engine.canvas import Line

# What only a worker's main process can heed, whether it is an option or an attribute of the task.
_FOR_THE_POOL = ("time_limit", "soft_time_limit", "rate_limit", "expires")
_IN_A_CANVAS = ("chain", "chord", "group_id")


class NotInline(Exception):
    """The task must go through the broker. The text says why, and follows "because"."""


class InlineTask(NamedTuple):
    task: Any
    # Those of Celery's tracer.
    args: Any
    kwargs: dict[str, Any]
    request: dict[str, Any]
    # Where the broker would have had it.
    line: Line


def received(
    codec: FollowedTasks, body: bytes, address: ReportTo, worker: str, queues: Container[str]
) -> InlineTask:
    """Build the task's request, or raise ``NotInline``. The worker consumes the ``queues``."""
    app = codec.app
    signature = signatures.load(app, body)
    if signature.subtask_type or capture.sent_with(signature):
        raise NotInline("it is more than one task")
    task = app.tasks.get(signature.task)
    if task is None or patches.bare_tracer(task) is None:
        raise NotInline("it is not registered in this worker")
    codec.link(signature, address)
    options = codec.route(signature)
    _check(task, options, line := codec.line_of(options), queues)
    args, kwargs = list(signature.args), signature.kwargs
    if not exact.is_json(serializer := signatures.serializer_of(app, signature)):
        if not exact.accepts(app, serializer):
            raise NotInline(f"this worker does not accept {serializer}")
        args, kwargs = exact.delivered((args, kwargs), serializer)
    options.setdefault("ignore_result", task.ignore_result)
    options["shadow"] = options.get("shadow") or task.shadow_name(args, kwargs, options)
    links = {
        "callbacks": maybe_list(options["link"]),
        "errbacks": maybe_list(options["link_error"]),
    }
    message = app.amqp.as_task_v2(name=task.name, args=args, kwargs=kwargs, **options | links)
    request = {
        **message.headers,
        **(options.get("headers") or {}),
        **message.properties,
        **message.body[2],
        "properties": message.properties,
        "hostname": worker,
        "is_eager": False,
        "delivery_info": {
            "exchange": "",
            "routing_key": line.queue,
            "priority": options.get("priority"),
            "redelivered": False,
        },
    }
    return InlineTask(task, args, kwargs, request, line)


def _check(task: Any, options: dict[str, Any], line: Line, queues: Container[str]) -> None:
    for name in _FOR_THE_POOL:
        if options.get(name) or getattr(task, name):
            raise NotInline(f"it has a {name}" if name != "expires" else "it expires")
    if any(map(options.get, _IN_A_CANVAS)):
        raise NotInline("it is more than one task")
    if is_workflow(task):
        raise NotInline("it starts a workflow")
    if task.Request != Task.Request:
        raise NotInline("it has a Request class of its own")
    if line.queue not in queues:
        raise NotInline(
            f"this worker does not consume its queue, {line.queue or 'which is unknown'}"
        )
