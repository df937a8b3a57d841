"""The Celery task that stands for a workflow in a signature.

It runs twice under one id. The first run stores the start and ends with ``Ignore``, so nothing
follows it. The second is its continuation, which returns the workflow's result or raises.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from celery import states
from celery.exceptions import Reject
from celery.result import EagerResult

from celery_sagas.api.errors import ConfigurationError, SagasError, WorkflowFailed
from celery_sagas.api.handle import SendOptions
from celery_sagas.api.hosts import host_of
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.outcomes import WAS_ERASED, Conclusion
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import Workflow
from celery_sagas.broker import callbacks
from celery_sagas.broker import workflow_signatures as signatures
from celery_sagas.broker.signatures import SUCCEEDED_TASK
from celery_sagas.broker.workflow_signatures import CONCLUSION
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.route import registered_saga
from celery_sagas.runs import continuations, operations
from celery_sagas.runs.waiting import wait_for
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.worker import delivery, eager

_ATTRIBUTE = "_celery_sagas_workflow_tasks"
_PAUSE_BEFORE_REQUEUE = 1.0
# The message is the only record of the start until that is stored.
_OPTIONS: dict[str, Any] = {
    "acks_late": True,
    "reject_on_worker_lost": True,
    "acks_on_failure_or_timeout": True,
    "acks_on_failure": True,
    "acks_on_timeout": False,
    "autoretry_for": (),
    "typing": False,
    # The workflow has logged its own error.
    "throws": (WorkflowFailed,),
}


class WorkflowTasks:
    """Gives an app its workflows' tasks, after the app's own, which keep their names."""

    def __init__(self, app: Any) -> None:
        self._app = app
        # Set if the app has an endpoint: what that has declared so far, and its runtime.
        self.declared: Callable[[], Registry] = Registry
        self.runtime: Callable[[], Runtime] | None = None
        self._wanted: dict[str, Workflow[..., Any]] = {}
        app.on_after_finalize.connect(self._finalized)

    def add_all(self, registry: Registry, *, is_last: bool = True) -> None:
        """Unless this ``is_last``, a name without a module is left free for a task to take."""
        for workflow in signatures.workflows_in(registry):
            for name in workflow.task_names(self._app):
                if is_last or "." in name:
                    self._add(name, workflow)

    def need(self, workflow: Workflow[..., Any]) -> None:
        """Add the task that its signatures name, without making the app read its settings."""
        name = workflow.task_names(self._app)[0]
        if not self._app.finalized:
            self._wanted[name] = workflow
        elif not self._add(name, workflow):
            raise ConfigurationError(
                f'The workflow {workflow.__name__} and a task are both named "{name}", so a '
                "signature could not tell them apart. Rename the task."
            )

    def _finalized(self, **_: Any) -> None:
        self.add_all(self.declared(), is_last=False)
        for name, workflow in self._wanted.items():
            self._add(name, workflow)

    def _runtime_of(self, workflow: Workflow[..., Any]) -> Runtime:
        if self.runtime and (own := self.runtime()).registry.saga(workflow.name):
            return own
        host: Any = host_of(workflow.__saga__)
        return cast(Runtime, host.runtime)

    def _add(self, name: str, workflow: Workflow[..., Any]) -> bool:
        if name not in self._app.tasks:
            # It has the app's base class, which may set up a context that the workflow is to keep.
            members = {"sagas_runtime": lambda task: self._runtime_of(task.sagas_workflow)}
            base = type("WorkflowTask", (_Methods, self._app.Task), members)
            options = _OPTIONS | {"sagas_workflow": workflow, "shared": False, "lazy": False}
            self._app.task(name=name, base=base, bind=True, **options)(_run)
        if is_ours := signatures.is_workflow(task := self._app.tasks[name]):
            task.sagas_workflow = workflow
        return is_ours


def tasks_of(app: Any) -> WorkflowTasks:
    if _ATTRIBUTE not in vars(app):
        setattr(app, _ATTRIBUTE, WorkflowTasks(app))
    return cast(WorkflowTasks, getattr(app, _ATTRIBUTE))


class _Methods:
    def apply(self: Any, *args: Any, **options: Any) -> Any:
        result = super().apply(*args, **options)  # type: ignore[misc]
        if result.state != states.IGNORED:
            return result
        return _Unfinished(result.id, self.sagas_workflow.name, states.PENDING)

    def on_failure(self: Any, error: Exception, *details: Any) -> None:
        """Have the result backend told of what becomes of a failed run."""
        request = self.request
        may_go_on = isinstance(error, WorkflowFailed) and error.status == "failed"
        is_stored = not request.is_eager and signatures.stores_results(
            self.app, request.ignore_result
        )
        if may_go_on and is_stored:
            runtime, options = self.sagas_runtime(), {"task_id": request.id}
            options |= {"reply_to": request.reply_to, "ignore_result": False}
            then = signatures.continuation(
                runtime.tasks, self.sagas_workflow.name, options, place=new_id()
            )
            try:
                with runtime.database.across_tasks():
                    continuations.follow_to_the_end(runtime, self.sagas_workflow.name, then)
            except Exception as problem:
                # If it escaped, Celery would call the error callbacks a second time.
                text = "The result of %s will stay a failure, even if it is retried. %s"
                logger.warning(text, request.id, summary(problem))
        super().on_failure(error, *details)  # type: ignore[misc]


class _Unfinished(EagerResult):  # type: ignore[misc]
    """What ``apply`` gives for a workflow that waits. An eager chain must not go on from it."""

    def ready(self) -> bool:
        return False

    def get(self, *args: Any, **options: Any) -> Any:
        raise _cannot_wait(self.result)

    wait = get


def _run(task: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = task.sagas_workflow.name
    if text := kwargs.get(CONCLUSION):
        given = Conclusion.load(text)
        if given.cause == WAS_ERASED:
            # Celery does not store a failure over a success. Some backends keep nothing to forget.
            with suppress(NotImplementedError):
                task.backend.forget(task.request.id)
        return given.result(name, task.app)
    runtime = task.sagas_runtime()
    begin = None if CONCLUSION in kwargs else partial(_start, task, runtime, args, kwargs)
    then = signatures.of_request(runtime.tasks, name, task.request)
    if task.request.is_eager and begin:
        conclusion = _run_here(task, runtime, then, *begin())
    else:
        try:
            with runtime.database.across_tasks():
                conclusion = continuations.join(runtime, name, then, begin, delivery.lease_of(task))
        except Exception as error:
            if not fault_of(error):
                raise
            logger.warning("The start of %s goes back to the broker. %s", name, summary(error))
            time.sleep(_PAUSE_BEFORE_REQUEUE)
            raise Reject(summary(error), requeue=True) from None
    if conclusion is None:
        raise delivery.Deferred
    return conclusion.result(name, task.app)


def _start(task: Any, runtime: Runtime, args: Any, kwargs: Any) -> tuple[Message, SendOptions]:
    name = task.sagas_workflow.name
    saga: Any = registered_saga(runtime.registry, name).cls
    headers = signatures.passed_headers(runtime.settings, task.request.headers)
    return saga.start_from_task(args, kwargs), SendOptions(id=task.request.id, headers=headers)


def _run_here(
    task: Any,
    runtime: Runtime,
    then: continuations.Continuation,
    start: Message,
    options: SendOptions,
) -> Conclusion | None:
    """``apply`` waits for the workflow. Under ``task_always_eager``, nothing else would run it."""
    name = task.sagas_workflow.name
    with eager.own_turn():
        wanted = operations.start(runtime, name, start, options, is_awaited=True)
    if runtime.pass_time or not task.app.conf.task_always_eager:
        wait_for(runtime, wanted, lambda seen: seen.update.ready, None)
    conclusion = continuations.join(runtime, name, then, None)
    is_last = any(each["task"] == SUCCEEDED_TASK for each in task.request.callbacks or ())
    if conclusion is None and callbacks.address_in(task.request.errbacks) and not is_last:
        # Raised here, it reaches the saga that has called the canvas.
        raise _cannot_wait(name)
    return conclusion


def _cannot_wait(name: str) -> SagasError:
    return SagasError(
        f"The workflow {name} has started and is waiting, and task_always_eager cannot wait for "
        "its result. Test what follows it with a Harness, or with a worker."
    )
