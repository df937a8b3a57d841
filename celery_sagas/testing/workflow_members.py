"""Doing for a workflow's task in a harness what a worker would."""

import inspect
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.utils.functional import arity_greater, maybe_list

from celery_sagas.api.errors import InvalidArgument, WorkflowFailed
from celery_sagas.api.handle import SendOptions
from celery_sagas.api.outcomes import Conclusion
from celery_sagas.broker import workflow_signatures as signatures
from celery_sagas.broker.signatures import FAILED_TASK, SUCCEEDED_TASK
from celery_sagas.engine.sender import Sender
from celery_sagas.operations import callers
from celery_sagas.runs import continuations
from celery_sagas.runtime import Runtime
from celery_sagas.tasks.runs import Run
from celery_sagas.testing.recorder import PublishedTask
from celery_sagas.worker.delivery import Deferred


def run(runtime: Runtime, task: PublishedTask, lease: Run) -> tuple[Any, Exception | None]:
    """Return the task's result or its error, and enqueue its callbacks. ``Deferred`` is neither."""
    try:
        result = _result(runtime, task, lease)
    except Deferred as deferred:
        return None, deferred
    except (InvalidArgument, WorkflowFailed) as error:
        _call_back(runtime, task.options.get("link_error"), Context(id=task.id), error, None)
        return None, error
    _call_back(runtime, task.options.get("link"), result)
    return result, None


def _result(runtime: Runtime, task: PublishedTask, lease: Run) -> Any:
    codec: Any = runtime.tasks
    saga = signatures.workflow_named(codec.app, runtime.registry, task.name)
    assert saga is not None
    name = saga.__workflow__.name
    if text := task.kwargs.get(signatures.CONCLUSION):
        return Conclusion.load(text).result(name, codec.app)
    links = {option: task.options.get(option) for option in ("link", "link_error")}
    then = signatures.continuation(codec, name, {"task_id": task.id, **links}, job=lease.job_id)
    conclusion = continuations.join(
        runtime,
        name,
        then,
        lambda: (
            saga.start_from_task(task.args, task.kwargs),
            SendOptions(headers=signatures.passed_headers(runtime.settings, task.headers)),
        ),
        lease,
    )
    if conclusion is None:
        raise Deferred
    return conclusion.result(name, codec.app)


def _call_back(runtime: Runtime, links: Any, *given: Any) -> None:
    """``given`` is the result, or else the request, the error and its traceback."""
    codec: Any = runtime.tasks
    theirs = (e for e in maybe_list(links) or () if e["task"] not in (SUCCEEDED_TASK, FAILED_TASK))
    for link in map(codec.app.signature, theirs):
        is_inline = len(given) > 1 and _takes_the_error(codec.app.tasks.get(link.task))
        if is_inline:
            link(*given)
        else:
            callback = link.clone((given[0].id if len(given) > 1 else given[0],))
            callers.post(runtime, None, partial(Sender.enqueue, signature=callback))


def _takes_the_error(task: Any) -> bool:
    """Return whether Celery would call this error callback itself, and not send it an id."""
    function = getattr(task, "run", None)
    return inspect.isfunction(function) and arity_greater(function, 1)
