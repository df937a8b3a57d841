"""A workflow's code means what a Python reader expects, though it is suspended and replayed."""

import decimal
import gc
import weakref
from contextlib import suppress
from contextvars import ContextVar

import pytest
from pydantic import ValidationError

from celery_sagas import Abort, CallFailed
from celery_sagas.testing import Harness
from celery_sagas.workflows import records
from tests.calls.parts import task
from tests.workflows.test_flow import Placed, Said, flow_of, said

tenant = ContextVar("tenant", default="nobody")


class Picky(Exception):
    def __new__(cls, *, seat):
        return super().__new__(cls)

    def __init__(self, *, seat):
        self.seat = seat


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("act", "cls", "look"),
    [
        (lambda: Placed(n="x"), ValidationError, lambda e: e.errors()[0]["loc"][0] == "n"),
        (lambda: open("/no/such/file"), OSError, lambda e: (e.errno, e.filename[:3]) == (2, "/no")),  # noqa: SIM115
        (lambda: raising(Picky(seat=7)), Picky, lambda e: e.seat == 7),
        (lambda: {}["seat"], KeyError, lambda e: e.args == ("seat",)),
    ],
)
def test_what_a_step_raises_is_caught_in_the_same_way_in_a_replay(act, cls, look):
    async def code(flow, placed):
        try:
            await flow.step(lambda ctx: act())
        except cls as error:
            fits = look(error)
        await flow.sleep(1)
        flow.publish(Said(what=fits))

    with Harness(flow_of(code)) as h:
        h.send(Placed()), records.cache.clear(), h.advance(1)
        assert said(h) == [True]


@pytest.mark.parametrize("cold", [False, True])
def test_a_with_block_around_an_await_holds_for_its_own_code_only(cold):
    async def part(flow, name, seconds):
        token = tenant.set(name)
        try:
            await flow.sleep(seconds)
            return [tenant.get(), await flow.step(lambda ctx: tenant.get())]
        finally:
            tenant.reset(token)

    async def code(flow, placed):
        with decimal.localcontext() as context:
            context.prec = 2
            seen = await flow.gather(part(flow, "a", 1), part(flow, "b", 2))
            flow.publish(Said(what=[*seen, tenant.get(), str(decimal.Decimal(1) / 3)]))

    with Harness(flow_of(code)) as h:
        h.send(Placed())
        assert (tenant.get(), decimal.getcontext().prec) == ("nobody", 28)
        if cold:
            records.cache.clear()
        h.advance(2)
        assert said(h) == [[["a", "a"], ["b", "b"], "nobody", "0.33"]]


def test_the_code_sees_what_middleware_has_set_for_this_input():
    def name_the_tenant(message, ctx, call_next):
        token = tenant.set(type(message).__name__)
        call_next()
        tenant.reset(token)

    async def code(flow, placed):
        seen.append(tenant.get())
        await flow.sleep(1)
        seen.append(tenant.get())

    with Harness(flow_of(code)) as h:
        seen = []
        h._runtime.registry.add_middleware(name_the_tenant)
        h.send(Placed()), h.advance(1)
        assert (seen[0], seen[-1]) == ("Placed", "Sleep")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_loop_that_catches_everything_can_still_be_dropped_from_memory():
    turns = []

    async def code(flow, placed):
        while len(turns) < 10_000:
            turns.append(1)
            try:
                await flow.call(task("a"))
            except BaseException:
                continue

    with Harness(flow_of(code)) as h:
        h.send(Placed()), records.cache.clear()
    gc.collect()
    assert len(turns) < 1000


@pytest.mark.parametrize("ending", ["wins", "aborts", "is nested"])
def test_a_withdrawn_parts_finally_block_runs_to_its_end_before_the_code_goes_on(ending):
    async def tidy(flow):
        try:
            await flow.sleep(50)
        finally:
            await flow.sleep(1)
            flow.publish(Said(what="tidied"))

    async def quick(flow):
        await flow.sleep(1)
        if ending == "aborts":
            raise Abort

    async def code(flow, placed):
        slow = flow.gather(tidy(flow), flow.sleep(9)) if ending == "is nested" else tidy(flow)
        try:
            await (flow.gather if ending == "aborts" else flow.first)(quick(flow), slow)
        finally:
            flow.publish(Said(what="went on"))

    with Harness(flow_of(code)) as h:
        h.send(Placed()), h.advance(2)
        assert (said(h), h.timeouts) == (["tidied", "went on"], [])


def test_a_wait_that_an_error_or_a_withdrawal_passes_over_is_no_mistake():
    async def later(wait):
        return await wait

    async def in_turn(flow):
        for wait in [flow.call(task("a")), flow.call(task("b"))]:
            await wait

    async def code(flow, placed):
        with suppress(CallFailed):
            await in_turn(flow)
        await flow.first(flow.step(lambda ctx: 1), later(flow.sleep(5)))

    with Harness(flow_of(code)) as h:
        h.stub("a", raises=ValueError), h.send(Placed())
        assert h.instances.get("wf", "k").status == "completed"


@pytest.mark.parametrize("error", [Abort, KeyError, None])
def test_an_instance_that_is_done_with_leaves_memory_though_an_error_refers_to_it(error):
    async def code(flow, placed):
        machines.append(weakref.ref(flow._run))
        try:
            await flow.step(lambda ctx: 1 / 0)
        except ZeroDivisionError as caught:
            kept = caught
        if error:
            raise error
        await flow.sleep(5)
        return kept

    machines = []
    with Harness(flow_of(code), raise_errors=False) as h:
        h.send(Placed())
    del h
    records.cache.clear(), gc.collect(), gc.collect()
    assert machines and not any(each() for each in machines)


@pytest.mark.parametrize("parts", [1, 2])
def test_an_instance_that_is_dropped_from_the_cache_needs_no_collector_to_leave_memory(parts):
    async def code(flow, placed):
        messages.append(weakref.ref(placed))
        await (flow.first(flow.sleep(5), flow.sleep(6)) if parts > 1 else flow.sleep(5))

    messages = []
    with Harness(flow_of(code)) as h:
        h.send(Placed())
        gc.collect()
        assert any(each() for each in messages)
        gc.disable()
        try:
            records.cache.clear()
            assert not any(each() for each in messages)
        finally:
            gc.enable()
