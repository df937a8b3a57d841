"""What each of a flow's methods does."""

import logging
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta

import pytest
import sqlalchemy as sa

from celery_sagas import (
    Abort,
    AskFailed,
    AskTimeout,
    CallFailed,
    Message,
    Rejected,
    SleepCancelled,
    workflow,
)
from celery_sagas.workflows import machine, records
from tests.calls.parts import names, status, task
from tests.support.servers import unique_name


class Placed(Message):
    order: str = "k"
    n: int = 0


class Approved(Message):
    order: str = "k"
    by: str = "ann"


class Said(Message):
    what: object


def flow_of(function, **options):
    function.__annotations__["placed"] = Placed
    return workflow(**{"key": "order", "receives": [Approved], "name": "wf", **options})(function)


def said(h):
    return [each.what for each in h.messages(Said)]


async def checkout(flow, placed):
    await flow.call(task("reserve", placed.order), undo=task("release"))
    await flow.call(task("charge", placed.order), undo=task("refund"))
    if await flow.receive(Approved, timeout=timedelta(days=2), name="approval") is None:
        raise Abort("nobody approved", then=Said(what="sorry"))
    await flow.sleep(timedelta(hours=1), name="cooling off")
    flow.publish(Said(what=str(await flow.call(task("ship"), returns=datetime))))


@pytest.fixture
def shop(harness):
    h = harness(flow_of(checkout))
    for name in ("reserve", "charge", "release", "refund"):
        h.stub(name, returns=name)
    h.stub("ship", returns="2031-01-01T00:00:00")
    return h


@pytest.mark.every_database
@pytest.mark.parametrize("early", [False, True])
def test_a_checkout_runs_through_and_an_operator_can_cut_its_sleep_short(shop, early):
    for message in [Approved(), Placed()][:: 1 if early else -1]:
        shop.send(message)
    [sleep] = shop.timeouts
    assert sleep.name == "cooling off"
    assert shop.instances.get("wf", "k").state.flow_waits[0].startswith('sleep "cooling off" at ')
    shop.timeouts.trigger(sleep)
    assert (said(shop), status(shop, "wf")) == (["2031-01-01 00:00:00"], "completed")


def test_abort_undoes_the_calls_newest_first(shop):
    shop.send(Placed()), shop.send(Placed()), shop.advance(timedelta(days=2))
    assert [(each.name, each.args) for each in shop.tasks[2:]] == [
        *[("refund", ("charge",)), ("release", ("reserve",))]
    ]
    assert (said(shop), status(shop, "wf")) == (["sorry"], "aborted")
    assert "nobody approved" in [each.reason for each in shop.instances.journal("wf", "k")]


def test_failures_and_cancellations_are_exceptions_that_the_code_can_catch(harness):
    async def code(flow, placed):
        for wait in (lambda: flow.call(task("a")), lambda: flow.call(task("b"), timeout=5)):
            try:
                await wait()
            except CallFailed as failure:
                flow.publish(Said(what=[failure.task, failure.timed_out]))
        with suppress(SleepCancelled):
            await flow.sleep(1000)
            return
        flow.publish(Said(what="woken"))

    h = harness(flow_of(code))
    h.stub("a", raises=ValueError)
    h.send(Placed()), h.advance(5), h.timeouts.cancel(h.timeouts[0])
    assert said(h) == [["a", False], ["b", True], "woken"]


def test_an_uncaught_failure_is_parked_and_its_call_can_be_run_anew(harness):
    async def code(flow, placed):
        flow.publish(Said(what=await flow.call(task("a"))))

    h = harness(flow_of(code), raise_errors=False)
    h.stub("a", raises=ValueError("down"))
    h.send(Placed()), h.advance(100)
    assert "a failed: ValueError: down" in h.failed[0].error
    h.stub("a", returns=1), h.calls.retry(h.calls[0])
    assert (said(h), h.failed) == ([1], [])


