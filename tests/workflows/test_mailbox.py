"""A message that has waited in the mailbox fares as one that arrives at that moment would."""

import pytest

from celery_sagas import AskTimeout, Message, Rejected
from tests.calls.parts import status, task
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said
from tests.workflows.test_messages import brief, events


class Noted(Message):
    by: str = ""


class Declined(Message):
    order: str = "k"
    by: str = "bob"


@pytest.mark.parametrize("numbers", [[0, 1, 0], [0, 1, 0, 1, 0]])
def test_an_equal_start_behind_a_queued_one_is_queued_too(harness, numbers):
    h = harness(flow_of(brief, if_running="queue"))
    for n in numbers:
        h.send(Placed(n=n))
    h.advance(100)
    assert (said(h), h.failed) == (numbers, [])


@pytest.mark.parametrize("reply", [Said, None])
def test_a_rejection_of_the_start_reaches_those_who_join_before_and_after_it(harness, reply):
    async def code(flow, placed):
        await flow.sleep(10)
        flow.reject("sold out")
        await flow.sleep(1000)

    h = harness(flow_of(code))
    h.send(Placed())
    with pytest.raises(Rejected, match="sold out"):
        h.ask(Placed(), Said, timeout=60)
    with pytest.raises(Rejected, match="sold out"):
        h.ask(Placed(), reply, timeout=60)


# Order


async def in_helper(flow, cls):
    return await flow.receive(cls)


RACES = {
    "bare": lambda flow: flow.first(flow.receive(Approved), flow.receive(Declined)),
    "timed": lambda flow: flow.first(
        flow.receive(Approved, timeout=0), flow.sleep(0), flow.receive(Declined, timeout=0)
    ),
    "helpers": lambda flow: flow.first(in_helper(flow, Approved), in_helper(flow, Declined)),
    "nested": lambda flow: flow.first(flow.first(flow.receive(Approved)), flow.receive(Declined)),
}


def waiting(harness, code, *messages, **options):
    """Return a harness whose workflow runs the code once these messages are in its mailbox."""

    async def later(flow, placed):
        await flow.sleep(10)
        await code(flow)

    h = harness(flow_of(later, receives=[Approved, Declined], **options), raise_errors=False)
    for each in (Placed(), *messages):
        h.send(each)
    return h


@pytest.mark.every_database
@pytest.mark.parametrize("race", RACES)
def test_a_race_between_waiting_messages_goes_by_their_arrival(harness, race):
    async def code(flow):
        flow.publish(Said(what=[(await RACES[race](flow)).by for _ in range(4)]))

    h = waiting(
        harness, code, Declined(by="1"), Approved(by="2"), Declined(by="3"), Approved(by="4")
    )
    h.advance(10)
    assert (said(h), h.failed) == ([["1", "2", "3", "4"]], [])


def test_a_loop_takes_nothing_that_came_after_the_message_that_stops_it(harness):
    async def count(flow):
        while True:
            flow.publish(Said(what=(await flow.receive(Approved)).by))

    def code(flow):
        return flow.first(count(flow), flow.receive(Declined))

    h = waiting(harness, code, Approved(by="in time"), Declined(), Approved(by="too late"))
    h.advance(10)
    assert (said(h), [each.type for each in h.failed]) == (["in time"], ["Approved"])


def test_an_older_message_that_no_part_wants_changes_nothing(harness):
    async def code(flow):
        both = await flow.gather(flow.receive(Approved), flow.receive(Approved))
        third = await flow.first(flow.receive(Approved), flow.call(task("a")))
        flow.publish(Said(what=[each.by for each in (*both, third)]))

    ran = []
    h = waiting(harness, code, Declined(), *(Approved(by=each) for each in "123"))
    h.stub("a", returns=lambda: ran.append(1)), h.advance(10)
    assert (said(h), ran) == ([["1", "2", "3"]], [])


# Errors


def as_number(ctx, text) -> int:
    return int(text)


async def in_code(flow, text):
    return int(text)


async def in_step(flow, text):
    return await flow.step(as_number, text)


