"""From what went wrong in a transaction to what happens to each of its rows."""

import logging
import traceback
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Literal, NamedTuple

from celery_sagas.api.errors import UnknownType, Unrecoverable
from celery_sagas.api.ids import new_id
from celery_sagas.api.outcomes import WAS_ERASED
from celery_sagas.api.settings import Settings
from celery_sagas.engine import asks, journal, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Finish, HandBack, Park, Publish, RenewClaim
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.quoted_errors import errors_behind, without_quotes
from celery_sagas.engine.route import Received, ReceivedByLookup, Routed, intended
from celery_sagas.engine.rows import Address, Cause, MessageRow, StoredMessage, TaskRow, but

logger = logging.getLogger("celery_sagas")

# Stepping back doubles from the first of these to the second.
_SHORTEST_STEP, _LONGEST_STEP = 0.02, 2.0
_LONGEST_ERROR, _LONGEST_REASON = 32_768, 4096
# Far more than a run of real outages or collisions would bring one message.
MOST_DISCONNECTS, MOST_CONFLICTS = 10, 100
MOST_DEATHS = 3


class Trouble(Enum):
    OUTAGE = auto()  # The database failed before any handler ran.
    BUSY_SAGA = auto()  # Someone else holds one of the sagas' locks.
    UNBLAMED = auto()  # The write or the commit failed.
    DISCONNECTED = auto()  # The connection was lost during or after a handler.
    CONFLICT = auto()  # This transaction lost a deadlock or gave up on a lock.
    NEWER_STATE = auto()  # The state needs code that is still being rolled out.
    SUSPECTED = auto()  # A handler failed, perhaps over what an earlier one left behind.
    REJECTED = auto()  # A handler refused its message.
    FAILED = auto()  # A handler raised, ran out of time or ended the transaction.


Remedy = Literal[
    "hand back",  # for any worker to claim; this worker's turn ends
    "go around",  # the rows of busy sagas step back, and the others run again
    "one by one",  # every row runs again, alone and uncharged
    "alone",  # the culprit runs again alone and uncharged; its mates run again together
    "step back",  # it waits a little, uncharged; its mates run again together
    "count conflict",  # it steps back, or is charged once it has had too many
    "count disconnect",  # the same
    "reject",  # it is finished, or runs again for its other receivers; so do its mates
    "charge",  # it spends an attempt; its mates run again together
]


class Rule(NamedTuple):
    in_a_batch: Remedy
    alone: Remedy


RECOVERY = {
    Trouble.OUTAGE: Rule("hand back", "hand back"),
    Trouble.BUSY_SAGA: Rule("go around", "go around"),
    Trouble.UNBLAMED: Rule("one by one", "charge"),
    Trouble.DISCONNECTED: Rule("count disconnect", "count disconnect"),
    Trouble.CONFLICT: Rule("one by one", "count conflict"),
    Trouble.NEWER_STATE: Rule("step back", "step back"),
    Trouble.SUSPECTED: Rule("alone", "charge"),
    Trouble.REJECTED: Rule("reject", "reject"),
    Trouble.FAILED: Rule("charge", "charge"),
}


def is_spent(
    settings: Settings, row: StoredMessage, routed: Routed | None, error: Exception
) -> bool:
    """Whether the attempt that has met this error is the row's last."""
    if (routed and routed.is_hopeless) or isinstance(
        error, (Unrecoverable, *settings.unrecoverable)
    ):
        return True
    if asked := [each.attempts for each in routed.limits if each.attempts] if routed else []:
        return row.attempts + 1 >= min(asked)
    return _ends_round(settings, row, error) and row.rounds >= len(settings.retry_delays)


def _ends_round(settings: Settings, row: StoredMessage, error: Exception) -> bool:
    is_last = (row.attempts + 1) % (settings.immediate_retries + 1) == 0
    return is_last or isinstance(error, UnknownType)


def give_up_unrouted(draft: Draft, row: StoredMessage, text: str, error: Exception) -> None:
    """Give up a row that could not be routed. It is listed under the sagas that it names."""
    if row.meta.parent:
        # It can start no saga, so it is the call that has failed.
        fail_parent(draft, row, text.partition("\n")[0])
        draft.add(Finish(row))
    else:
        # After any other error, such as running out of time, users' code is not run again.
        is_invalid = isinstance(error, Unrecoverable)
        park(draft, row, text, error, _sagas_named(draft, row) if is_invalid else None)


