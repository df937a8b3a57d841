"""What a saga is told of its calls, and what parents and children tell each other."""

from dataclasses import dataclass, field
from typing import Any

from celery_sagas.api import codec, results
from celery_sagas.api.addresses import ReplyTo, ReportTo
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.api.kinds import Kind
from celery_sagas.api.limits import check_size
from celery_sagas.api.message import Message, TaskFailed
from celery_sagas.engine.effects import Post, Publish
from celery_sagas.engine.meta import MessageMeta, OutcomeMeta, TaskMeta
from celery_sagas.engine.rows import Address, MessageRow, TaskRow

# The types of control rows.
CHILD_STARTED = "celery_sagas.ChildStarted"
ABORT = "celery_sagas.Abort"
TIMEOUT_CANCELLED = "celery_sagas.TimeoutCancelled"
CONTROLS = (CHILD_STARTED, ABORT, TIMEOUT_CANCELLED)
# These never leave their endpoint.
CLEAN_UP = "celery_sagas.CleanUp"
CONTINUE = "celery_sagas.Continue"
HAND_ON = "celery_sagas.HandOn"
WORKFLOW_FAILED = "celery_sagas.WorkflowFailed"
REWIND = "celery_sagas.Rewind"
# Handling one of these takes a workflow back in its record.
REWINDING = (WORKFLOW_FAILED, REWIND)
_IN_WORDS = {
    REWIND: "its rewind",
    CLEAN_UP: "the start of its clean-up",
    CONTINUE: "a look at what it was waiting for",
    HAND_ON: "the messages that it left",
    WORKFLOW_FAILED: "the workflow's error",
    CHILD_STARTED: "the start of a child",
    ABORT: "its parent's request to abort",
    TIMEOUT_CANCELLED: "a cancelled sleep",
}

STOPPED = "The task was cancelled before it had an outcome."


@dataclass(frozen=True)
class Failure:
    """How one run of a task went wrong."""

    error: str
    # The task may have had its effect all the same.
    is_unknown: bool = False
    # Its ``RetryPolicy`` does not apply.
    is_final: bool = False
    # Celery dropped a message before it started, which may have been only a spare copy.
    is_unstarted: bool = False
    # Someone stopped it, or it expired.
    is_cancelled: bool = False
    # Celery's ``revoke`` stopped it, so workers will drop any other task with its id.
    is_revoked: bool = False
    # More fields for the ``TaskFailed``.
    details: dict[str, Any] = field(default_factory=dict)


def success(address: ReportTo, result: Any, exact: str, shapes: Any = None) -> Post:
    """Return a call's success. ``result`` is JSON data, and ``exact`` the text for its undo."""
    body = {"result": result, results.SHAPES: shapes} if shapes else {"result": result}
    kept = exact if address.get("keep_result") else "null"
    return _outcome(address, "TaskSucceeded", body, result=kept)


def result_of(value: object, max_bytes: int) -> dict[str, Any]:
    """Return the stored form of what a saga completes with."""
    try:
        if isinstance(value, Message):
            found = results.Result(codec.parse("The result", codec.dump(value, max_bytes)), None)
        else:
            found = results.split(value)
    except ValueError as error:
        raise InvalidArgument(
            f"The saga's result cannot be stored: {error}. Give a Message, or plain values."
        ) from None
    check_size("The saga's result", len(codec.plain_json(found.data)), max_bytes)
    return found._asdict()


def given_result(address: ReportTo, data: Any, shapes: Any) -> Post:
    """The success of a child, or one that an operator declares."""
    return success(address, data, codec.as_text(codec.plain_json(data)), shapes)


def failure(
    address: ReportTo, error: str, *, unknown: bool = False, details: dict[str, Any] | None = None
) -> Post:
    """Return a call's failure, which is ``unknown`` if the task may have had its effect."""
    body = (details or {}) | {"error": error}
    return _outcome(address, "TaskFailed", body, is_unknown=unknown)


def lost_result(address: ReportTo, problem: str) -> Post:
    """The failure of a task that succeeded, but whose result cannot be kept."""
    error = f"The task succeeded, but its result cannot be stored: {problem}"
    return _outcome(address, "TaskFailed", {"error": error}, is_unknown=True, has_lost_result=True)


def without_job(address: ReportTo) -> ReportTo:
    """Return the address for an outcome that leaves the job as it is."""
    rest = address.copy()
    rest.pop("job", None)
    rest.pop("limit", None)
    return rest


def deadline(address: ReportTo, error: str) -> MessageRow:
    body = {"error": error, "timed_out": True}
    return _outcome(without_job(address), "TaskFailed", body, is_deadline=True).row


def failure_summary(failure: bytes) -> str | None:
    """A TaskFailed's task and exception. The error's text may be personal, so it stays out."""
    try:
        failed = codec.load(TaskFailed, failure)
    except InvalidArgument:
        return None
    if failed.timed_out:
        return f"The task {failed.task} gave no outcome in time."
    name, colon, _ = failed.error.partition(":")
    return (
        f"The task {failed.task} failed{f' with {name}' if colon and name.isidentifier() else ''}."
    )


def error_in(failure: bytes) -> str:
    """Return the first line of a TaskFailed's error, even if an operator has edited its body."""
    error = getattr(codec.load_partly(TaskFailed, failure), "error", "")
    return str(error).strip().partition("\n")[0][:500] or "The task failed."


def in_words(type_name: str) -> str:
    """Return a message's type, or a phrase if it is one that only the engine sends."""
    return _IN_WORDS.get(type_name, type_name)


def control(saga: ReplyTo, type_name: str, body: dict[str, Any]) -> Post:
    return _post(saga, new_id(), "control", type_name, body, MessageMeta())


def addressed(post: Post, to: ReplyTo, here: str, by: Address | None = None) -> Post | Publish:
    """Put the row in an envelope if its saga is at another endpoint. ``by`` is who sends it."""
    endpoint, row = to.get("endpoint", here), post.row
    if endpoint == here:
        return post
    saga = Address(to["saga_type"], to["key"]).instance(to["saga_id"])
    meta = TaskMeta(saga=saga, outcome=row.meta.outcome)
    envelope = TaskRow(row.message_id, "envelope", row.type, endpoint, row.body, {}, meta)
    return Publish(envelope.caused_by(by))


def _outcome(address: ReportTo, type_name: str, body: dict[str, Any], **how: Any) -> Post:
    body = {"task": address["task"], "task_id": address["task_id"], **body}
    place = address.get("job"), address.get("limit")
    meta = MessageMeta(outcome=OutcomeMeta(address["call"], address["attempt"], *place, **how))
    return _post(address, address["task_id"], "outcome", type_name, body, meta)


def _post(
    saga: ReplyTo, message_id: str, kind: Kind, name: str, body: Any, meta: MessageMeta
) -> Post:
    row = MessageRow(message_id, kind, name, codec.plain_json(body), {}, meta, routed=True)
    row.saga_type, row.key, row.saga_id = saga["saga_type"], saga["key"], saga.get("saga_id")
    return Post(row)
