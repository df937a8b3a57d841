"""Code that cannot be replayed, and code that has changed under a live instance."""

import asyncio
import random
import time
from contextlib import suppress

import pytest
import sqlalchemy as sa
from celery import Celery

from celery_sagas import AskFailed, DeclarationError, InvalidArgument, Unrecoverable, workflow
from celery_sagas.testing import Harness
from tests.calls.parts import task
from tests.support.servers import unique_name
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said

ENGINE = sa.create_engine("sqlite://")


async def real_sleep(flow, h):
    await asyncio.sleep(1)


async def bare_yield(flow, h):
    await asyncio.sleep(0)


async def forgotten(flow, h):
    flow.call(task("a"))
    await flow.sleep(1)


async def forgotten_helper(flow, h):
    twice(flow, h)
    await flow.sleep(1)


async def other_key(flow, h):
    flow.restart(Placed(order="other"))


async def awaited_send(flow, h):
    await flow.send(Approved())


async def twice(flow, h):
    await (wait := flow.step(lambda ctx: 1)), await wait


async def direct_send(flow, h):
    with suppress(Exception):
        h.send(Approved())


async def direct_sql(flow, h):
    with suppress(Exception), ENGINE.connect() as connection:
        connection.execute(sa.text("SELECT 1"))


async def unstorable(flow, h):
    await flow.step(lambda ctx: object())


async def unstorable_result(flow, h):
    return object()


async def unlisted(flow, h):
    await flow.receive(Said)


async def wrong_type(flow, h):
    await flow.call(task("text"), returns=int)


async def clock(flow, h):
    await flow.call(task("a", time.time_ns()))


async def chance(flow, h):
    drawn = random.random()
    await flow.sleep(1)
    return drawn


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (real_sleep, "not its flow's.*flow.sleep"),
        (bare_yield, r"not its flow's at .*test_mistakes.py:\d+"),
        (forgotten, r"flow.call\(a\) at .*test_mistakes.py:\d+ was never awaited"),
        pytest.param(
            *(forgotten_helper, r"test_mistakes.py:\d+, coroutine 'twice' was never awaited"),
            marks=pytest.mark.filterwarnings("ignore:coroutine 'twice'"),
        ),
        (other_key, 'cannot change the key "order"'),
        (awaited_send, "leave out the await"),
        (twice, "awaited twice"),
        (direct_send, "used the Sagas object.*flow.step"),
        (direct_sql, "used SQL.*flow.step"),
        (unstorable, "result of the step <lambda> at .* cannot be stored"),
        (unstorable_result, "result cannot be stored"),
        (unlisted, "Add Said to the receives="),
        (wrong_type, "does not fit the returns="),
        (clock, r"replayed. flow.call\(a\).*flow.now"),
        (chance, "replayed. The variable drawn"),
    ],
)
def test_a_mistake_is_caught_with_advice(mistake, advice):
    async def code(flow, placed):
        return await mistake(flow, h)

    with Harness(flow_of(code)) as h, pytest.raises(Unrecoverable, match=advice):
        h.stub("text", returns="x")
        h.send(Placed())


def test_a_workflow_that_is_started_twice_says_so():
    with Harness(flow_of(original)) as h, pytest.raises(AskFailed, match="still running"):
        h.send(Placed()), h.ask(Placed(n=1))


def test_a_declaration_that_cannot_work_is_refused():
    async def code(flow, placed: Placed):
        pass

    for function, options, advice in (
        (lambda flow, placed: None, {}, "must be an async function"),
        (code, {"key": "id"}, "Its fields are order, n"),
        (code, {"receives": [Said]}, r'receives=\{Said: "..."\}'),
    ):
        with pytest.raises(DeclarationError, match=advice):
            workflow(**{"key": "order", **options})(function)


async def original(flow, placed):
    await flow.call(task("reserve"))
    await flow.call(task("charge", 1))
    await flow.receive(Approved)
    flow.publish(Said(what="original"))


async def reworded(flow, placed):
    flow.publish(Said(what="new, and in the past"))
    await flow.call(task("reserve"), timeout=60)
    await flow.call(task("charge", 2), strict=False)
    await flow.receive(Approved, timeout=5)
    await flow.step(lambda ctx: ctx.publish(Said(what="reworded")))


async def swapped(flow, placed):
    await flow.call(task("charge", 1))
    await flow.call(task("reserve"))


async def repriced(flow, placed):
    await flow.call(task("reserve"))
    await flow.call(task("charge", 2))


async def shortened(flow, placed):
    await flow.call(task("reserve"))


async def guarded(flow, placed):
    await flow.call(task("reserve"))
    if flow.changed("screening"):
        await flow.call(task("screen"))
    await flow.call(task("charge", 1))
    await flow.receive(Approved)
    flow.publish(Said(what=flow.changed("screening")))


@pytest.fixture
def deploy(harness):
    """Each call is the next release, on the same database. One instance waits from the first."""

    def deploy(code):
        h = harness(flow_of(code), sagas_endpoint=name, raise_errors=False)
        for each in ("reserve", "charge", "screen"):
            h.stub(each)
        return h

    name = unique_name()
    deploy(original).send(Placed())
    return deploy


@pytest.mark.every_database
def test_an_edit_that_leaves_the_order_of_awaits_alone_just_works(deploy):
    h = deploy(reworded)
    h.send(Approved())
    assert said(h) == ["reworded"]


@pytest.mark.parametrize(
    ("code", "difference"),
    [
        (swapped, 'has call "reserve", but the code asks for call "charge" at '),
        (repriced, r'has call "charge", but the code gives it other arguments at tests/'),
        (shortened, 'has call "charge", but the code ends'),
    ],
)
def test_other_edits_park_the_message_until_the_code_is_fixed(deploy, code, difference):
    h = deploy(code)
    h.send(Approved())
    assert h.failed == []
    h.advance(600)
    assert difference in h.failed[0].error and h.tasks == []
    fixed = deploy(original)
    fixed.failed.retry(fixed.failed[0])
    assert said(fixed) == ["original"]


def test_changed_keeps_the_old_path_for_old_instances(deploy):
    h = deploy(guarded)
    h.send(Placed(order="new")), h.send(Approved()), h.send(Approved(order="new"))
    assert said(h) == [False, True]


def test_a_task_sent_straight_to_the_broker_is_refused_and_not_published():
    app, queue = Celery(broker="memory://", set_as_current=False), unique_name()

    @workflow(key="order")
    async def hasty(flow, placed: Placed):
        app.send_task("mail", queue=queue)

    with Harness(hasty) as harness, pytest.raises(Unrecoverable, match=r"delay.*flow\.enqueue"):
        harness.send(Placed())
    with app.connection_for_read() as connection:
        assert connection.SimpleQueue(queue).qsize() == 0


def test_find_advises_declaring_a_lookup():
    @workflow(key="order")
    async def quiet(flow, placed: Placed): ...

    with Harness(quiet) as harness:
        for where in ({}, {"order": "k"}):
            with pytest.raises(InvalidArgument, match="the keyword lookups="):
                harness.find(quiet, **where)
