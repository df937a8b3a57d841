"""Messages that come while their saga's start waits, and that no handle has sent."""

import pytest

from celery_sagas import Flow, Message, Saga, handles, on_not_found, starts, workflow
from celery_sagas.sagas import waiting_starts

pytestmark = pytest.mark.every_database

HOUR = 3600


class Approved(Message):
    name: str
    note: str = "yes"


@workflow(key="name", receives=[Approved])
async def review(flow: Flow, name: str) -> str:
    return (await flow.receive(Approved)).note


@workflow(key="name")
async def asks(flow: Flow, name: str) -> str:
    return await flow.call(review.s(name), limit="crm")


STARTS = {
    "apply_async": lambda h, name: review.apply_async([name], limit="crm"),
    "child": lambda h, name: asks.delay(name),
    "signature": lambda h, name: h.sagas.enqueue(review.s(name), limit="crm"),
}


@pytest.fixture
def paused(harness):
    def make(*code, **settings):
        limits = {"crm": {"concurrency": 1}}
        h = harness(*code or (review, asks), sagas_limits=limits, raise_errors=False, **settings)
        h.limits.pause("crm")
        return h

    return make


@pytest.mark.parametrize("way", STARTS)
def test_a_message_waits_for_as_long_as_its_limited_start_does(paused, way):
    STARTS[way](h := paused(), "a")
    h.send(Approved(name="a")), h.send(Approved(name="unknown"))
    h.advance(3.5 * HOUR)
    assert [each.key for each in h.failed] == ["unknown"]
    h.limits.resume("crm")
    assert review.handle("a").get(1) == "yes"


def test_a_message_waits_for_a_starts_countdown(paused):
    h, handle = paused(), review.apply_async(["a"], countdown=3 * HOUR)
    h.send(Approved(name="a"))
    assert (handle.get(4 * HOUR), h.failed) == ("yes", [])


def test_the_oldest_message_comes_first_however_often_each_has_waited(paused):
    h, handle = paused(), review.apply_async(["a"], limit="crm")
    h.send(Approved(name="a", note="first")), h.advance(HOUR / 2)
    h.send(Approved(name="a", note="second")), h.advance(0.75 * HOUR)
    h.limits.resume("crm")
    assert handle.get(1) == "first"


def test_a_message_is_listed_once_its_start_has_been_withdrawn(paused):
    h, handle = paused(), review.apply_async(["a"], limit="crm")
    h.send(Approved(name="a")), h.advance(1.5 * HOUR)
    assert h.failed == []
    handle.abort(), h.advance(HOUR)
    assert [each.type for each in h.failed] == ["Approved"]


@pytest.mark.parametrize("way", STARTS)
def test_a_message_is_not_late_if_the_keys_next_start_waits_for_a_place(paused, way):
    h = paused()
    review.delay("a"), h.send(Approved(name="a", note="first")), h.send(Approved(name="a"))
    STARTS[way](h, "a")
    h.send(Approved(name="a", note="second")), h.advance(3 * HOUR)
    h.limits.resume("crm")
    assert (review.handle("a").get(1), h.failed) == ("second", [])


@pytest.mark.parametrize("way", STARTS)
def test_a_message_is_late_though_another_keys_start_waits_for_a_place(paused, way):
    h = paused()
    review.delay("a"), h.send(Approved(name="a"))
    STARTS[way](h, "b")
    h.send(Approved(name="a"))
    assert h.instances.journal(review, "a")[-1].event == "late"


def test_a_message_waits_on_while_too_many_children_wait_to_be_read(paused, monkeypatch):
    monkeypatch.setattr(waiting_starts, "_MOST_READ", 2)
    h = paused()
    for name in "abcd":
        asks.delay(name)
    for name in "abcd":
        h.send(Approved(name=name))
    h.advance(2 * HOUR), h.limits.resume("crm")
    assert [asks.handle(name).get(1) for name in "abcd"] == ["yes"] * 4


def test_a_saga_class_is_not_told_that_it_was_not_found_while_its_start_waits(paused):
    told = []

    class Opened(Message):
        name: str

    class Case(Saga, key="name"):
        name: str

        @starts
        def opened(self, message: Opened, ctx):
            told.append("opened")

        @handles
        def approved(self, message: Approved, ctx):
            told.append("approved")

        @on_not_found
        @classmethod
        def missing(cls, message: Approved, ctx):
            told.append("missing")

    @workflow(key="name")
    async def opens(flow: Flow, name: str) -> None:
        await flow.call(Opened(name=name), limit="crm")

    h = paused(Case, opens, sagas_early_wait=0)
    opens.delay("a"), h.send(Approved(name="a")), h.advance(3)
    h.limits.resume("crm")
    assert told == ["opened", "approved"]
