"""A workflow's signature in the harness and under ``task_always_eager``."""

from datetime import date
from unittest.mock import Mock

import pytest
from celery import Celery, chord, signature
from pydantic import BaseModel

from celery_sagas import (
    Abort,
    BrokerUnavailable,
    CallFailed,
    ConfigurationError,
    Flow,
    InvalidArgument,
    Message,
    Rejected,
    RetryPolicy,
    Sagas,
    SagasError,
    Unrecoverable,
    WorkflowFailed,
    workflow,
)
from celery_sagas.testing import Harness

DAY = 86_400
broken = set()


class Go(Message):
    order: int


class Span(BaseModel):
    first: date


@workflow
async def double(flow: Flow, number: int) -> int:
    await flow.sleep(60)
    return number * 2


@workflow(key="order", receives=[Go])
async def ship(flow: Flow, order: int, note: str = "") -> str:
    if order < 0:
        raise Rejected("No such order.")
    await flow.receive(Go)
    if order in broken:
        raise Unrecoverable("The van has broken down.")
    return f"shipped {order}{note}"


@workflow
async def calling(flow: Flow, target: dict) -> object:
    try:
        return await flow.call(signature(target))
    except CallFailed as failure:
        return str(failure)


@pytest.fixture(autouse=True)
def mended():
    yield
    broken.clear()


def linked(*args, **options):
    return ship.apply_async(args, link=signature("told"), link_error=signature("alarm"), **options)


def published(h):
    return [(each.name, *each.args) for each in h.tasks]


def stored(h):
    with h.engine.connect() as connection:
        query = "select body, result, state from celery_sagas_tasks where endpoint = '{}'"
        return connection.exec_driver_sql(query.format(h.sagas.settings.endpoint)).all()


def test_its_task_has_the_name_that_celery_would_give_and_its_stored_name_stays():
    named = workflow(name="billing.close")(double.function)
    assert (double.s().task, double.name) == (f"{__name__}.double", "double")
    assert (named.si(1).task, named.si(1).immutable) == ("billing.close", True)
    assert double.signature([1], countdown=5).options == {"countdown": 5}


def test_a_link_runs_once_with_the_result_when_the_run_ends(harness):
    h = harness(ship)
    handle = linked(7, task_id="once")
    linked(7, task_id="once")
    h.advance(30 * DAY)
    assert published(h) == []
    handle.send(Go(order=7))
    h.advance(30 * DAY)
    assert published(h) == [("told", "shipped 7")]
    assert stored(h) == []


def test_an_id_that_is_forgotten_has_its_link_again(harness):
    brief = workflow(retention=60)(double.function)
    h = harness(brief, sagas_retention=DAY)
    h.advance(2 * DAY)
    for number in (1, 2):
        brief.apply_async([number], task_id="again", link=signature("told"))
        h.advance(3600)
        h.advance(1)
    assert published(h) == [("told", 2), ("told", 4)]


def test_a_plain_delay_stores_no_task(harness):
    h = harness(ship)
    ship.delay(7)
    assert stored(h) == []


def test_every_start_that_joins_a_run_is_continued(harness):
    h = harness(ship)
    ship.delay(7)
    linked(7), linked(7)
    h.send(Go(order=7))
    assert published(h) == [("told", "shipped 7")] * 2


def test_a_failure_calls_back_once_and_a_later_success_continues_nothing(harness):
    h = harness(ship, raise_errors=False)
    broken.add(7)
    handle = linked(7)
    handle.send(Go(order=7))
    h.failed.retry(h.failed[0].id)
    assert (handle.status, published(h)) == ("failed", [("alarm", handle.id)])
    broken.clear()
    h.failed.retry(h.failed[0].id)
    assert (handle.get(), published(h)) == ("shipped 7", [("alarm", handle.id)])


def break_down(h):
    broken.add(7)
    h.send(Go(order=7))


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda h: h.instances.abort(ship, 7, reason="Too late."), "was aborted: Too late."),
        (lambda h: h.instances.terminate(ship, 7, reason="Stuck."), "was terminated: Stuck."),
        (lambda h: h.instances.erase(ship, 7), "It was erased."),
        (break_down, "The van has broken down."),
    ],
)
def test_an_end_without_a_result_fails_the_canvas_with_its_cause(harness, end, cause):
    h = harness(ship, calling, raise_errors=False)
    h.stub("told")
    caller = calling.delay(ship.s(7) | signature("told"))
    end(h)
    assert cause in caller.get(timeout=60)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([-1], "was rejected: No such order."),
        (["seven"], "bad argument: order"),
        ([7, "other"], "still running"),
    ],
)
def test_a_start_that_leads_to_no_run_fails_the_canvas_with_its_cause(harness, args, cause):
    harness(ship, calling)
    ship.delay(7)
    assert cause in calling.delay(ship.s(*args) | signature("told")).get(timeout=60)


