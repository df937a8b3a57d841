"""Finding a sender's context, and writing it as the headers of a message and reading it back."""

from collections.abc import Container, Mapping
from typing import Any

from kombu.utils import json

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.broker import exact, hooks
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.task_context import PREFIX, context_in

PROBE_TASK = "celery_sagas.context"
_NO_CONTEXT = (
    "The app's base class gave no context for a message, so the tasks that follow from it get the "
    "headers that it gives in the worker. If it adds a tenant, let it accept the task %s. %s"
)


def probe(app: Any) -> dict[str, Any] | None:
    """Return the headers that a task of the app's base class would get here, if it has hooks."""
    sent: list[hooks.RecordedTask] = []
    try:
        if PROBE_TASK not in app.tasks:
            app.task(name=PROBE_TASK, shared=False, lazy=False, ignore_result=True)(_never_run)
        if not hooks.exist(app, task := app.tasks[PROBE_TASK]):
            return None
        # No two are alike, in case the class drops duplicates. One that it puts off goes nowhere.
        options = {"task_id": new_id(), "producer": hooks.Nowhere()}
        hooks.run(app, task, PROBE_TASK, (options["task_id"],), {}, options, sent)
    except Exception as error:
        # The class may expect something of real tasks, and the message need not lead to any.
        # If it raised only after it had sent the task, the headers are known all the same.
        if not any(each.name == PROBE_TASK for each in sent):
            logger.warning(_NO_CONTEXT, PROBE_TASK, summary(error))
    return next((each.custom_headers for each in sent if each.name == PROBE_TASK), None)


def _never_run(*args: Any, **kwargs: Any) -> None:
    """The task that is shown to the hooks."""


def here(app: Any, but: Container[str] = ()) -> dict[str, str]:
    """Return the caller's context as message headers, ``but`` for those task headers."""
    if (headers := probe(app)) is None:
        return {}
    return write({name: headers[name] for name in headers if name not in but}) or {PREFIX: ""}


def write(headers: Mapping[str, Any]) -> dict[str, str]:
    """Return the message headers that stand for these task headers."""
    return {PREFIX + name: _text(name, value) for name, value in headers.items()}


def read(headers: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the task headers that a message's context stands for, or None if it has none."""
    if not (found := context_in(headers)):
        return None
    return {name.removeprefix(PREFIX): _value(found[name]) for name in found if name != PREFIX}


def _text(name: str, value: Any) -> str:
    """A value is written as JSON, unless it is text that cannot be taken for JSON."""
    if isinstance(value, str) and _value(value) == value:
        return value
    try:
        return str(json.dumps(value))
    except exact.ERRORS as error:
        raise InvalidArgument(
            f"This app gives its tasks a header {name!r:.80} that cannot be stored: {error}."
        ) from None


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except exact.ERRORS:
        return text