@pytest.mark.every_database
def test_a_step_commits_once_and_one_that_raises_is_rolled_back(harness):
    class Taken(Exception):
        pass

    def write(ctx, text) -> tuple[str, datetime]:
        ctx.session.execute(sa.text(f"INSERT INTO {table} VALUES (:text)"), {"text": text})
        ctx.publish(Said(what=text))
        if text == "bad":
            raise Taken("seat", 7)
        return text, ctx.now

    async def code(flow, placed):
        _, at = await flow.step(write, "a")
        try:
            await flow.step(write, text="bad")
        except Taken as error:
            taken = error.args
        await flow.sleep(5)
        await flow.step(write, f"{taken} {(flow.now - at).seconds}")

    h, table = harness(flow_of(code)), unique_name()
    with h.engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {table} (text VARCHAR(50))")
    h.send(Placed()), records.cache.clear(), h.advance(5)
    with h.engine.connect() as connection:
        written = connection.exec_driver_sql(f"SELECT * FROM {table}").scalars().all()
    assert written == said(h) == ["a", "('seat', 7) 5"]


def test_gather_runs_helpers_side_by_side(harness):
    async def helper(flow, seconds):
        await flow.sleep(seconds, name="wait")
        return await flow.call(task("echo", seconds), returns=int)

    async def code(flow, placed):
        results = await flow.gather(helper(flow, 9), helper(flow, 3), flow.gather())
        flow.publish(Said(what=results))

    h = harness(flow_of(code))
    h.stub("echo", returns=lambda n: n)
    h.send(Placed())
    assert [each.name for each in h.timeouts] == ["wait 2", "wait"]
    h.advance(9)
    assert said(h) == [[9, 3, []]]


def test_first_withdraws_the_others_whose_clean_up_runs(harness):
    async def slow(flow):
        try:
            await flow.gather(
                flow.sleep(50), flow.call(task("a"), limit="one"), flow.call(task("b"), limit="one")
            )
        except Exception:
            flow.publish(Said(what="caught"))
        finally:
            flow.publish(Said(what="cleaned up"))

    async def code(flow, placed):
        won = await flow.first(slow(flow), flow.receive(Approved, timeout=99))
        flow.publish(Said(what=won.by))
        flow.publish(Said(what=(await flow.first(flow.receive(Approved), slow(flow))).by))
        await flow.receive(Approved)

    h = harness(flow_of(code), sagas_limits={"one": {"concurrency": 1}})
    h.send(Placed()), h.send(Approved()), h.send(Approved(by="bob")), h.stub("a")
    assert said(h) == ["cleaned up", "ann", "cleaned up", "bob"]
    assert (names(h), h.timeouts, h.calls) == (["a", "a"], [], [])
    assert "a returned" not in h.timeline()


def test_a_workflow_can_be_a_child_and_its_result_is_typed(harness):
    async def child(flow, approved: Approved):
        await flow.sleep(5)
        return Placed(n=7)

    async def parent(flow, placed):
        flow.publish(Said(what=(await flow.call(Approved(), returns=Placed)).n))

    h = harness(flow_of(parent, receives=[]), workflow(key="order")(child))
    h.send(Placed()), h.advance(5)
    assert said(h) == [7]


def test_ask_reaches_a_workflow_whose_reply_may_come_turns_later(harness):
    async def code(flow, placed):
        flow.reply(Said(what=await flow.call(task("quote"))))
        while (approved := await flow.receive(Approved)).by != "boss":
            if approved.by == "nobody":
                raise Rejected("who?")
            flow.reply(Said(what=approved.by))

    h = harness(flow_of(code))
    h.stub("quote", returns=12, after=3)
    assert h.ask(Placed(), Said).what == 12
    with pytest.raises(Rejected, match="who"):
        h.ask(Approved(by="nobody"), Said)
    assert h.ask(Approved(), Said).what == "ann"
    with pytest.raises(AskFailed, match="the workflow completed"):
        h.ask(Approved(by="boss"), Said)


def test_a_reply_that_nobody_awaits_or_handles_is_no_failure(harness, caplog):
    async def code(flow, placed):
        flow.reply(Said(what=1))

    h = harness(flow_of(code))
    with caplog.at_level(logging.INFO, "celery_sagas"):
        h.send(Placed())
    assert (said(h), h.failed.list()) == ([], [])
    assert "replied with a Said that nobody awaits" in caplog.text