async def in_what_it_sends(flow, text):
    flow.publish(Noted(), delay=text if text == "x" else None)
    return int(text)


@pytest.mark.parametrize("read", [in_code, in_step, in_what_it_sends])
@pytest.mark.parametrize("act", ["discard", "correct"])
def test_the_waiting_message_that_breaks_the_code_is_the_failed_entry(harness, read, act):
    async def code(flow):
        while approved := await flow.receive(Approved, timeout=5):
            flow.publish(Said(what=await read(flow, approved.by)))

    h = waiting(harness, code, *(Approved(by=each) for each in "1x3"))
    h.advance(600)
    [entry] = h.failed
    assert (entry.body, said(h), status(h, "wf")) == (b'{"order":"k","by":"x"}', [1], "failed")
    if act == "discard":
        h.failed.discard(entry)
    else:
        h.failed.retry(entry, body=entry.body.replace(b"x", b"2"))
    h.advance(5)
    assert said(h) == {"discard": [1, 3], "correct": [1, 2, 3]}[act]
    assert (status(h, "wf"), h.failed) == ("completed", [])


def test_the_message_that_a_restart_was_given_is_the_failed_entry(harness):
    async def code(flow, placed):
        flow.publish(Said(what=6 // (placed.n + 1)))
        await flow.sleep(10)
        flow.restart(await flow.receive(Placed))

    h = harness(flow_of(code, receives=[Placed]), raise_errors=False)
    for n in (0, -1, 2):
        h.send(Placed(n=n))
    h.advance(600)
    assert [each.body for each in h.failed] == [b'{"order":"k","n":-1}']
    h.failed.discard(h.failed[0])
    assert (said(h), status(h, "wf")) == ([6, 2], "live")


def test_a_waiting_message_keeps_its_place_and_its_asker_through_a_passing_error(harness):
    def save(ctx):
        if blips and blips.pop():
            raise ConnectionError

    async def code(flow):
        for _ in range(2):
            approved = await flow.receive(Approved)
            await flow.step(save)
            flow.publish(Said(what=approved.by))
            flow.reply(Noted(by=approved.by))

    blips, h = [True] * 5, waiting(harness, code)
    with pytest.raises(AskTimeout):
        h.ask(Approved(by="1"), Noted, message_id="q", timeout=1)
    h.send(Approved(by="2")), h.advance(600)
    assert (said(h), h.ask(Approved(by="1"), Noted, message_id="q").by) == (["1", "2"], "1")


def test_a_message_that_only_the_clean_up_took_is_not_blamed(harness):
    async def code(flow):
        try:
            raise KeyError
        finally:
            await flow.receive(Approved)

    h = waiting(harness, code, Approved())
    h.advance(600)
    assert [each.kind for each in h.failed] == ["control"]


@pytest.mark.parametrize("act", ["abort", "terminate"])
def test_a_message_that_is_being_retried_is_listed_if_the_workflow_is_ended(harness, act):
    async def code(flow):
        int((await flow.receive(Approved)).by)

    h = waiting(harness, code, Approved(), Declined())
    h.advance(10), getattr(h.instances, act)("wf", "k"), h.advance(600)
    assert sorted(each.type for each in h.failed) == ["Approved", "Declined"]


# Expiry


def test_a_message_that_expires_in_the_mailbox_is_not_given_to_the_code(harness):
    async def code(flow):
        flow.publish(Said(what=(await flow.receive(Approved)).by))

    h = waiting(harness, code)
    h.send(Approved(by="stale"), expires=5), h.send(Approved(by="fresh"), expires=15)
    h.advance(10)
    assert (said(h), h.failed, events(h).count("expired")) == (["fresh"], [], 1)


def test_a_message_that_has_expired_by_the_end_is_not_listed_and_starts_nothing(harness):
    h = harness(flow_of(brief, if_running="queue"))
    h.send(Placed()), h.send(Approved(), expires=5), h.send(Placed(n=1), expires=5)
    h.send(Placed(n=2)), h.advance(60)
    assert (said(h), h.failed, events(h).count("expired")) == ([0, 2], [], 2)
