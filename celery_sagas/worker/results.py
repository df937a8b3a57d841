"""Turning what a called task returned into its call's outcome."""

from typing import Any

from celery_sagas.api import results
from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.codec import plain_json
from celery_sagas.api.limits import largest_kept
from celery_sagas.broker import exact
from celery_sagas.engine import reports
from celery_sagas.engine.rows import MessageRow
from celery_sagas.runtime import Runtime


def outcome_of(
    runtime: Runtime,
    app: Any,
    address: ReportTo,
    result: Any,
    serializer: str,
    *,
    is_delivered: bool,
) -> MessageRow | None:
    """Return the message that gives a saga its task's result, or None if no saga called the task.

    A result that cannot be stored is a failure, as it is for a result backend. One that has not
    come through the broker is first given the form in which it would have.
    """
    if "call" not in address:
        return None
    most = largest_kept(runtime.settings.max_bytes)
    try:
        result = result if is_delivered else exact.delivered(result, serializer)
        for_undo = exact.dumps(app, result, serializer) if address["keep_result"] else b"null"
        data, shapes = results.split(result)
        if (size := max(len(for_undo), len(plain_json(data)))) > most:
            raise ValueError(f"it is {size} bytes, and the limit is {most}")
    except exact.ERRORS as error:
        return reports.lost_result(address, f"{error}.").row
    return reports.success(address, data, for_undo.decode(), shapes).row
