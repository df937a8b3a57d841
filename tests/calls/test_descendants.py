"""A parent's abort reaches its descendants' tasks before any of them handles a message."""

from contextlib import suppress

import pytest

from celery_sagas import CallFailed, Flow, Message, RetryPolicy, cancelled, workflow
from celery_sagas.engine.rows import Address
from celery_sagas.tasks import runs
from tests.calls.parts import Begin, names, status, task


class Nest(Message):
    key: str
    depth: int


def family(harness, depth, **options):
    """The last descendant calls "charge". Returns what its code was told, too."""
    told = []

    @workflow(key="key")
    async def parent(flow: Flow, begin: Begin) -> None:
        await flow.call(Nest(key="1", depth=1))

    @workflow(key="key")
    async def child(flow: Flow, nest: Nest) -> None:
        if nest.depth < depth:
            return await flow.call(Nest(key=str(nest.depth + 1), depth=nest.depth + 1))
        try:
            with suppress(CallFailed):
                undo = task("refund", immutable=True)
                await flow.call(task("charge"), undo=undo, if_unknown="undo", **options)
            told.append("went on")
            await flow.sleep(3600)
        finally:
            await flow.call(task("tidy"))

    h = harness(parent, child)
    h.stub("refund"), h.stub("tidy")
    return h, parent, child, told


@pytest.mark.every_database
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("state", ["queued", "timed out", "between attempts", "lost", "running"])
def test_a_descendants_task_is_cancelled_in_the_parents_transaction(harness, depth, state):
    timeout = 1 if state == "timed out" else None
    h, parent, child, told = family(harness, depth, retry=RetryPolicy(delay=600), timeout=timeout)
    if state == "running":
        h.stub("charge", after=60)
    elif state in ("between attempts", "lost"):
        h.stub("charge", raises=OSError), h.lose("charge", times=state == "lost")
    h.send(Begin()), h.advance(40)
    with h._runtime.connect() as store:
        [job] = store.jobs_of_calls(Address("child", str(depth)))

    with h.outage(1):
        h.sagas.instances.abort(parent, "k")
        assert status(h, child, str(depth)) == "live"
        assert runs.is_cancelled(h._runtime, job.id)
    h.advance(3600)

    undos = ["refund"] * (state in ("lost", "running"))
    assert (names(h), h.failed, bool(told)) == (["charge", "tidy", *undos], [], bool(timeout))
    assert {status(h, parent), status(h, child, "1"), status(h, child, str(depth))} == {"aborted"}


def test_a_parents_abort_leaves_the_undo_of_a_child_that_is_aborting_alone(harness):
    h, parent, child, _ = family(harness, 1)
    undone = []
    h.stub("charge"), h.stub("refund", returns=lambda: undone.append(cancelled()), after=60)
    h.send(Begin()), h.instances.abort(child, "1"), h.instances.abort(parent, "k"), h.advance(60)
    assert (undone, status(h, parent)) == ([False], "aborted")
