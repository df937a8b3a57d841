"""Everything that a step can do, as values. None of it is written before the commit."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any

from celery_sagas.api.events import Event
from celery_sagas.api.outcomes import Conclusion
from celery_sagas.api.scopes import Ending
from celery_sagas.api.times import When
from celery_sagas.engine.meta import AbortMessage, SagaMeta
from celery_sagas.engine.rows import (
    Address,
    AnswerRow,
    CallRow,
    MailRow,
    MessageRow,
    PageRow,
    SagaRow,
    StoredMessage,
    TaskRow,
    TaskState,
    TimeoutRow,
    Values,
)


class Effect:
    __slots__ = ()


# Sending


@dataclass(slots=True)
class Post(Effect):
    """Store a message for this endpoint. With ``once``, not if its id has been seen."""

    row: MessageRow
    due: When | None = None
    expires: When | None = None
    once: bool = False


@dataclass(slots=True)
class Publish(Effect):
    """Store a row in ``tasks``. It replaces one that has its key or, if it is unique, its id."""

    row: TaskRow
    due: When | None = None
    expires: When | None = None


@dataclass(slots=True)
class EndJob(Effect):
    """End it now, even if one of its tasks is running."""

    id: str
    state: TaskState = "cancelled"


@dataclass(slots=True)
class CancelJob(Effect):
    """Let none of its tasks start any more. It ends when none is running."""

    id: str


@dataclass(slots=True)
class Unschedule(Effect):
    key: str


@dataclass(slots=True)
class SetUnique(Effect):
    """Say which jobs have a locked unique key, in the order in which they run."""

    key: str
    ids: tuple[str, ...]


@dataclass(slots=True)
class Answer(Effect):
    """Tell an asker. For one that has withdrawn, this deletes the row."""

    row: AnswerRow


@dataclass(slots=True)
class SetStart(Effect):
    """Store the row that a handle reads, or change it unless its run has ended."""

    row: AnswerRow


@dataclass(slots=True)
class EndStarts(Effect):
    """Give a run's ending and outcome to the rows of all the starts that follow it."""

    row: AnswerRow


@dataclass(slots=True)
class Defer(Effect):
    """Store a continuation, unless one has its id. If it has its conclusion, it is due."""

    row: TaskRow


@dataclass(slots=True)
class Continue(Effect):
    """Make due the continuations of one start, or of all the starts that follow a run."""

    conclusion: Conclusion
    start_id: str | None = None
    saga_id: str | None = None


class WakeOutbox(Effect):
    __slots__ = ()


@dataclass(slots=True)
class WakeAt(Effect):
    at: datetime


@dataclass(slots=True)
class Sent(Effect):
    """A message was sent, published or replied, whether or not anyone receives it."""

    message_id: str
    type: str
    body: bytes
    headers: dict[str, str]
    endpoints: tuple[str, ...]


# Sagas


@dataclass(slots=True)
class Lock(Effect):
    """A saga was locked in mid-step. Rolling back a savepoint gives that lock up."""

    row: SagaRow


@dataclass(slots=True)
class Start(Effect):
    address: Address
    id: str
    meta: SagaMeta


@dataclass(slots=True)
class Save(Effect):
    address: Address
    state: bytes
    version: int


@dataclass(slots=True)
class Amend(Effect):
    """Set columns of a saga's row."""

    address: Address
    columns: dict[str, Any]


@dataclass(slots=True)
class Index(Effect):
    """Replace what a saga can be looked up by. ``hashes`` tell when that changes."""

    address: Address
    values: Values
    hashes: dict[str, int]
    # The saga's id, if it gives up its values because it is ending.
    ending_id: str | None = None


@dataclass(slots=True)
class Open(Effect):
    """Make ready the rows that are held for a saga."""

    address: Address


@dataclass(slots=True)
class SetMail(Effect):
    """Put a message in a workflow's mailbox or, with no row, take out the one at that position."""

    box: Address
    position: int
    row: MailRow | None


@dataclass(slots=True)
class AddPage(Effect):
    row: PageRow


@dataclass(slots=True)
class DropPages(Effect):
    saga_id: str


@dataclass(slots=True)
class Remember(Effect):
    """Keep an object in this process: for the rest of the draft, and past it if it commits."""

    key: str
    value: Any
    after_commit: Callable[[], None]


@dataclass(slots=True)
class AskToEnd(Effect):
    """``ctx.complete`` or ``ctx.abort``, which take effect when the handler has returned."""

    ending: Ending
    # The result, or the message that an abort publishes, in its stored form.
    given: Any
    # An abort's reason as the journal keeps it, and as the code gave it.
    why: str | None = None
    whole_reason: str | None = None


@dataclass(slots=True)
class Abort(Effect):
    address: Address
    # The message to publish when its undos are done.
    then: AbortMessage | None
    # The reason as the journal keeps it, and as the saga's parent is told it.
    why: str | None = None
    whole_reason: str | None = None


@dataclass(slots=True)
class Complete(Effect):
    """End the saga: drop its state, and keep its row."""

    address: Address
    ending: str
    outcome: bytes | None = None


@dataclass(slots=True)
class Log(Effect):
    """Store an event. Signals, reports and the harness are given the same object."""

    entry: Event
    _: KW_ONLY
    in_journal: bool = True
    # Set on a saga's last entry, and on one of no live saga.
    expires_at: datetime | None = None
    # Whether it goes to ``timeout_changing``.
    is_reported: bool = False
    # False if another event of the same step stands for it in the table.
    is_stored: bool = True
    # On a workflow's last entry: what remains of its steps.
    steps: bytes | None = None


# Timeouts and calls


@dataclass(slots=True)
class SetTimeout(Log):
    """Request, move or remove a timeout, and log the change."""

    before: TimeoutRow | None
    after: TimeoutRow | None


@dataclass(slots=True)
class EndTimeouts(Effect):
    address: Address
    saga_id: str


@dataclass(slots=True)
class SaveCall(Effect):
    address: Address
    row: CallRow


@dataclass(slots=True)
class DeleteCall(Effect):
    row: CallRow


@dataclass(slots=True)
class DropDeadline(Effect):
    """Delete a call's deadline unless it is due; with ``failed``, from the failed list too."""

    message_id: str
    failed: bool


# What becomes of a stored message


@dataclass(slots=True)
class DeleteFailedEntry(Effect):
    """Delete the failed list's entry with this id, if it has one."""

    message_id: str


@dataclass(slots=True)
class Finish(Effect):
    row: StoredMessage


@dataclass(slots=True)
class Park(Effect):
    """Put it in the failed list. The row already has its error and time."""

    row: StoredMessage
    # For logs and error trackers: what was raised, and the sagas that the row was routed to.
    cause: BaseException | None = None
    addresses: list[Address] | None = None


@dataclass(slots=True)
class Revive(Effect):
    """Take it from the failed list, with the row's body and all its retries."""

    row: StoredMessage


@dataclass(slots=True)
class HandBack(Effect):
    """End the claim, and set some counts. With a ``delay`` the row waits that many seconds."""

    row: StoredMessage
    delay: float | None = None
    # The sagas whose timeouts must stay behind it meanwhile; None if they are not known.
    addresses: list[Address] | None = None
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class RenewClaim(Effect):
    """Renew the claim for another try, and set some counts."""

    row: StoredMessage
    values: dict[str, Any]