def _sagas_named(draft: Draft, row: StoredMessage) -> list[Address]:
    inputs = intended(draft.setup.registry, row)
    holders = draft.reader.holders([each for each in inputs if isinstance(each, ReceivedByLookup)])
    keyed = [each.addresses[0] for each in inputs if isinstance(each, Received)]
    return [*keyed, *sorted(address for found in holders.values() for address in found)]


def charge(
    draft: Draft, row: StoredMessage, routed: Routed | None, error: Exception, text: str, late: bool
) -> bool:
    """Count a failed attempt that is not the last. Returns True if it is to be tried again now.

    A row that was ``late``, and so stopped, goes behind its batch mates.
    """
    settings, attempts = draft.setup.settings, row.attempts + 1
    delays, addresses = settings.retry_delays, routed.addresses if routed else None
    values = {"attempts": attempts, "error": text}
    _note(
        draft, but(row, attempts=attempts), primary(draft, addresses or row.sagas), "failed", text
    )
    if not _ends_round(settings, row, error):
        draft.add(
            HandBack(row, _SHORTEST_STEP, addresses, values) if late else RenewClaim(row, values)
        )
        return not late
    delay = delays[min(row.rounds, len(delays) - 1)] if delays else 0
    draft.add(HandBack(row, delay, addresses, values | {"rounds": row.rounds + 1}))
    names, fields = (row.type, row.message_id, type(error).__name__), log_fields(row, addresses)
    logger.warning("%s %s failed with %s, and is retried in %g s.", *names, delay, extra=fields)
    return False


def without_rejecter(routed: Routed, error: Exception) -> StoredMessage | None:
    """The row to run again for its other receivers. An asker or a parent hears one answer only."""
    row = routed.row
    if routed.rejecter is None or row.meta.ask or row.meta.parent:
        return None
    rejections = {**row.meta.rejections, routed.rejecter: reason_without_quotes(error)}
    return but(row, meta=replace(row.meta, rejections=rejections))


def reject(draft: Draft, routed: Routed, error: Exception) -> None:
    row, reason = routed.row, reason_for(error)
    note_rejection(draft, row, routed.addresses, reason_without_quotes(error), reason)
    if ask := row.meta.ask:
        asks.reject(
            draft, ask, type(error), reason, next(iter(primary(draft, routed.addresses)), None)
        )
    fail_parent(draft, row, f"{row.type} was rejected: {reason}")
    draft.add(Finish(row))


def note_rejection(
    draft: Draft, row: MessageRow, sagas: Sequence[Address], reason: str, whole_reason: str = ""
) -> None:
    """Tell the sagas' journals. Only a full one keeps the body and the whole reason."""
    for address in primary(draft, sagas) or [Address("", row.type)]:
        is_full = journal.is_full(draft, address.saga_type)
        cause = Cause(row.type, row.message_id, None, (is_full and whole_reason) or reason)
        journal.note(
            draft, address, "rejected", cause, body=None if reason == WAS_ERASED else row.body
        )


def reason_for(rejection: Exception) -> str:
    return str(rejection)[:_LONGEST_REASON]


def reason_without_quotes(rejection: Exception) -> str:
    return without_quotes(reason_for(rejection), errors_behind(rejection))


def step_back(draft: Draft, routed: Routed, why: str, level: int = 0, **counts: int) -> None:
    """Send a row to the back of the queue, uncharged. A long wait is logged ever less often."""
    row, times = routed.row, routed.row.deferrals + 1
    delay = min(_SHORTEST_STEP * 2 ** min(row.deferrals, 10), _LONGEST_STEP)
    if routed.blocked_until:
        delay = max(delay, (routed.blocked_until - draft.now).total_seconds())
    draft.add(HandBack(row, delay, routed.addresses, {"deferrals": times, **counts}))
    if times.bit_count() == 1 and (level := level or (logging.WARNING if times >= 16 else 0)):
        names, fields = (row.type, row.message_id), log_fields(row, routed.addresses)
        logger.log(level, "%s %s waits, on try %d. %s", *names, times, why, extra=fields)


