"""Which calls are meant, and what is shown of one."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import SkipValidation

from celery_sagas.api import times
from celery_sagas.api.progress import Progress
from celery_sagas.operations.filters import TEXT, OfSagas

# Says where a call stands.
CallStatus = Literal[
    "scheduled",  # until its time, or that of its next attempt
    "waiting",  # until its limit has room
    "queued",  # published and not known to have started, or inline and waiting for a worker
    "lost",  # gone from a queue on which it is not published again
    "running",
    "failed",  # its failure is in the failed list
    "failure_handled",  # it failed without having had its effect, and its saga has gone on
    "given_up",  # its saga went on without an outcome, but would still undo a late success
    "succeeded",  # and kept for its undo, or because its result is in the failed list
    "undoing",
    "undo_failed",
]
UNDER_WAY = ("scheduled", "waiting", "queued", "lost", "running", "undoing")


class CallFilter(OfSagas):
    """Selects calls for ``sagas.calls.page``."""

    saga_id: str | None = None
    """Only those of the saga with this id."""
    task: str | None = None
    """Only those of the task with this name."""
    status: CallStatus | None = None
    """Left out, all but those that their sagas have gone on from."""
    older_than: Annotated[times.Delay | str | None, SkipValidation, TEXT] = None
    """Only those made at least this long ago, such as 2h."""
    unique: str | None = None
    """Only the tasks that have this unique key."""


@dataclass(frozen=True)
class Call:
    """Describes a task or child saga that was called, or a task that was enqueued or scheduled."""

    id: str
    """What ``ctx.call`` or ``enqueue`` returned, unless the signature had a task id of its own."""
    task: str
    saga_type: str | None
    """None for a task that no saga called."""
    key: str | None
    status: CallStatus
    since: datetime
    """When it, or its undo, was last called."""
    task_id: str | None = None
    saga_id: str | None = None
    limit: str | None = None
    share: str | None = None
    worker: str | None = None
    """The worker that is running the task now."""
    deaths: int = 0
    """How many workers have died while running the task."""
    child: dict[str, str] | None = None
    """"endpoint", "saga_type", "key" and "saga_id", once a child saga has started."""
    failures: int = 0
    """How many attempts of its ``RetryPolicy`` have failed."""
    queue: str | None = None
    """The queue that it is routed to."""
    due_at: datetime | None = None
    """When the task will be published, if its status is "scheduled"."""
    deadline: datetime | None = None
    """When the call times out, if its task has not reported by then."""
    failure_id: str | None = None
    """The id of its entry in the failed list, if it has one."""
    unique: str | None = None
    """Its ``unique`` key, or the key of its rule if that has an ``overlap``."""
    is_behind: bool = False
    """It waits for an earlier task with that key to end."""
    outcome: Literal["succeeded", "failed"] | None = None
    """How the call ended, or how an operator said it did, if its saga has yet to handle that."""
    error: str | None = None
    """The first line of why it failed, or of why its saga could not take its result. Once its
    saga has gone on, only a full journal keeps more than the exception's name."""
    undo_if_resolved: str | None = None
    """The undo that a success would lead to, since its saga no longer wants one."""
    arguments: dict[str, Any] | None = field(default=None, compare=False)
    """Its "args" and "kwargs". None in a list, for a canvas, and if they are not stored as JSON."""
    progress: list[Progress] = field(default_factory=list, hash=False)
    """The latest ``update_state`` of each of its tasks that is running."""
    is_inline: bool = False
    """It was called with ``inline=True``. This is False while its undo is shown."""
    skips_broker: bool = False
    """It is inline, and is running in a saga's worker or waiting for one. This is False once its
    task has gone to the broker, and always in a harness."""


def inline_note(call: Call) -> str | None:
    """Say whether the call is inline, if it was made with that option."""
    if not call.is_inline:
        return None
    is_diverted = call.status in UNDER_WAY and not (call.skips_broker or call.outcome)
    return "yes, but this run goes through the broker" if is_diverted else "yes"


def awaited_by_abort(call: Call) -> str | None:
    """How the call keeps its saga's abort from ending, if it does."""
    if call.status == "undo_failed":
        return f"a decision on the undo {call.task}, which failed"
    if call.status == "undoing":
        return f"the undo {call.task} to report"
    if call.status not in UNDER_WAY:
        return None
    if call.child:
        return f"its child {call.child['saga_type']} {call.child['key']} to end"
    return f"the task {call.task} to report, which is {call.status}"
