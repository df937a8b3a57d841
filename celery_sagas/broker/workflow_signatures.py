"""The signatures of workflows: their task names, their starts and their continuations."""

from collections.abc import Mapping
from typing import Any

from celery import canvas
from celery.backends.base import DisabledBackend
from celery.utils.functional import maybe_list

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.registry import Registry
from celery_sagas.api.settings import Settings
from celery_sagas.api.workflow import Workflow, WorkflowState, continuation_name
from celery_sagas.broker import callbacks, capture, context
from celery_sagas.runs.continuations import Continuation

# The one keyword argument of a continuation. It is given a value when it is published.
CONCLUSION = "celery_sagas.conclusion"
# They have had their effect by the time that the workflow starts.
_SPENT = ("expires", "time_limit", "soft_time_limit", "origin")


def workflows_in(registry: Registry) -> list[Workflow[..., Any]]:
    classes = (each.cls for each in registry.workflows)
    return [each for cls in classes for each in getattr(cls, "__workflows__", {}).values()]


def workflow_named(app: Any, registry: Registry, name: str) -> type[WorkflowState] | None:
    """Return the workflow whose task has this name, unless an ordinary task has it."""
    if name in app.tasks and not is_workflow(app.tasks[name]):
        return None
    for each in workflows_in(registry):
        if name in each.task_names(app) and ("." in name or name == each.options.name):
            return getattr(registry.saga(each.name), "cls", None)
    return None


def is_workflow(task: Any) -> bool:
    return isinstance(getattr(task, "sagas_workflow", None), Workflow)


def stores_results(app: Any, ignore_result: bool | None) -> bool:
    is_ignored = app.conf.task_ignore_result if ignore_result is None else ignore_result
    return not (is_ignored or isinstance(app.backend, DisabledBackend))


def passed_headers(settings: Settings, headers: Mapping[str, Any] | None) -> dict[str, str]:
    """Return those of a task's headers that ``sagas_propagate_headers`` names."""
    return {k: str(v) for k, v in (headers or {}).items() if k in settings.propagate_headers}


def of_request(codec: Any, name: str, request: Any) -> Continuation:
    """Return the continuation of a task that a worker is running."""
    options = {k: v for k, v in request.as_execution_options().items() if k not in _SPENT}
    options["ignore_result"] = request.ignore_result
    options["shadow"] = request.shadow or request.get("task")
    options["priority"] = (request.delivery_info or {}).get("priority")
    address = callbacks.address_in(request.errbacks)
    place = f"{request.group}/{request.group_index}" if request.group else ""
    job = None if address is None else address.get("job", "")
    return continuation(codec, name, options, place=place, job=job)


def of_call(codec: Any, name: str, task_id: str, given: Mapping[str, Any]) -> Continuation:
    """Return the continuation for ``apply_async``. Its callbacks get the caller's context."""
    options: dict[str, Any] = {"task_id": task_id, "reply_to": codec.app.thread_oid}
    options["ignore_result"] = given.get("ignore_result")
    for option in ("link", "link_error"):
        links = maybe_list(given.get(option), scalars=(dict, str)) or []
        if not all(isinstance(each, dict) and "task" in each for each in links):
            raise InvalidArgument(f"{option}= takes a signature such as task.s(), or a list.")
        if links:
            options |= {option: list(links), "headers": context.probe(codec.app)}
    return continuation(codec, name, options)


def continuation(
    codec: Any, name: str, options: Mapping[str, Any], *, place: str = "", job: str | None = None
) -> Continuation:
    """Return a continuation with these options, for the workflow that has this stored name."""
    task = continuation_name(name)
    body = continuation_body(codec, task, options)
    return Continuation(options["task_id"], task, body, place, job)


def continuation_body(codec: Any, task: str, options: Mapping[str, Any]) -> bytes:
    kept = {key: value for key, value in options.items() if value is not None}
    kept |= {capture.MARK: {}, "kwargsrepr": "{...}"}
    body: bytes = codec.dumps(canvas.Signature(task, (), {CONCLUSION: None}, kept, app=codec.app))
    return body
