"""A key from `flow.uuid()` is new after its work has been undone, and otherwise stays the same."""

import json
from base64 import b64decode, b64encode

import pytest

from celery_sagas import Abort, Flow, InvalidArgument, SagasError, workflow
from celery_sagas.testing import Harness
from celery_sagas.workflows import records
from tests.calls.parts import status, task
from tests.workflows.test_flow import Placed, Said, flow_of, said


@pytest.fixture
def run(harness):
    def run(code):
        h = harness(flow_of(code), raise_errors=False)
        h.stub("reserve"), h.stub("charge"), h.stub("refund"), h.stub("bad", raises=ValueError)
        h.send(Placed())
        return h

    return run


def charge(flow, key):
    return flow.call(task("charge", str(key)), undo=task("refund"))


def keys(h, name="charge"):
    return [each.args[0] for each in h.tasks if each.name == name]


def rewind(h, to, undo, force=False):
    h.instances.rewind("wf", "k", to=to, undo=undo, force=force)


def finish(h):
    """The rest of the run needs a replay."""
    records.cache.clear(), h.advance(60)
    assert (status(h, "wf"), h.failed) == ("completed", [])


@pytest.mark.parametrize("undo", [False, True])
@pytest.mark.parametrize("to", [2, 3])
@pytest.mark.parametrize("source", ["uuid", "random", "a kept generator"])
def test_a_key_is_new_only_if_the_rewind_undoes(run, source, to, undo):
    async def code(flow, placed):
        generator, before = flow.random, str(flow.uuid())
        await flow.call(task("reserve", before))
        await flow.step(lambda ctx: None)
        flow.publish(Said(what="charging"))
        draws = {"uuid": flow.uuid, "random": flow.random.random}
        await charge(flow, key := draws.get(source, generator.random)())
        await flow.sleep(60)
        flow.publish(Said(what=[before, str(key)]))

    h = run(code)
    rewind(h, to, undo), finish(h)
    first, second = keys(h)
    assert (first != second) == undo
    assert said(h) == [*["charging"] * (4 - to), [*keys(h, "reserve"), second]]


def key_from_the_start(written=str):
    async def code(flow, placed):
        key = flow.uuid()
        await flow.call(task("reserve"))
        await flow.call(task("charge", written(key)), undo=task("refund"))
        await flow.sleep(60)

    return code


@pytest.mark.parametrize(
    "written", [str, lambda key: f"fee{key.hex}0", lambda key: str(key).upper(), lambda key: [key]]
)
def test_a_rewind_is_refused_if_an_undone_call_would_get_its_old_key(run, written):
    h = run(key_from_the_start(written))
    with pytest.raises(InvalidArgument, match=r"step 2, charge, .* rewind to step 1\."):
        rewind(h, 2, True)
    assert (keys(h, "charge")[1:], h.instances.steps("wf", "k")[-1].kind) == ([], "sleep")
    rewind(h, 1, True), finish(h)
    first, second = keys(h)
    assert first != second


@pytest.mark.parametrize(("undo", "force"), [(False, False), (True, True)])
def test_an_old_key_is_used_again_if_nothing_is_undone_or_the_rewind_is_forced(run, undo, force):
    h = run(key_from_the_start())
    rewind(h, 2, undo, force), finish(h)
    first, second = keys(h)
    assert first == second


@pytest.mark.parametrize("place", ["beside a new value", "in a header", "in a member's header"])
def test_an_old_key_is_found_wherever_the_call_has_it(run, place):
    async def code(flow, placed):
        await flow.call(task("reserve", key := str(flow.uuid())))
        header = task("charge", headers={"key": key})
        called = {
            "beside a new value": task("charge", str(flow.uuid()), key),
            "in a header": header,
            "in a member's header": task("reserve") | header,
        }
        await flow.call(called[place], undo=task("refund"))
        await flow.sleep(60)

    with pytest.raises(InvalidArgument, match="rewind to step 1"):
        rewind(run(code), 2, True)


@workflow
async def payment(flow: Flow, key: str, fails: bool = False):
    await charge(flow, key)
    if fails:
        raise Abort("declined")
    await flow.sleep(30)


