"""Generated workflows do the same with their coroutine cached as when it is replayed each time."""

from datetime import datetime, timezone

from hypothesis import given, settings
from hypothesis import strategies as st

from celery_sagas import CallFailed
from celery_sagas.programs import records
from celery_sagas.testing import Harness
from tests.calls.parts import task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said

leaves = st.tuples(
    st.sampled_from(["sleep", "call", "fail", "receive", "step", "raise", "say", "changed"]),
    st.integers(1, 4),
)
programs = st.recursive(
    leaves,
    lambda parts: st.tuples(
        st.sampled_from(["in turn", "gather", "first", "try", "finally"]),
        st.lists(parts, min_size=1, max_size=3),
    ),
    max_leaves=12,
)


def step(ctx, n) -> int:
    ctx.publish(Said(what=f"step {n}"))
    return 12 // (n - 1)


async def run(flow, program):
    match program:
        case "sleep", n:
            return await flow.sleep(n * 1.01, name="nap")
        case "call" | "fail" as name, n:
            return await flow.call(task(name, n))
        case "receive", n:
            return getattr(await flow.receive(Approved, timeout=n * 1.003), "by", None)
        case "step", n:
            return await flow.step(step, n)
        case "raise", n:
            raise KeyError(n)
        case "say", n:
            return flow.publish(Said(what=[n, str(flow.now)]))
        case "changed", n:
            return flow.changed(str(n))
        case "in turn", parts:
            return [await run(flow, each) for each in parts]
        case "gather" | "first" as name, parts:
            return await getattr(flow, name)(*(run(flow, each) for each in parts))
        case "try", parts:
            try:
                return await run(flow, ("in turn", parts))
            except (CallFailed, KeyError, ZeroDivisionError) as error:
                return type(error).__name__
        case "finally", parts:
            try:
                return await run(flow, parts[0])
            finally:
                flow.publish(Said(what="finally"))
                await run(flow, ("try", parts[1:]))


def history(program, arrivals, *, forgetful):
    async def code(flow, placed):
        flow.publish(Said(what=await run(flow, ("try", [program]))))

    start = datetime(2031, 1, 1, tzinfo=timezone.utc)
    with Harness(flow_of(code), now=start, sagas_batch_size=1 if forgetful else 100) as h:
        h._runtime.rehearses = False
        if forgetful:
            h._runtime.registry.add_middleware(lambda m, c, run: (records.cache.clear(), run()))
        h.stub("call", returns=lambda n: n, after=1.5), h.stub("fail", raises=ValueError, after=2.2)
        h.send(Placed())
        for number, at in enumerate(arrivals):
            h.send(Approved(by=str(number)), delay=at + 0.0001 * number)
        h.advance(1000)
        return (
            said(h),
            [(each.name, each.args, each.at) for each in h.tasks],
            h.instances.get("wf", "k").status,
        )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(programs, st.lists(st.integers(0, 6), max_size=3))
def test_the_cache_changes_nothing(program, arrivals):
    cached = history(program, arrivals, forgetful=False)
    assert cached == history(program, arrivals, forgetful=True)
    assert cached[-1] == "completed"