def park(
    draft: Draft,
    row: StoredMessage,
    error: str,
    cause: BaseException | None = None,
    addresses: list[Address] | None = None,
) -> None:
    if row.kind == "timeout":
        stored = draft.reader.read_timeouts([str(row.meta.timeout_id)], lock=True)
        if not (stored and stored[0].trigger_id == row.message_id):
            draft.add(Finish(row))
            return
    if addresses and not row.address:
        row = but(row, meta=replace(row.meta, failed_for=primary(draft, addresses)))
    _note(draft, row, row.sagas, "parked", error)
    _tell_askers(draft, row, error.partition("\n")[0])
    draft.add(Park(but(row, error=error, failed_at=draft.now, available_at=None), cause, addresses))
    settings = draft.setup.settings
    # A copy that the broker refused must not breed another.
    destination = row.meta.outgoing and row.meta.outgoing.destination
    if settings.error_queue in (None, destination):
        return
    headers = row.headers | {
        "celery_sagas.endpoint": settings.endpoint,
        "celery_sagas.message_id": row.message_id,
        "celery_sagas.type": row.type,
        "celery_sagas.error": error[:4000],
        "celery_sagas.attempts": str(row.attempts),
        "celery_sagas.failed_at": draft.now.isoformat(),
    }
    meta = TaskMeta(content_type=row.meta.content_type)
    copy = TaskRow(row.message_id, "raw", row.type, settings.error_queue, row.body, headers, meta)
    draft.add(Publish(copy.caused_by(next(iter(row.sagas), None))))


def _tell_askers(draft: Draft, row: StoredMessage, error: str) -> None:
    """Fail the row's own ask and, for a saga's own input, the asks that wait for that saga."""
    first = next(iter(row.sagas), None)
    asks.fail_for_now(draft, row.meta.ask, f"is in the failed list. {error}", first)
    if row.address and row.kind in ("timeout", "outcome", "control"):
        locked = draft.sagas.get(row.address)
        for saga in [locked] if locked else draft.reader.read_sagas([row.address]):
            for ask in saga.meta.asks if saga.is_live(row.saga_id) else ():
                why = f"waits for {row.type}, which is in the failed list. {error}"
                asks.fail(draft, ask, why, row.address)


def primary(draft: Draft, addresses: Sequence[Address]) -> list[Address]:
    """One address for each saga, leaving out its aliases' and those of lookups."""
    known = ((draft.setup.registry.saga(each.saga_type), each) for each in addresses)
    found = {(saga.name, each.key): each for saga, each in reversed(list(known)) if saga}
    return list(reversed(found.values()))


def _note(draft: Draft, row: StoredMessage, sagas: list[Address], event: str, error: str) -> None:
    for address in sagas:
        cause, body = Cause(row.type, row.message_id), row.body if event == "parked" else None
        details = {"attempt": row.attempts, "error": journal.error_line(draft, address[0], error)}
        journal.note(draft, address, event, cause, saga_id=row.saga_id, body=body, **details)


def fail_parent(draft: Draft, row: MessageRow, why: str) -> None:
    """Tell the saga that called this message, if any did, that there will be no child."""
    if parent := row.meta.parent:
        here = draft.setup.settings.endpoint
        draft.add(reports.addressed(reports.failure(parent, why), parent, here, row.address))


def describe(error: BaseException) -> str:
    """The cause on the first line, then the traceback, with its middle cut if it is long."""
    cause = traceback.format_exception_only(error)[0].strip()[:2000]
    text = f"{cause}\n\n{''.join(traceback.format_exception(error))}"
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n[cut]\n{text[-half:]}"


def summary(error: BaseException) -> str:
    """One line about an outage, with none of the statement or its parameters."""
    cause = getattr(error, "orig", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"


def in_ascii(text: str) -> str:
    """Escape all but ASCII, so that a connection with any character set can store the text."""
    return text.encode("ascii", "backslashreplace").decode()


def log_fields(row: MessageRow, addresses: Sequence[Address] | None = None) -> dict[str, object]:
    saga, key = addresses[0] if addresses else (row.saga_type, row.key)
    return {"saga": saga, "key": key, "message_id": row.message_id}


def park_new(
    draft: Draft, row: MessageRow, error: str, attempts: int = 1, cause: Exception | None = None
) -> None:
    stored = draft.reader.add_claimed(row, new_id(), draft.now)
    park(draft, but(stored, attempts=attempts), error, cause)
