"""What is shown of a workflow's steps."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

# Says where one await of a workflow stands.
StepStatus = Literal[
    "queued",  # a call whose task has not started
    "running",  # a call whose task has started
    "waiting",  # a sleep or a receive
    "succeeded",
    "failed",
    "timed_out",  # a receive that got no message
    "withdrawn",  # it lost a race, or an error or an abort broke it off
]
UNFINISHED: tuple[StepStatus, ...] = ("queued", "running", "waiting")


@dataclass
class Step:
    """Describes one await of a workflow: a call, a step, a sleep or a receive."""

    number: int
    """From 1, in the order in which the awaits began. ``rewind`` takes it as ``to``."""
    kind: Literal["call", "step", "sleep", "receive"]
    name: str
    """The name of the task, the function, the sleep or the message."""
    where: str | None
    """The file and line of the await. It is None for a step that version 0.2 recorded."""
    status: StepStatus
    called_at: datetime
    started_at: datetime | None = None
    """For a call: when a worker began its last attempt. None for a child saga."""
    ended_at: datetime | None = None
    attempts: int = 1
    error: str | None = None
    """One line. After the end it is only the error's class, unless the journal is full."""
    result: Any = None
    """The result, as JSON values. For a receive, it is the message's fields."""
    arguments: dict[str, Any] | None = None
    """A call's "args" and "kwargs": while it runs or can be undone, or with a full journal."""
    undo: str | None = None
    """The task that would undo it."""

    @property
    def queue_seconds(self) -> float | None:
        """How long a call waited for its last attempt to start."""
        if self.kind != "call" or self.started_at is None:
            return None
        return max((self.started_at - self.called_at).total_seconds(), 0.0)

    @property
    def run_seconds(self) -> float | None:
        """How long it took once it had started. None until it has ended."""
        if self.ended_at is None:
            return None
        return max((self.ended_at - (self.started_at or self.called_at)).total_seconds(), 0.0)


@dataclass(frozen=True)
class RewindPreview:
    """Describes what ``sagas.instances.rewind`` would do."""

    forgotten: list[Step]
    """The step that runs again, and all after it. Messages that they took are offered again."""
    undoable: list[Step]
    """The forgotten steps that have undos. If there are any, ``rewind`` needs ``undo=``."""
    version: int
    """The instance's version.

    Give it as ``expected_version``, to rewind just what was previewed.
    """
    needs_force: str | None = None
    """Why a rewind that runs the undos is refused unless it has ``force=True``."""
