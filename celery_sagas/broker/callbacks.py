"""The error callback of a followed task, which also tells a worker whom the task reports to."""

import sys
import traceback
from asyncio import CancelledError
from typing import Any, cast

from celery.exceptions import ChordError, Ignore, Reject, TimeLimitExceeded, WorkerLostError

from celery_sagas.api import codec
from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.errors import WorkflowFailed
from celery_sagas.broker.signatures import FAILED_TASK, callback_options
from celery_sagas.engine.reports import Failure
from celery_sagas.workflows import raised

LONGEST_ERROR = 8000
_LONGEST_MESSAGE = 2000
_LARGEST_EXCEPTION = 64 * 1024


def address_in(errbacks: Any) -> ReportTo | None:
    for errback in errbacks or ():
        if isinstance(errback, dict) and errback.get("task") == FAILED_TASK:
            address = (errback.get("kwargs") or {}).get("address")
            return cast(ReportTo, address) if isinstance(address, dict) else None
    return None


def send_failure(app: Any, address: ReportTo, task_id: str, failure: Failure) -> None:
    """Report a task's failure to its endpoint, through the broker."""
    how = {name: value for name, value in vars(failure).items() if value and name != "error"}
    signature = app.signature(
        FAILED_TASK, (task_id, failure.error), {"address": address, "how": how}
    )
    signature.apply_async(**callback_options(address["endpoint"]))


def failure_of(error: BaseException, address: ReportTo, trace: object = None) -> Failure:
    """Describe what a task raised, or what its worker raised in its place."""
    # For an exception that cannot be pickled, Celery passes a stand-in with the same traceback
    # but another class and text. The real one is still being handled.
    real = sys.exc_info()[1]
    if real is not None and real is not error and real.__traceback__ is error.__traceback__:
        error, trace = real, None
    try:
        text = str(error)
    except Exception as problem:
        text = f"(its __str__ raised {type(problem).__name__})"
    if isinstance(error, Ignore):
        return Failure("The task raised Ignore, so it has no result.", is_final=True)
    if isinstance(error, Reject):
        return Failure(
            f"The task rejected its message: {error.reason}"[:LONGEST_ERROR], is_final=True
        )
    trace = trace or (error.__traceback__ and "".join(traceback.format_exception(error)))
    is_cancelled = isinstance(error, CancelledError)
    details: dict[str, Any] = {
        "error_type": type(error).__name__,
        "message": text[:_LONGEST_MESSAGE],
    }
    expected = _expected_class(error, address)
    if expected and isinstance(error, Exception):
        stored = raised.stored(error, None)
        if stored and len(codec.plain_json(stored)) <= _LARGEST_EXCEPTION:
            details[raised.OF_TASK] = {"error": stored, "expected": expected}
    return Failure(
        f"{type(error).__name__}: {text}\n\n{trace or ''}"[:LONGEST_ERROR].strip(),
        is_unknown=is_cancelled or isinstance(error, TimeLimitExceeded | WorkerLostError),
        is_final=is_cancelled or bool(expected) or isinstance(error, ChordError | WorkflowFailed),
        details=details,
        is_cancelled=is_cancelled,
    )


def _expected_class(error: BaseException, address: ReportTo) -> dict[str, str] | None:
    """Return the nearest of the error's classes that the call lists in ``raises``."""
    listed = [tuple(each) for each in address.get("raises", ())]
    names = ((cls.__module__, cls.__qualname__) for cls in type(error).__mro__)
    return next(
        ({"module": module, "name": name} for module, name in names if (module, name) in listed),
        None,
    )
