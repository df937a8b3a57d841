"""Followed tasks whose end only a worker's main process sees."""

from contextlib import suppress
from typing import Any, Protocol

from celery import signals
from celery.exceptions import ChordError, TimeLimitExceeded, WorkerLostError

from celery_sagas.broker import callbacks
from celery_sagas.engine.recovery import summary
from celery_sagas.engine.reports import Failure
from celery_sagas.worker.delivery import is_reported_here
from celery_sagas.worker.renewer import LeaseRenewer

_KILLED = (WorkerLostError, TimeLimitExceeded)


class _Host(Protocol):
    renewer: LeaseRenewer | None


def pass_on(
    app: Any,
    renewer: LeaseRenewer | None,
    request: Any,
    error: BaseException,
    trace: Any,
    address: Any,
) -> None:
    """Report an error that Celery has given to our error callback, on the task's own worker."""
    if is_reported_here(request):
        return
    failure = callbacks.failure_of(error, address, trace)
    if isinstance(error, ChordError) and any(each.__name__ in failure.error for each in _KILLED):
        return  # The member that was killed has an error callback of its own.
    if isinstance(error, _KILLED) and renewer and "job" in address:
        if request.chord:
            # Or a backend that polls would take its old failure for the chord's.
            with suppress(Exception):
                app.backend.forget(request.id)
        is_death = isinstance(error, WorkerLostError) or _is_requeued(app, request, address)
        if renewer.note_stop(request, address, failure, is_death=is_death):
            return
    callbacks.send_failure(app, address, request.id, failure)


def _is_requeued(app: Any, request: Any, address: dict[str, Any]) -> bool:
    """Whether an enqueued task has asked Celery to run it again after a hard time limit."""
    task = app.tasks.get(request.task)
    if "call" in address or task is None or not task.acks_late:
        return False
    return not getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)


class DroppedTasks:
    """Reports the tasks that Celery drops without running their error callbacks.

    The worker's set-up holds it, as signals keep weak references.
    """

    def __init__(self, app: Any, host: _Host) -> None:
        self._app = app
        self._host = host
        signals.task_revoked.connect(self._revoked)
        signals.task_unknown.connect(self._unknown)

    def _revoked(
        self, sender: Any, request: Any, terminated: bool, expired: bool, **_: Any
    ) -> None:
        if sender.app is not self._app or not (address := callbacks.address_in(request.errbacks)):
            return
        if terminated:
            text = "The task was revoked, and terminated while it ran."
        else:
            text = f"The task {'expired' if expired else 'was revoked'} before it started."
        failure = Failure(
            text,
            terminated,
            is_final=True,
            is_unstarted=not terminated,
            is_cancelled=True,
            is_revoked=not expired,
        )
        renewer = self._host.renewer
        if not (terminated and renewer and renewer.note_stop(request, address, failure)):
            callbacks.send_failure(self._app, address, request.id, failure)

    def _unknown(self, sender: Any, message: Any, name: str, id: str, **_: Any) -> None:
        if sender.app is not self._app:
            return
        try:
            body = message.decode()
            embedded = body if isinstance(body, dict) else body[2]
            address = callbacks.address_in(embedded["errbacks"])
        except Exception as error:
            self.unreadable(sender, message, error)
            return
        if address:
            text = f"The task {name} is not registered in the worker {sender.hostname}."
            callbacks.send_failure(self._app, address, id, Failure(text, is_unstarted=True))

    def unreadable(self, consumer: Any, message: Any, error: Exception) -> None:
        """Its address is in its body, so only the database can tell whether it is followed."""
        task_id, name = map((message.headers or {}).get, ("id", "task"))
        if (renewer := self._host.renewer) and isinstance(task_id, str):
            text = (
                f"The worker {consumer.hostname} cannot read {name!s:.200}. {summary(error):.500}"
            )
            renewer.note_unreadable(task_id, Failure(text, is_unstarted=True))
