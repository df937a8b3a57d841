"""The typed values in the ``meta`` columns: what a row needs besides what SQL searches by.

Each is stored as a JSON object, in which a field that has its default is left out.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict, TypeVar, cast

from celery_sagas.api.addresses import ReplyTo, ReportTo
from celery_sagas.api.calls import StoredPolicy
from celery_sagas.api.cron import Overlap
from celery_sagas.api.timeouts import ChangeRequest

_M = TypeVar("_M", bound="Meta")


def stored_as(key: str, default: Any = None) -> Any:
    """Declare a field that is stored under another name."""
    return field(default=default, metadata={"key": key})


def converted(load: Callable[[Any], Any], dump: Callable[[Any], Any], default: Any = None) -> Any:
    """Declare a field whose value is not plain JSON data."""
    return field(default=default, metadata={"load": load, "dump": dump})


def _time() -> Any:
    return converted(datetime.fromisoformat, datetime.isoformat)


def _times() -> Any:
    """Declare a field that maps names to times."""

    def each(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda times: {name: convert(at) for name, at in times.items()}

    ways = {"load": each(datetime.fromisoformat), "dump": each(datetime.isoformat)}
    return field(default_factory=dict, metadata=ways)


def _part(cls: "type[Meta]") -> Any:
    """Declare a field whose own fields are stored beside those of its owner."""
    return field(default=None, metadata={"part": cls})


class _Field(NamedTuple):
    name: str
    key: str
    default: Any
    load: Callable[[Any], Any] | None
    dump: Callable[[Any], Any] | None
    part: "type[Meta] | None"


@cache
def _fields(cls: Any) -> list[_Field]:
    return [
        _Field(
            each.name,
            each.metadata.get("key", each.name),
            each.default if each.default_factory is MISSING else each.default_factory(),
            *map(each.metadata.get, ("load", "dump", "part")),
        )
        for each in fields(cls)
    ]


@dataclass(frozen=True)
class Meta:
    # For a part of another value: the stored key that says that it is there.
    marker: ClassVar[str]

    @classmethod
    def load(cls: type[_M], stored: Mapping[str, Any]) -> _M:
        values = {}
        for name, key, _, load, _, part in _fields(cast(Hashable, cls)):
            if part and part.marker in stored:
                values[name] = part.load(stored)
            elif not part and key in stored:
                value = stored[key]
                values[name] = load(value) if load and value is not None else value
        return cls(**values)

    def dump(self) -> dict[str, Any]:
        stored = {}
        for name, key, default, _, dump, part in _fields(cast(Hashable, type(self))):
            if (value := getattr(self, name)) == default:
                continue
            if part:
                stored.update(value.dump())
            else:
                stored[key] = dump(value) if dump else value
        return stored


class Ask(TypedDict, total=False):
    """Someone who waits in ``ask`` for a message's reply, or a handle that follows a start."""

    id: str
    token: str
    # The stored name of the reply's class, if one is wanted.
    reply: str | None
    # How long the asker waits; and, once a workflow has taken the message, until which timestamp.
    seconds: float
    until: float
    # The message was a duplicate of the one that began the run.
    joined: bool
    # Set for a handle: the type and key of the workflow that the message starts.
    starts: Sequence[str]
    # If that start is limited: what it waits for, and the job that stands for its place.
    place: "Place"
    job: str
    # If a task made that start: the job that holds a place for the task, or for an ancestor.
    holder: str
    # A continuation waits for that start's run.
    is_awaited: bool


class MailSummary(TypedDict):
    """What a workflow's mailbox holds. It passes from each run of a key to the next."""

    # How many messages there are of each type, the last one's position, and a time before them all.
    counts: dict[str, int]
    last: int
    before: str


class AbortMessage(TypedDict):
    """The message that an abort publishes when its undos are done."""

    names: list[str]
    # In base 64.
    body: str
    headers: dict[str, str]
    # Whether this endpoint has a receiver for it.
    wanted: bool


class Place(TypedDict, total=False):
    """The limit that a task waits for, and its share of that limit."""

    limit: str
    share: str


@dataclass(frozen=True)
class OutcomeMeta(Meta):
    """Which call has ended, and how."""

    marker = "call"

    call: str
    attempt: int
    # The job that ends with it, and the limit in which that frees a place.
    job: str | None = None
    limit: str | None = None
    # The exact text of the result, for the call's undo.
    result: str = "null"
    # It failed in a way that leaves open whether the task had its effect.
    is_unknown: bool = stored_as("unknown", False)
    # The task succeeded, but its result could not be stored.
    has_lost_result: bool = stored_as("succeeded", False)
    # It is the failure that the call is given if its task does not report in time.
    is_deadline: bool = stored_as("deadline", False)
    # Set if an operator took this outcome from the failed list.
    decision: Literal["retry", "discard"] | None = None


