"""A workflow is failed, and its inputs wait, however its input came to be in the failed list."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from pydantic import model_validator

from celery_sagas.worker import watchdog
from tests.calls.parts import status
from tests.support import wait_until
from tests.support.driven import Driven
from tests.workflows.test_flow import Approved, Placed, flow_of


class Death(BaseException):
    pass


@pytest.fixture
def serving(url):
    """`serving(work)`: a workflow that calls `work` with its start's name and each approval's."""

    def serving(work, receives=Approved, **settings):
        async def code(flow, placed):
            await flow.step(lambda ctx: work("start"))
            while True:
                by = (await flow.receive(receives)).by
                await flow.step(lambda ctx, by: work(by), by)

        made.append(e := Driven(url, **settings))
        e.sagas.register(flow_of(code, receives=[receives]))
        return e

    made = []
    yield serving
    for each in made:
        each.runtime.database.close()


def outlive(e):
    for _ in range(10):
        with suppress(Death):
            e.advance(60)


@pytest.mark.parametrize("killer", ["start", "ann"])
def test_an_input_that_keeps_killing_its_worker_fails_the_workflow(serving, killer):
    def work(name):
        if name in deadly:
            raise Death
        done.append(name)

    deadly, done, e = [killer], [], serving(work)
    for each in (Placed(), Approved(), Approved(by="bob")):
        e.send(each), outlive(e)
    [entry] = e.failed.list()
    assert ("died 3 times" in entry.error, status(e, "wf"), "bob" in done) == (
        True,
        "failed",
        False,
    )
    deadly.clear(), e.failed.retry(entry), e.run()
    assert (done, status(e, "wf")) == (["start", "ann", "bob"], "live")


def test_a_message_that_kills_whoever_decodes_it_is_still_listed(serving):
    class Bomb(Approved):
        @model_validator(mode="after")
        def explode(self):
            if is_armed:
                raise Death
            return self

    is_armed, e = False, serving(print, Bomb)
    e.run(Placed()), e.send(Bomb())
    is_armed = True
    outlive(e)
    assert ["died 4 times" in each.error for each in e.failed.list()] == [True]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_a_step_that_cannot_be_interrupted_fails_the_workflow(serving, monkeypatch):
    def work(name):
        if name == "ann":
            with e.stopwatch.running():
                gate.wait()

    monkeypatch.setattr(watchdog, "_LEAST_PATIENCE", 0)
    gate, e = threading.Event(), serving(work, handler_time_limit=0.5)
    e.stopwatch.set_running(False)
    e.run(Placed())
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(e.batch, Approved())
            [entry] = wait_until(e.failed.list)
        finally:
            gate.set()
    assert ("could not be interrupted" in entry.error, status(e, "wf")) == (True, "failed")
