"""Timeouts as users see them, and requests to change one."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message
from celery_sagas.api.times import When

OVERDUE_AFTER = timedelta(minutes=5)
# The type of the timeout behind a workflow's sleep, which wakes the workflow even if cancelled.
SLEEP = "flow.sleep"


@dataclass(frozen=True)
class Timeout:
    """Describes a pending timeout, as it stood when it was read."""

    id: str
    version: int
    due_at: datetime
    name: str | None
    type: str
    message: Message | None
    """The timeout's message. It is None if this process lacks its class, or it no longer fits."""
    payload: bytes
    content_type: str
    saga_type: str
    saga_id: str
    key: str
    overdue: bool
    """It is five minutes or more past its due time."""
    failed: bool
    """Whether its handler has used up its retries, so that the timeout is in the failed list."""
    cron: str | None = None
    """The rule by which it repeats, if it does."""
    zone: str | None = None
    paused: bool = False
    """Its saga is paused or has failed, so it cannot fire until that goes on."""


@dataclass(frozen=True)
class ChangeRequest:
    """A change to one timeout, from a handler, ``sagas.timeouts`` or the satellite."""

    change: Literal["Reschedule", "Cancel"]
    timeout_id: str | None
    # None keeps what the timeout has.
    due: When | None = None
    payload: bytes | None = None
    content_type: str = codec.JSON
    type: str | None = None
    expected_version: int | None = None
    operation_id: str | None = None
    actor: str | None = None
    reason: str | None = None


def timeout_id(timeout: object) -> str:
    """The id that a ``Timeout``, a UUID or text in any letter case stands for."""
    if isinstance(timeout, Timeout):
        return timeout.id
    if isinstance(timeout, Message | type):
        raise InvalidArgument(
            "A timeout is identified by the Timeout that request_timeout or find_timeouts "
            "returned, by its id, or by name=; not by its message."
        )
    return check_name("A timeout id", str(timeout).strip().lower())
