"""A real task that is given to the harness as a stub ends as it does on a worker."""

import asyncio
from contextvars import ContextVar

import pytest
from celery import Celery, Task
from celery.exceptions import Ignore, Reject

from celery_sagas import RetryPolicy, cancelled
from tests.calls.parts import Begin, Do, calling, names, status, task

tenant = ContextVar("tenant", default="public")


class Stamping(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        options["headers"] = {**(options.get("headers") or {}), "tenant": tenant.get()}
        return super().apply_async(args, kwargs, **options)


class Calling(Task):
    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)


@pytest.fixture
def app():
    return Celery(set_as_current=False)


def told(harness, code, **options):
    h = harness(cls := calling(task("charge"), **options))
    h.stub("charge", returns=code)
    h.send(Begin()), h.advance(60)
    return h.state(cls, "k").told


@pytest.mark.parametrize(
    ("error", "outcome", "count"),
    [
        (Ignore(), "failed: The task raised Ignore, so it has no result.", 1),
        (Reject("no", requeue=False), "failed: The task rejected its message: no", 1),
        (Reject("no", requeue=True), "paid", 2),
    ],
)
def test_ignore_and_reject(harness, app, error, outcome, count):
    runs = []

    @app.task(shared=False)
    def charge():
        runs.append(1)
        if len(runs) == 1:
            raise error
        return "paid"

    assert (told(harness, charge, retry=RetryPolicy()), len(runs)) == ([outcome], count)


def test_a_stub_that_always_requeues_is_stopped(harness):
    h = harness(calling(task("charge")))
    h.stub("charge", raises=Reject("no", requeue=True))
    with pytest.raises(AssertionError, match="asked to run again"):
        h.send(Begin())


@pytest.mark.parametrize("base", [Task, Calling])
def test_an_async_task_that_was_never_used_is_awaited_and_has_its_autoretry(harness, app, base):
    @app.task(bind=True, base=base, shared=False, autoretry_for=[OSError])
    async def charge(self):
        await asyncio.sleep(0)
        if self.request.retries < 2:
            raise OSError
        return self.request.retries

    assert told(harness, charge) == [2]


def test_retries_go_on_counting_through_a_policys_attempts(harness, app):
    seen = []

    @app.task(bind=True, shared=False, max_retries=1)
    def charge(self):
        seen.append(self.request.retries)
        raise self.retry(exc=OSError())

    told(harness, charge, retry=RetryPolicy(3))
    assert seen == [0, 1, 1, 1]


def test_a_replacement_is_awaited_under_the_same_id_with_the_headers_of_the_hooks(harness, app):
    @app.task(bind=True, base=Stamping, shared=False)
    async def second(self, task_id):
        return [self.request.headers["tenant"], self.request.id == task_id]

    @app.task(bind=True, shared=False)
    def charge(self):
        token = tenant.set("acme")
        try:
            return self.replace(second.s(self.request.id))
        finally:
            tenant.reset(token)

    assert told(harness, charge) == [["acme", True]]


def test_a_replacement_may_be_a_canvas(harness, app):
    @app.task(shared=False)
    def add(one, other):
        return one + other

    @app.task(bind=True, shared=False)
    def charge(self):
        return self.replace(add.s(1, 2) | add.s(3))

    assert told(harness, charge) == [6]


@pytest.mark.every_database
@pytest.mark.parametrize("how", ["retries", "requeues", "is replaced"])
def test_a_cancelled_task_does_not_go_on(harness, app, how):
    seen = []

    @app.task(bind=True, shared=False)
    def charge(self):
        seen.append(cancelled())
        if how == "is replaced":
            return self.replace(charge.s())
        raise self.retry() if how == "retries" else Reject("no", requeue=True)

    undo = task("refund", immutable=True)
    h = harness(cls := calling(task("charge"), undo=undo, if_unknown="undo"))
    h.stub("charge", returns=charge, after=10), h.stub("refund")
    h.send(Begin()), h.send(Do(what="abort")), h.advance(60)
    undos = ["refund"] * (how == "is replaced")
    assert (seen, names(h)[1:], status(h, cls)) == ([True], undos, "aborted")
