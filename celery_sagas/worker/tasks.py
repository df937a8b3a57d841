"""The Celery tasks on ``<endpoint>``: the wake-up, and those that store what arrives."""

import reprlib
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, cast

from celery import Task, current_task
from celery.exceptions import Reject, SoftTimeLimitExceeded
from kombu.utils import json
from pydantic import TypeAdapter, ValidationError

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.codec import JSON
from celery_sagas.api.errors import InvalidArgument, problems
from celery_sagas.api.ids import new_id
from celery_sagas.api.settings import Settings
from celery_sagas.broker import callbacks, envelope, inbox, patches, unreadable
from celery_sagas.broker.events import SENDING_AS
from celery_sagas.broker.link import unsampled_trace
from celery_sagas.broker.returns import COUNT_HEADER
from celery_sagas.broker.signatures import FAILED_TASK, SENT_AS, SUCCEEDED_TASK
from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.reports import Failure
from celery_sagas.runtime import Runtime
from celery_sagas.tasks import envelopes, runs
from celery_sagas.worker.dropped import pass_on
from celery_sagas.worker.loop import Loop
from celery_sagas.worker.renewer import LeaseRenewer
from celery_sagas.worker.results import outcome_of
from celery_sagas.worker.tickets import Ticket

# What a wake-up that was not sent, but called, is to do in place of its usual turn.
_instead: ContextVar[Callable[[], None] | None] = ContextVar("wake_up_work", default=None)

_PAUSE_BEFORE_REQUEUE = 1.0
_MOST_TRIES = 300
_FAILURE = TypeAdapter(Failure)
_NO_DETAIL = "The task failed on a worker without celery-sagas. That worker's log has the error."

# Each is given a value, because Celery fills in None from the app's settings.
_OPTIONS: dict[str, Any] = {
    "rate_limit": 0,
    "autoretry_for": (),
    "retry_on_worker_lost": False,
    "typing": False,
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "store_eager_result": False,
    "track_started": False,
    "send_events": False,
}
_WAKE_OPTIONS = _OPTIONS | {"acks_late": False}
_STORING_OPTIONS = _OPTIONS | {
    "acks_late": True,
    "reject_on_worker_lost": True,
    # Or the app's task_time_limit, reached while the database stalls, would lose the message.
    "acks_on_failure_or_timeout": False,
    "acks_on_failure": False,
    "acks_on_timeout": False,
}


class Host(Protocol):
    """An endpoint, whose settings are read only when it is first used."""

    # Set in the main process of a worker that takes leases.
    renewer: LeaseRenewer | None

    @property
    def settings(self) -> Settings: ...

    @property
    def runtime(self) -> Runtime: ...

    @property
    def loop(self) -> Loop: ...

    def add_workflow_tasks(self, app: Any) -> None:
        """Give the app a task for each workflow, once all its own tasks have been imported."""

    def close(self) -> None: ...


class _StoringTask(Task):  # type: ignore[misc]
    """Not the app's base class, nor its annotations: an expiry or a hook's error loses messages.

    These tasks run no handler, so they need no context that the app sets up.
    """

    @classmethod
    def annotate(cls) -> None:
        """Leave out ``task_annotations``."""


def _keep_wake_options(task: Any, app: Any) -> None:
    """Celery calls this after it has laid ``task_annotations`` over the task's own options."""
    super(task, task).on_bound(app)
    for name, value in _WAKE_OPTIONS.items():
        setattr(task, name, value)


