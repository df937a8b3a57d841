"""What becomes of a locked row that was not handled: another try, a wait, or the failed list."""

import traceback
from collections.abc import Sequence
from datetime import timedelta
from itertools import groupby

from celery_sagas.api.errors import UnknownType, Unrecoverable
from celery_sagas.api.failures import failed_message
from celery_sagas.core.rows import MessageRow, OutboxRow, SagaRef, StoredMessage
from celery_sagas.engine.plan import Plan
from celery_sagas.engine.runtime import logger
from celery_sagas.engine.unit import Unit

LEASE = timedelta(seconds=1)

# Stepping back doubles from the first of these to the second.
_SHORTEST_STEP, _LONGEST_STEP = 0.02, 2.0
_LONGEST_ERROR = 32_768


def charge(unit: Unit, row: StoredMessage, refs: list[SagaRef] | None, error: Exception) -> bool:
    """Count a failed attempt. Returns True if the row stays claimed, to be tried again now.

    ``refs`` is None when this process could not tell which sagas the row is for.
    """
    settings, messages = unit.runtime.settings, unit.store.messages
    row.attempts += 1
    text = describe(error)
    round_is_over = row.attempts % (settings.immediate_retries + 1) == 0
    if not (round_is_over or isinstance(error, Unrecoverable | UnknownType)):
        messages.update([row.seq], attempts=row.attempts, error=text, leased_until=unit.now + LEASE)
        return True
    if isinstance(error, Unrecoverable) or row.rounds >= len(settings.retry_delays):
        park(unit, row, text)
        return False
    delay = settings.retry_delays[row.rounds]
    if refs is not None:
        unit.store.precedence.record([(row, refs)])
    _wait(unit, [row], delay, attempts=row.attempts, rounds=row.rounds + 1, error=text)
    logger.warning(
        "%s %s failed with %s, and is retried in %g s.",
        row.type,
        row.message_id,
        type(error).__name__,
        delay,
        extra=log_fields(row, refs),
    )
    return False


def step_back(unit: Unit, plans: Sequence[Plan]) -> None:
    """Send rows to the back of the queue, uncharged."""
    unit.store.precedence.record((plan.row, plan.refs) for plan in plans)
    rows = sorted((plan.row for plan in plans), key=lambda row: row.deferrals)
    for deferrals, group in groupby(rows, lambda row: min(row.deferrals, 10)):
        delay = min(_SHORTEST_STEP * 2**deferrals, _LONGEST_STEP)
        _wait(unit, list(group), delay, deferrals=deferrals + 1)


def park(unit: Unit, row: StoredMessage, error: str) -> None:
    store = unit.store
    if row.kind == "timeout" and not store.timeouts.set_status(
        row.meta["timeout_id"], row.message_id, "failed"
    ):
        store.messages.delete([row])
        return
    store.failed.park(row, error, unit.now)
    _announce(unit, row)


def park_new(unit: Unit, row: MessageRow, error: str, attempts: int) -> None:
    _announce(unit, unit.store.failed.add(row, error, unit.now, attempts))


def describe(error: BaseException) -> str:
    """The cause on the first line, then the traceback, with its middle cut if it is long."""
    cause = traceback.format_exception_only(error)[0].strip()[:2000]
    text = f"{cause}\n\n{''.join(traceback.format_exception(error))}"
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n[cut]\n{text[-half:]}"


def log_fields(row: MessageRow, refs: Sequence[SagaRef] | None = None) -> dict[str, object]:
    saga, key = refs[0] if refs else (row.saga_type, row.key)
    return {"saga": saga, "key": key, "message_id": row.message_id}


def _wait(unit: Unit, rows: list[StoredMessage], seconds: float, **values: object) -> None:
    at = unit.now + timedelta(seconds=seconds)
    announced = unit.mail.expect(at, unit.moment)
    seqs = [row.seq for row in rows]
    unit.store.messages.hand_back(seqs, available_at=at, announced=announced, **values)


def _announce(unit: Unit, row: StoredMessage) -> None:
    entry = failed_message(row)
    unit.mail.failed.append(entry)
    settings = unit.runtime.settings
    # A copy that the broker refused must not breed another.
    if settings.error_queue is None or row.meta.get("destination") == settings.error_queue:
        return
    headers = row.headers | {
        "celery_sagas.endpoint": settings.endpoint,
        "celery_sagas.message_id": entry.id,
        "celery_sagas.type": entry.type,
        "celery_sagas.error": entry.error[:4000],
        "celery_sagas.attempts": str(entry.attempts),
        "celery_sagas.failed_at": entry.failed_at.isoformat(),
    }
    meta = {"content_type": row.meta.get("content_type")}
    copy = OutboxRow(entry.id, "raw", entry.type, settings.error_queue, entry.body, headers, meta)
    unit.mail.add_outgoing(copy)