def test_a_start_that_is_dropped_expires_or_is_withdrawn_calls_back(harness):
    ignoring = workflow(key="order", receives=[Go], if_running="ignore")(ship.function)
    h = harness(ignoring)
    alarm = {"link_error": signature("alarm")}
    ignoring.delay(1)
    dropped = ignoring.apply_async([1, "other"], **alarm)
    withdrawn = ignoring.apply_async([2], countdown=60, **alarm)
    withdrawn.abort()
    expired = ignoring.apply_async([3], countdown=60, expires=30, **alarm)
    h.advance(120)
    assert published(h) == [("alarm", each.id) for each in (dropped, withdrawn, expired)]


def test_an_erased_result_is_not_passed_on(harness, monkeypatch):
    h = harness(ship)
    handle = linked(7, "secret")
    with h._driver.paused(), monkeypatch.context() as patch:
        patch.setattr(h._recorder, "connect", Mock(side_effect=BrokerUnavailable))
        handle.send(Go(order=7))
        h._driver.step()
        assert "secret" in str([bytes(row.result) for row in stored(h)])
        h.instances.erase(ship, 7)
        assert "secret" not in str([bytes(row.result) for row in stored(h)])
    h.run()
    assert published(h) == [("alarm", handle.id)]


@pytest.mark.every_database
def test_bad_or_oversized_links_are_refused_and_start_nothing(harness):
    h = harness(ship, sagas_max_bytes=2000)
    with pytest.raises(InvalidArgument, match="link= takes a signature"):
        ship.apply_async([7], link="told")
    with pytest.raises(InvalidArgument, match="sagas_max_bytes"):
        ship.apply_async([7], link=signature("told", ["x" * 3000]))
    assert h.instances.list() == []


@pytest.mark.every_database
def test_a_called_chord_takes_workflows_in_its_header_and_body(harness):
    @workflow
    async def total(flow: Flow, numbers: list[int]) -> int:
        return sum(numbers)

    h = harness(double, total, calling)
    h.stub("three", returns=3)
    began = h.now
    canvas = chord([double.s(1), signature("three") | double.s(), signature("three")], total.s())
    assert calling.delay(canvas | double.s()).get(timeout=DAY) == 22
    assert (h.now - began).total_seconds() == 120


@pytest.mark.every_database
def test_an_enqueued_or_scheduled_workflow_starts_and_holds_its_place_in_a_limit(harness):
    h = harness(ship, sagas_limits={"vans": {"concurrency": 1}})
    first = h.sagas.enqueue(ship.s(1), limit="vans")
    h.sagas.enqueue(ship.s(2), limit="vans")
    h.sagas.schedule(ship.s(3), delay=60)
    h.advance(DAY)
    assert sorted(each.key for each in h.instances.list(status="live")) == ["1", "3"]
    h.send(Go(order=1))
    assert (ship.handle(id=first).get(), ship.handle(2).status) == ("shipped 1", "live")


def test_a_failed_workflow_is_not_retried_by_a_policy(harness):
    h = harness(ship)
    h.sagas.enqueue(ship.s(-1).on_error(signature("alarm")), retry=RetryPolicy(attempts=3))
    h.advance(DAY)
    assert [each.name for each in h.tasks].count("alarm") == 1


def test_a_task_that_is_lost_starts_one_run(harness):
    h = harness(double, calling)
    h.lose(double, times=2)
    assert calling.delay(double.s(1) | double.s()).get(timeout=DAY) == 4
    assert len(h.instances.list(saga=double)) == 2


@pytest.mark.parametrize("make", [lambda: ship.s(7), lambda: ship.s(7) | signature("told")])
def test_an_abort_reaches_a_called_workflow(harness, make):
    harness(ship, calling)
    caller = calling.delay(make())
    assert ship.handle(7).status == "live"
    caller.abort()
    assert (caller.status, ship.handle(7).status) == ("aborted", "aborted")


def test_an_abort_spares_a_run_that_the_canvas_only_joined(harness):
    harness(ship, calling)
    first = ship.delay(7)
    calling.delay(ship.s(7) | signature("told")).abort()
    assert first.status == "live"


@pytest.mark.parametrize(("immutable", "given"), [(False, 10), (True, 0)])
def test_a_workflow_is_a_child_and_an_undo(harness, immutable, given):
    @workflow(key="amount")
    async def refund(flow: Flow, amount: int) -> None:
        await flow.sleep(DAY)

    @workflow
    async def parent(flow: Flow) -> None:
        await flow.call(double.s(5), undo=refund.si(0) if immutable else refund.s())
        raise Abort("Changed our mind.")

    h = harness(parent, double, refund)
    handle = parent.delay()
    h.advance(3600)
    assert (handle.status, refund.handle(given).status) == ("aborting", "live")
    assert double.s().task not in [each.name for each in h.tasks]
    h.advance(DAY)
    assert handle.status == "aborted"