@dataclass(frozen=True)
class RequestMeta(Meta, ChangeRequest):
    """An operator's change to a timeout. Its payload is the row's body."""

    marker = "change"

    due: datetime | None = _time()


@dataclass(frozen=True)
class TaskMeta(Meta):
    """What goes out with a row of ``tasks``."""

    # For a task: the call that waits for its end, and its ``RetryPolicy`` if it was enqueued.
    # For an envelope, only while it is published: where its receiver says that it has stored it.
    report_to: ReportTo | None = None
    retry: StoredPolicy | None = None
    # One of its runs may have had its effect, so a later run's failure leaves its outcome unknown.
    has_unknown_run: bool = False
    # The failed list has it, though others of its tasks may still run.
    is_listed: bool = False
    # It is a workflow's task that waits for the run to end. No message stands for it meanwhile.
    is_deferred: bool = False
    # It takes such a task up again; and the job that follows that task, if one does.
    is_continuation: bool = False
    resumes: str | None = None
    # For a message: who sent it, the call that it is, and the saga and call that it answers.
    reply_to: ReplyTo | None = None
    parent: ReportTo | None = None
    saga: ReplyTo | None = None
    outcome: OutcomeMeta | None = converted(OutcomeMeta.load, Meta.dump)
    expires: datetime | None = _time()
    # For a workflow's limited start: the handle that follows it.
    ask: Ask | None = None
    # For a body that is published as it is.
    content_type: str | None = None
    content_encoding: str = "binary"
    # The jobs with its unique key that must end before it goes out.
    behind: Sequence[str] = converted(tuple, list, ())
    # For a rule: its ``overlap``, and its runs after the next one, by their task ids.
    overlap: Overlap = "allow"
    later_runs: Mapping[str, datetime] = _times()


@dataclass(frozen=True)
class OutgoingMeta(Meta):
    """What is needed to publish a row of ``tasks`` again, from the failed list."""

    marker = "kind"

    kind: Any
    destination: str | None = None
    meta: TaskMeta = converted(TaskMeta.load, Meta.dump, TaskMeta())
    place: Place | None = stored_as("job")
    caused_by: ReplyTo | None = None
    unique_key: str | None = None


@dataclass(frozen=True)
class MessageMeta(Meta):
    # Where a reply goes. It is None if the sender has no endpoint to receive one.
    reply_to: ReplyTo | None = field(default_factory=ReplyTo)
    # The call that this message is, if it is to start a child saga.
    parent: ReportTo | None = None
    ask: Ask | None = None
    # It was sent through a handle, so it is for the row's own key whatever its fields hold.
    is_direct: bool = False
    # The id of the start whose run it is for, if that run had not begun when it was sent.
    for_start: str | None = None
    expires: datetime | None = _time()
    # Which of its several receivers have rejected it, and why.
    rejections: Mapping[str, str] = field(default_factory=dict)
    # The types and keys of the sagas that it failed for. In the row's own columns they would hide
    # a retry from its other receivers.
    failed_for: Sequence[Sequence[str]] = stored_as("sagas", ())
    # Set while it waits for a saga to go on or to end: the id of the saga that has accepted it, or
    # True if it is for the next run.
    set_aside_for: str | Literal[True] | None = stored_as("kept")
    # A live saga accepted it, so a retry that finds no saga must not drop it as late.
    was_accepted: bool = stored_as("accepted", False)
    # On a start: the mail that the last run left for the next.
    mail: MailSummary | None = None
    # Its place in the mailbox of the workflow that has set it aside, because it broke the code.
    mail_position: int | None = None
    # On a failed workflow's own entry: the await that raised may have had its effect.
    may_have_succeeded: bool = stored_as("is_unknown", False)
    timeout_id: str | None = None
    # Why what came from the broker could not be read, and what it claimed to be.
    problem: str | None = None
    content_type: str | None = None
    # Each of these belongs to the kind of row of the same name.
    outcome: OutcomeMeta | None = _part(OutcomeMeta)
    request: RequestMeta | None = _part(RequestMeta)
    outgoing: OutgoingMeta | None = _part(OutgoingMeta)

    def for_one_saga(self) -> "MessageMeta":
        """Return it without what is known of the message's way to its receivers."""
        return replace(self, rejections={}, failed_for=(), set_aside_for=None)


@dataclass(frozen=True)
class WorkflowFailure(Meta):
    """Why a workflow is stopped. Its inputs wait until its entry leaves the failed list."""

    # The entry's message id, and whether that entry is of no use without the workflow.
    entry: str = ""
    is_own: bool = False
    # A call whose failure escaped the code, and which a retry runs again.
    call: str | None = None
    # The reasons for which a retry must be forced.
    has_cleaned_up: bool = False
    may_have_succeeded: bool = stored_as("is_unknown", False)
    repeats_key: bool = False


