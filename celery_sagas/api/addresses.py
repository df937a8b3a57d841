"""Where replies and outcomes go. These travel in messages and task headers, so they are dicts."""

from collections.abc import Sequence
from typing import TypedDict

from celery_sagas.api.calls import StoredPolicy


class ReplyTo(TypedDict, total=False):
    """A saga, or only an endpoint. With no endpoint, it is at this one."""

    endpoint: str
    saga_type: str
    key: str
    saga_id: str


class ReportTo(ReplyTo, total=False):
    """Where the end of a task is reported. One that no saga called has no saga and no call."""

    call: str
    attempt: int
    task: str
    task_id: str
    # An outcome for an address that has a job ends that job, and frees its place in the limit.
    job: str
    limit: str
    # For a call with no place of its own: the job that holds one for its nearest ancestor.
    holder: str
    # The call has an undo, which is given the result.
    keep_result: bool
    # How often the task has replaced itself.
    generation: int
    # The job of an earlier run of the call, which must end before this one is published.
    after: str
    retry: StoredPolicy
    raises: Sequence[Sequence[str]]


def holder_for(address: ReportTo) -> str | None:
    """Return the job that holds a place in a limit for this call, or for its nearest ancestor."""
    return address.get("job") if "limit" in address else address.get("holder")