def test_models_and_messages_pass_through_a_signature(harness):
    @workflow
    async def year(flow: Flow, span: Span) -> Go:
        return Go(order=span.first.year)

    @workflow(key="order")
    async def take(flow: Flow, go: Go) -> int:
        return go.order

    harness(year, take, calling)
    assert calling.delay(year.s(Span(first=date(2030, 1, 2))) | take.s()).get(timeout=60) == 2030
    assert calling.delay(take.s(Go(order=3))).get(timeout=60) == 3


@pytest.mark.parametrize("if_running", ["fail", "ignore"])
def test_a_child_whose_key_is_running_fails_its_call(harness, if_running):
    busy = workflow(key="order", receives=[Go], if_running=if_running)(ship.function)
    harness(busy, calling)
    busy.delay(7)
    assert "ship" in calling.delay(busy.s(7, "other")).get(timeout=60)


@pytest.mark.every_database
def test_a_cron_rule_starts_a_run_each_time(harness):
    h = harness(double)
    h.sagas.schedule(double.s(1), cron="0 * * * *", key="hourly")
    h.advance(3 * 3600)
    assert len(h.instances.list(saga=double)) == 3


@pytest.mark.parametrize("options", [{}, {"name": "double"}])
def test_another_services_task_may_be_named_like_a_workflow(options):
    own = workflow(**options)(double.function)
    with Harness(own, calling) as h:
        h.stub("double", returns="theirs")
        assert calling.delay(signature("double", [1])).get(timeout=1) == "theirs"
        assert calling.delay(own.s(1)).get(timeout=DAY) == 2


def test_a_failed_child_keeps_its_parent_waiting_for_the_retry(harness):
    h = harness(ship, calling, raise_errors=False)
    caller = calling.delay(ship.s(7))
    break_down(h)
    assert (ship.handle(7).status, caller.status) == ("failed", "live")
    broken.clear()
    h.failed.retry(h.failed[0].id)
    assert caller.get(timeout=60) == "shipped 7"


def test_a_child_can_be_stubbed():
    with Harness(calling) as h:
        h.stub(double, returns="stubbed")
        assert calling.delay(double.s(1)).get(timeout=1) == "stubbed"


# Eager


@pytest.fixture
def eager(sqlite_url):
    with Celery("eager", broker="memory://", set_as_current=False) as app:
        app.conf.update(sagas_database_url=sqlite_url, task_always_eager=True)
        app.sagas, app.seen = Sagas(app), []
        app.sagas.migrate()
        app.sagas.register(ship, calling)

        @app.task(shared=False)
        def note(value):
            app.seen.append(value)
            return value

        @app.sagas.workflow
        async def noted(flow: Flow, number: int) -> int:
            return await flow.call(note.s(number + 1), returns=int)

        app.note, app.noted = note, noted
        yield app
        app.sagas.close()
        app.sagas._host.retire()


def test_an_eager_chain_goes_through_a_workflow(eager):
    chain = eager.note.s(1) | eager.noted.s() | eager.note.s()
    assert (chain.delay().get(), eager.seen) == (2, [1, 2, 2])
    assert calling.delay(eager.noted.s(5) | eager.noted.s()).get(timeout=5) == 7


def test_an_eager_link_runs_once_whether_or_not_the_workflow_waits(eager):
    eager.noted.s(1).apply_async(link=eager.note.s())
    ship.s(7).apply_async(link=eager.note.s())
    ship.apply_async([8], link=eager.note.s())
    assert eager.seen == [2, 2]
    eager.sagas.send(Go(order=7))
    eager.sagas.send(Go(order=8))
    assert eager.seen == [2, 2, "shipped 7", "shipped 8"]


def test_an_eager_chain_says_that_it_cannot_wait_and_raises_a_failure(eager):
    with pytest.raises(SagasError, match="cannot wait"):
        (ship.s(7) | eager.note.s()).delay()
    assert "cannot wait" in calling.delay(ship.s(8) | eager.note.s()).get(timeout=5)
    with pytest.raises(WorkflowFailed, match="No such order"):
        ship.s(-1).delay().get()
    assert eager.seen == []


def test_a_task_keeps_a_name_that_it_shares_with_a_workflow(eager):
    named = eager.sagas.register(workflow(name="shim")(double.function))
    eager.finalize()

    @eager.task(name="shim", shared=False)
    def shim():
        return "the task"

    eager.sagas.enqueue(shim.s())
    assert shim.delay().get() == "the task"
    with pytest.raises(ConfigurationError, match="both named"):
        named.s(1)