@dataclass(frozen=True)
class PendingRewind(Meta):
    """An operator's rewind. The workflow's inputs wait until a worker has carried it out."""

    # The row that makes a worker do so.
    message_id: str
    # The await's number, and its place in the record.
    to: int
    cut: Sequence[Any]
    undo: bool
    # It has cancelled a call that will be undone if it succeeds all the same.
    may_undo: bool = False


@dataclass(frozen=True)
class SagaMeta(Meta):
    # Where ``reply_to_originator`` goes, and the call that started it.
    originator: ReplyTo | None = field(default_factory=ReplyTo)
    parent: ReportTo | None = None
    # The headers that its tasks carry, as ``engine.task_context`` explains.
    context: Mapping[str, str] = field(default_factory=dict)
    # For each lookup, a hash of the values that are in the index.
    lookups: Mapping[str, int] = field(default_factory=dict)
    # The job that holds its place, if its start was limited.
    job: str | None = None
    # The job that holds a place for the task that started it, or for an ancestor of that task.
    holder: str | None = None

    # These spare a query for the saga that has none.
    has_calls: bool = stored_as("calls", False)
    has_unknown_outcomes: bool = stored_as("doubts", False)
    has_pages: bool = stored_as("pages", False)
    # How often it has called each task of which it has abandoned a call.
    calls_made: Mapping[str, int] = field(default_factory=dict, metadata={"key": "abandoned"})

    # While it aborts: why, and what it publishes at the end.
    abort_reason: str | None = stored_as("why")
    # The reason as its journal has it, which is the one that is kept after the end.
    journaled_reason: str | None = None
    abort_message: AbortMessage | None = stored_as("then")
    is_aborted_from_outside: bool = stored_as("is_from_outside", False)
    # A workflow's clean-up is due until its calls have stopped, and then runs.
    clean_up: Literal["due", "running"] | None = None
    # A start waits for this run's end.
    is_replaced: bool = False

    # Those who wait for the reply to a message that a workflow has taken.
    asks: Sequence[Ask] = converted(tuple, list, ())
    # The id of the first start that a handle follows to this run. It outlasts the run's end.
    handle_id: str | None = None
    # The time of the newest message that this run has left waiting for another start's run.
    passed_over: datetime | None = _time()
    # A continuation may be waiting for one of those starts.
    is_awaited: bool = False
    mail: MailSummary | None = None
    failure: WorkflowFailure | None = converted(WorkflowFailure.load, Meta.dump)
    rewind: PendingRewind | None = converted(PendingRewind.load, Meta.dump)

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> "SagaMeta":
        hashes = {key.removeprefix(LOOKUP): stored[key] for key in stored if key.startswith(LOOKUP)}
        return super().load({**stored, "lookups": hashes})

    def dump(self) -> dict[str, Any]:
        stored = super().dump()
        hashes = stored.pop("lookups", {})
        return stored | {LOOKUP + name: value for name, value in hashes.items()}


# Each lookup's hash is stored under this prefix and the lookup's name.
LOOKUP = "by:"


@dataclass(frozen=True)
class CallMeta(Meta):
    # The options that it was called with. ``raises`` holds each class's module and name.
    timeout: float | None = None
    limit: str | None = None
    share: str = ""
    retry: StoredPolicy | None = None
    raises: Sequence[Sequence[str]] = ()
    if_unknown: Literal["ignore", "park", "undo"] = "ignore"
    is_inline: bool = False
    # The methods that take its outcome; and, for a workflow, the run and await that wait for it.
    on_success: str | None = None
    on_failure: str | None = None
    wait: Sequence[int] | None = None
    # A workflow made it in its clean-up, so an abort from outside lets it finish.
    is_clean_up: bool = False

    # It was given up, and may have had its effect.
    is_unknown: bool = stored_as("unknown", False)
    # The task succeeded, but its result could not be stored.
    has_succeeded: bool = False
    # It was failed and its task cancelled, so a late success may be partial, and is not wanted.
    is_overruled: bool = False
    # Whether such a success has come; and the id of the call that undoes it, if it has an undo.
    has_late_success: bool = False
    late_undo: str | None = None
    # The error with which its task last failed, as a journal would keep it.
    error: str | None = None
    # No code waits for its outcome.
    is_disowned: bool = stored_as("disowned", False)
    # If it was abandoned: the saga's ``calls_made`` of its task by then, and whether the task has
    # been called since, so that an undo that takes no result could not tell the calls apart.
    calls_before: int | None = None
    is_ambiguous: bool = False
    # The id of the call that undoes it in case it had its effect.
    undone_by: str | None = stored_as("precaution")
    # The attempt under which its undo was put in the failed list without having run.
    parked_as: int | None = None

    @property
    def place(self) -> Place:
        return {"limit": self.limit, "share": self.share} if self.limit else {}