def register_tasks(app: Any, host: Host) -> None:
    def wake(outbox: bool = False) -> None:
        with host.runtime.database.across_tasks():
            if (work := _instead.get()) is None:
                host.loop.work(outbox)
            else:
                work()

    def receive(*arguments: Any, **named: Any) -> None:
        data = arguments[0] if len(arguments) == 1 and not named else [arguments, named]

        def accept(runtime: Runtime) -> None:
            inbox.accept_message(runtime, envelope.unwrap(data, runtime.settings.max_bytes))

        _store(host, "Envelope", data, accept)

    def received(*_: Any, address: Any = None, **__: Any) -> None:
        def accept(runtime: Runtime) -> None:
            runtime.commit(partial(envelopes.note_received, _checked(address).get("job") or ""))

        _store(host, "Envelope", {"address": address}, accept)

    def succeeded(
        result: Any = None, *_: Any, address: Any = None, task_id: Any = None, **__: Any
    ) -> None:
        def accept(runtime: Runtime) -> None:
            request = current_task.request
            serializer = str(request.kwargs.get(SENT_AS, "json"))
            checked, arrived = _checked(address), not request.is_eager
            own_id = checked["task_id"] if task_id is None else str(task_id)
            runs.accept_success(runtime, checked, own_id, is_eager=not arrived)
            if own_id == checked["task_id"]:
                row = outcome_of(runtime, app, checked, result, serializer, is_delivered=arrived)
                inbox.accept_outcomes(runtime, [(checked, row)])

        _store(host, "TaskSucceeded", {"result": result, "address": address}, accept)

    def failed(
        request: Any = None,
        error: Any = None,
        trace: Any = None,
        *_: Any,
        address: Any = None,
        how: Any = None,
        unstarted: Any = False,
        **__: Any,
    ) -> None:
        if isinstance(error, BaseException):
            # Celery runs an error callback that takes the exception on the task's own worker.
            pass_on(app, host.renewer, request, error, trace, address)
            return

        def accept(runtime: Runtime) -> None:
            text = str(error or _NO_DETAIL)[: callbacks.LONGEST_ERROR]
            # Format 2 has "unstarted" in place of "how".
            failure = _failure(text, how or {"is_unstarted": bool(unstarted)})
            is_eager = current_task.request.is_eager
            runs.accept_failure(
                runtime, _checked(address), str(request), failure, is_eager=is_eager
            )

        _store(host, "TaskFailed", {"error": error, "address": address}, accept)

    # The app's base class applies to the wake-up, as it may set up a context that handlers need.
    on_bound: Any = classmethod(_keep_wake_options)
    app.task(name=WAKE_TASK, shared=False, on_bound=on_bound, **_WAKE_OPTIONS)(wake)
    storing = {"base": _StoringTask, "shared": False, **_STORING_OPTIONS}
    app.task(name=envelope.RECEIVE_TASK, **storing)(receive)
    app.task(name=envelope.RECEIVED_TASK, **storing)(received)
    app.task(name=SUCCEEDED_TASK, **storing)(succeeded)
    app.task(name=FAILED_TASK, **storing)(failed)


def as_wake_up(app: Any, ticket: Ticket, work: Callable[[], None]) -> None:
    """Do the work as a wake-up, so that handlers have what the app sets up around its tasks."""
    task_id, token = new_id(), _instead.set(work)
    request: dict[str, Any] = {
        "id": task_id,
        "task": WAKE_TASK,
        "hostname": ticket["worker"],
        "delivery_info": {},
        "traceparent": unsampled_trace(),
        SENDING_AS: ticket["events_as"],
    }
    try:
        patches.bare_tracer(app.tasks[WAKE_TASK])(task_id, (False,), {}, request)
    finally:
        _instead.reset(token)


def refuse_result(runtime: Runtime, address: object, problem: str) -> None:
    """Fail a call whose result is too large or too deep even to be read."""
    inbox.accept_lost_result(runtime, _checked(address), problem)


def _store(host: Host, type_name: str, data: Any, accept: Callable[[Runtime], None]) -> None:
    """Store a broker message with ``accept``, or raise ``Reject`` to give it back to the broker.

    Any other exception would make Celery acknowledge, and so lose, the message.
    """
    try:
        for _ in range(_tries()):
            try:
                return _accept_or_park(host.runtime, type_name, data, accept)
            except Exception as error:
                problem = summary(error)
            time.sleep(_PAUSE_BEFORE_REQUEUE)
    except SoftTimeLimitExceeded as error:
        problem = summary(error)
    logger.warning("A message goes back to the broker, unstored. %s", problem)
    raise Reject(problem, requeue=True)


def _tries() -> int:
    """Return how often to try storing the current message before giving it back to the broker.

    A quorum queue drops a message that returns too often, so each return doubles the tries.
    """
    returns = current_task.request.get(COUNT_HEADER) if current_task else 0
    return (
        min(1 << min(returns, 20), _MOST_TRIES) if isinstance(returns, int) and returns > 0 else 1
    )


def _accept_or_park(
    runtime: Runtime, type_name: str, data: Any, accept: Callable[[Runtime], None]
) -> None:
    try:
        with runtime.database.across_tasks():
            accept(runtime)
    except InvalidArgument as problem:
        message_id = data.get("id") if isinstance(data, dict) else None
        body = _dumps(data).encode()
        unreadable.park(runtime, type_name, str(problem), body, {}, message_id, JSON)


def _checked(address: object) -> ReportTo:
    try:
        plain = isinstance(address, dict) and "job" in address and "call" not in address
        model = envelope.TaskAddress if plain else envelope.CallAddress
        return cast(ReportTo, model.model_validate(address).model_dump(exclude_none=True))
    except ValidationError as error:
        raise InvalidArgument(f"The call's address is not valid: {problems(error)}.") from None


def _failure(error: str, how: Any) -> Failure:
    try:
        return _FAILURE.validate_python({**how, "error": error})
    except (TypeError, ValidationError):
        raise InvalidArgument("The report of how the task failed is not valid.") from None


def _dumps(value: Any) -> str:
    try:
        return str(json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        # It came as a pickle, or is nested as deeply as the parser could go.
        return str(json.dumps(reprlib.repr(value)))
