"""Following a message to another endpoint, until that endpoint says that it has stored it."""

from datetime import timedelta

from celery_sagas.engine.canvas import Line
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import STARTABLE, TaskRow, but
from celery_sagas.store.store import Store
from celery_sagas.tasks.jobs import Job, park

_MOST_COPIES = 10
# No task has it, so envelopes make a line of their own in a queue that they share with tasks.
_PRIORITY = -1


def line_of(envelope: TaskRow) -> Line:
    return Line(str(envelope.destination), _PRIORITY)


def note_received(job_id: str, draft: Draft, store: Store) -> None:
    job = Job.lock(draft, store, job_id)
    if job and job.root.kind == "envelope" and job.root.state in STARTABLE:
        _stop_following(job, is_received=True)


def may_be_sent_again(draft: Draft, envelope: TaskRow) -> bool:
    """A copy must arrive while the receiver still remembers the id, or it is handled twice."""
    age = draft.now - (envelope.first_published_at or draft.now)
    retention = timedelta(seconds=draft.setup.settings.retention)
    return envelope.copies < _MOST_COPIES and age < retention / 2


def give_up(draft: Draft, job: Job) -> None:
    root = job.root
    problem = (
        f"{root.type} is gone from the queue {root.destination}, and no worker has said that it "
        f"stored it. Check that those workers can publish to {draft.setup.settings.endpoint}. "
        "Retry it if it never arrived, or else discard it."
    )
    # A limited child keeps its place, so a retry needs no other.
    park(draft, but(root, limit_name=None), problem, root.copies + 1)
    _stop_following(job, is_received=False)


def _stop_following(job: Job, *, is_received: bool) -> None:
    if job.root.call_id:
        # The job of a limited child lasts as long as the child does.
        job.set(job.root, state="queued", available_at=None, queue=None, published_at=job.now)
    else:
        job.end("done" if is_received else "failed")