@pytest.mark.parametrize("child", ["running", "withdrawn", "aborted", "aborted and reraised"])
def test_a_child_that_undoes_its_own_calls_is_given_a_new_key(harness, child):
    async def code(flow, placed):
        call = flow.call(payment.s(str(flow.uuid()), fails=bool(broken)))
        try:
            await (flow.first(call, flow.sleep(1)) if child == "withdrawn" else call)
        finally:
            if child == "aborted and reraised":
                await flow.sleep(1)
        await flow.sleep(20)

    broken = [True] * child.startswith("aborted")
    h = harness(flow_of(code), payment, raise_errors=False)
    h.stub("charge"), h.stub("refund"), h.send(Placed()), h.advance(600 if broken else 2)
    if broken:
        with pytest.raises(SagasError, match=r"the same flow\.uuid"):
            h.failed.retry(h.failed[0])
    elif child == "running":
        with pytest.raises(InvalidArgument, match="runs its own undos"):
            rewind(h, 1, False)
    broken.clear(), rewind(h, 1, None), finish(h)
    first, second = keys(h)
    assert first != second


def test_a_rewind_is_refused_if_the_workflow_itself_undid_a_call_that_keeps_its_key(run):
    async def code(flow, placed):
        with pytest.raises(Exception, match="bad failed"):
            await flow.gather(charge(flow, flow.uuid()), flow.call(task("bad")))
        await flow.sleep(60)

    h = run(code)
    assert len(keys(h, "refund")) == 1
    with pytest.raises(InvalidArgument, match=r"step 1, charge, .* rewind to step 1\."):
        rewind(h, 2, None)
    rewind(h, 1, None), finish(h)
    assert len(set(keys(h))) == 2


def test_no_later_rewind_brings_back_a_key_that_was_undone(run):
    async def code(flow, placed):
        await flow.call(task("reserve", str(flow.uuid())))
        await charge(flow, flow.uuid())
        await flow.sleep(60)

    h = run(code)
    rewind(h, 2, True), rewind(h, 2, False), rewind(h, 1, False), rewind(h, 2, True), finish(h)
    assert [keys(h).index(each) for each in keys(h)] == [0, 1, 1, 1, 4]
    assert len(set(keys(h, "reserve"))) == 1


@pytest.mark.parametrize("is_format_2", [False, True])
def test_a_message_that_may_have_told_of_the_old_key_is_sent_again(harness, is_format_2):
    async def code(flow, placed):
        flow.publish(Said(what="before"))
        flow.publish(Said(what=(key := str(flow.uuid()))))
        await charge(flow, key)
        await flow.sleep(60)

    with Harness(flow_of(code)) as h:
        h.stub("charge"), h.send(Placed())
        [old], export = keys(h), json.loads(h.instances.export("wf", "k"))
    if is_format_2:  # It did not count what was sent before an await.
        state = json.loads(b64decode(export["sagas"][0]["state"]))
        state["flow_tail"] = state["flow_tail"].replace('"of":', '"no":')
        export["sagas"][0]["state"] = b64encode(json.dumps(state).encode()).decode()
    h = harness(flow_of(code))
    h.stub("charge"), h.stub("refund"), h.load(json.dumps(export).encode())
    rewind(h, 1, True), finish(h)
    [new] = keys(h)
    assert (said(h), new != old) == ([new], True)


@pytest.mark.parametrize("how", ["lost a race", "timed out"])
def test_a_key_is_new_if_the_workflow_itself_had_its_call_undone(harness, how):
    async def code(flow, placed):
        await flow.call(task("reserve"))
        if how == "lost a race":
            await flow.first(charge(flow, flow.uuid()), flow.sleep(1))
        else:
            with pytest.raises(Exception, match="no outcome"):
                await flow.call(task("charge", str(flow.uuid())), undo=task("refund"), timeout=1)
        await flow.sleep(50)

    h = harness(flow_of(code))
    h.stub("reserve"), h.stub("charge", after=2), h.stub("refund"), h.send(Placed()), h.advance(3)
    assert len(keys(h, "refund")) == 1
    rewind(h, 1, None), finish(h)
    assert len(set(keys(h))) == 2


@pytest.mark.parametrize("kind", ["call", "step"])
def test_a_retry_keeps_the_key_of_what_failed_and_renews_that_of_undone_clean_up(run, kind):
    def pay(ctx, key):
        used.append(key)
        if broken:
            raise TimeoutError

    async def code(flow, placed):
        await flow.call(task("reserve"))
        key = str(flow.uuid())
        try:
            await (
                flow.step(pay, key) if kind == "step" else flow.call(task("pay", key), timeout=5)
            )
        finally:
            await charge(flow, flow.uuid())
        await flow.sleep(60)

    used, broken = [], [True]
    h = run(code)
    h.advance(600), broken.clear(), h.failed.retry(h.failed[0], force=True), h.stub("pay")
    finish(h)
    used += keys(h, "pay")
    assert (len(used) > 1, len(set(used)), len(set(keys(h)))) == (True, 1, 2)