def test_a_reply_to_a_plain_send_reaches_its_handler(harness):
    async def code(flow, placed):
        flow.reply(Approved(by="me"))
        flow.publish(Said(what=(await flow.receive(Approved)).by))

    h = harness(flow_of(code))
    h.send(Placed())
    assert said(h) == ["me"]


@pytest.mark.every_database
def test_a_question_for_a_missing_workflow_can_fail_at_once(harness):
    async def code(flow, placed):
        await flow.receive(Approved)

    h = harness(flow_of(code, if_missing="ignore"))
    with pytest.raises(AskFailed):
        h.ask(Approved(), Said)
    h.send(Placed())
    assert h.instances.get("wf", "k").status == "live"


def test_the_timeline_says_why_an_ask_may_have_waited_in_vain(harness):
    async def code(flow, placed):
        flow.reply(Said(what=await flow.call(task("quote"))))

    h = harness(flow_of(code))
    with pytest.raises(AskTimeout):
        h.ask(Placed(), Said)
    assert "A call with no stub" in h.timeline()


def test_one_deadline_over_many_messages_stays_where_it_was_moved(harness):
    async def collect(flow):
        while True:
            await flow.receive(Approved)

    async def code(flow, placed):
        await flow.first(collect(flow), flow.sleep(60, name="deadline"))

    h = harness(flow_of(code))
    h.send(Placed())
    [deadline] = h.timeouts.list()
    h.timeouts.reschedule(deadline.id, delay=600)
    h.send(Approved())
    h.advance(599)
    assert h.instances.get("wf", "k").status == "live"
    h.advance(1)
    assert h.instances.get("wf", "k").status == "completed"


@pytest.mark.every_database
def test_restart_empties_the_record_and_keeps_the_messages_not_yet_taken(harness):
    async def code(flow, placed):
        for _ in range(30):
            await flow.sleep(1)
        if placed.n < 2:
            flow.restart(Placed(n=placed.n + 1))
        flow.publish(Said(what=(await flow.receive(Approved)).by))

    h = harness(flow_of(code))
    h.send(Placed()), h.send(Approved()), h.advance(61)
    assert h.instances.get("wf", "k").state.flow_turns == 2
    h.advance(29)
    with h.engine.connect() as connection:
        query = sa.text("SELECT count(*) FROM celery_sagas_pages WHERE endpoint = :name")
        assert connection.scalar(query, {"name": h.sagas.settings.endpoint}) == 0
    assert said(h) == ["ann"]


def test_a_record_has_a_limit_that_points_to_restart(harness, monkeypatch):
    async def code(flow, placed):
        while True:
            await flow.sleep(1)

    monkeypatch.setattr(machine, "MOST_AWAITS", 5)
    h = harness(flow_of(code), raise_errors=False)
    h.send(Placed()), h.advance(10)
    assert "flow.restart" in h.failed[0].error


def test_dropping_a_workflow_from_memory_has_no_effect_and_replays_log_nothing(harness, caplog):
    @contextmanager
    def announced(flow):
        try:
            yield
        finally:
            flow.publish(Said(what="left"))
            logging.getLogger("shop").warning("left")

    async def code(flow, placed):
        logging.getLogger("shop").warning("began")
        try:
            with announced(flow):
                await flow.sleep(1), await flow.sleep(1)
        finally:
            await flow.call(task("tidy"))

    h = harness(flow_of(code))
    h.send(Placed()), records.cache.clear(), h.advance(1), records.cache.clear()
    assert (said(h), names(h), caplog.messages) == ([], [], ["began"])
    h.advance(1)
    assert (said(h), names(h), caplog.messages) == (["left"], ["tidy"], ["began", "left"])


def test_time_and_chance_are_the_same_in_each_replay(harness):
    async def code(flow, placed):
        drawn = [str(flow.now), flow.random.random(), str(flow.uuid()), str(flow.uuid()), flow.key]
        flow.publish(Said(what=drawn))
        await flow.sleep(5)
        flow.publish(Said(what=drawn))

    h = harness(flow_of(code))
    h.send(Placed()), h.send(Placed(order="other")), records.cache.clear(), h.advance(5)
    first, other, again, _ = said(h)
    assert first == again and len({*first[1:], *other[1:]}) == 8
