"""The error callback of a called task, which also tells a worker whom the task reports to."""

import sys
import traceback
from typing import Any

from celery_sagas.broker.signatures import FAILED_TASK, callback_options

LONGEST_ERROR = 8000


def address_in(errbacks: Any) -> dict[str, Any] | None:
    for errback in errbacks or ():
        if isinstance(errback, dict) and errback.get("task") == FAILED_TASK:
            address = (errback.get("kwargs") or {}).get("address")
            return address if isinstance(address, dict) else None
    return None


def send_failure(
    app: Any, address: dict[str, Any], task_id: str, text: str, *, unstarted: bool = False
) -> None:
    """In the form of a callback that does not take the exception, so Celery queues it."""
    named = {"address": address, "unstarted": True} if unstarted else {"address": address}
    signature = app.signature(FAILED_TASK, (task_id, text), named)
    signature.apply_async(**callback_options(address["endpoint"]))


def describe(error: BaseException, trace: object) -> str:
    # For an exception that cannot be pickled, Celery passes a stand-in with the same traceback
    # but another class and text. The real one is still being handled.
    raised = sys.exc_info()[1]
    if raised is not None and raised is not error and raised.__traceback__ is error.__traceback__:
        error, trace = raised, "".join(traceback.format_exception(raised))
    try:
        text = str(error)
    except Exception as problem:
        text = f"(its __str__ raised {type(problem).__name__})"
    return f"{type(error).__name__}: {text}\n\n{trace or ''}"[:LONGEST_ERROR].strip()
