"""Sagas that call sagas."""

import pytest

from celery_sagas import InvalidArgument, Message, Rejected, Saga, handles, starts
from celery_sagas.broker import envelope, inbox
from tests.calls.parts import Begin, Do, calling, names, status, task
from tests.support.driven import Driven
from tests.support.servers import unique_name


class Ship(Message):
    parcel: str = "p"
    how: str = ""


class Shipped(Message):
    parcel: str = "p"
    how: str = "complete"


class Tracking(Message):
    code: str


class Parcel(Saga, key="parcel"):
    parcel: str

    @starts
    def ship(self, message: Ship, ctx):
        if message.how:
            raise {"reject": Rejected, "fail": ValueError}[message.how]("too heavy")
        ctx.call(task("label"), undo=task("void label"))

    @handles
    def shipped(self, message: Shipped, ctx):
        ctx.complete(Tracking(code="X1")) if message.how == "complete" else ctx.abort()


def family(harness, *targets, sagas_limits=None, raise_errors=True, **options):
    cls = calling(*targets or [Ship()], **options)
    h = harness(cls, Parcel, sagas_limits=sagas_limits, raise_errors=raise_errors)
    h.stub("label"), h.stub("void label"), h.stub("recall")
    h.send(Begin())
    return h, cls


def test_a_childs_result_is_its_calls_and_is_given_to_the_undo(harness):
    h, cls = family(harness, undo=task("recall"))
    [call] = h.calls
    assert (call.status, call.task, call.child["key"]) == ("running", "Ship", "p")
    assert h.instances.get(Parcel, "p").parent["call"] == call.id
    h.send(Shipped())
    assert h.state(cls, "k").told == [{"code": "X1"}]
    h.send(Do(what="abort"))
    assert (h.tasks[-1].name, h.tasks[-1].args) == ("recall", ({"code": "X1"},))


@pytest.mark.parametrize("how", ["aborted", "terminated"])
def test_a_child_that_ends_otherwise_fails_the_call(harness, how):
    h, cls = family(harness)
    h.send(Shipped(how="abort")) if how == "aborted" else h.instances.terminate(Parcel, "p")
    assert h.state(cls, "k").told == [f"failed: Parcel 'p' was {how}."]


@pytest.mark.parametrize("timeout", [None, 5])
def test_aborting_a_parent_aborts_its_live_children_before_its_own_undos(harness, timeout):
    cls = calling(task("reserve"), Ship(), undo=task("release", immutable=True), timeout=timeout)
    h = harness(cls, Parcel)
    for name in ("reserve", "label", "release"):
        h.stub(name)
    h.send(Begin()), h.advance(10), h.send(Do(what="abort"))
    assert (status(h, cls), status(h, Parcel, "p")) == ("aborting", "aborting")
    h.stub("void label")
    assert (names(h)[2:], status(h, cls)) == (["void label", "release"], "aborted")


def test_a_child_that_starts_after_its_parent_has_aborted_is_aborted(harness):
    h = harness(cls := calling(Ship()), Parcel)
    h.stub("label"), h.stub("void label")
    with h.outage(1):
        h.send(Begin()), h.send(Do(what="abort"))
    assert (status(h, cls), status(h, Parcel, "p")) == ("aborted", "aborted")


@pytest.mark.every_database
def test_a_limit_counts_live_children(harness):
    limits = {"vans": {"concurrency": 1}}
    h, _ = family(harness, Ship(parcel="a"), Ship(parcel="b"), limit="vans", sagas_limits=limits)
    assert h.state(Parcel, "b") is None
    h.send(Shipped(parcel="a"))
    assert h.state(Parcel, "b") is not None


def test_an_undo_can_be_a_child_too(harness):
    h, cls = family(harness, task("label"), undo=Ship(parcel="back"))
    h.send(Do(what="abort"))
    assert (status(h, cls), status(h, Parcel, "back")) == ("aborting", "live")
    h.send(Shipped(parcel="back"))
    assert status(h, cls) == "aborted"


def test_a_message_that_starts_no_saga_is_refused_or_fails_the_call(harness):
    with pytest.raises(InvalidArgument, match="Shipped starts no saga"):
        family(harness, Shipped())
    targets = Ship(), Ship(), Ship(parcel="q", how="reject"), Ship(parcel="r", how="fail")
    h, cls = family(harness, *targets, raise_errors=False)
    h.advance(100)
    h.failed.discard(h.failed[0])
    assert h.state(cls, "k").told == [
        "failed: Ship started no saga: Parcel 'p' is already live.",
        "failed: Ship was rejected: too heavy",
        "failed: Ship failed, and was discarded.",
    ]


@pytest.mark.parametrize("ending", ["completes", "is aborted", "is unknown"])
def test_a_child_can_be_at_another_endpoint(url, ending):
    def deliver():
        for _ in range(4):
            for source, target in ((shop, depot), (depot, shop)):
                source.advance(100)
                rows, source.publisher.published = source.publisher.published, []
                for row in (each for each in rows if each.kind == "envelope"):
                    inbox.accept_message(target.runtime, envelope.unwrap(envelope.wrap(row), 10**6))

    class Remote(Saga, key="parcel"):
        parcel: str

        @starts
        def ship(self, message: Ship, ctx):
            pass

        shipped = Parcel.shipped

    cls, name = calling(Ship()), unique_name()
    shop = Driven(url, cls, routes={"Ship": name})
    depot = Driven(url, *[Remote] * (ending != "is unknown"), endpoint=name, retry_delays=[])
    shop.send(Begin()), deliver()
    if ending == "completes":
        depot.send(Shipped()), deliver()
        assert shop.state(cls, "k").told == [{"code": "X1"}]
    elif ending == "is aborted":
        shop.send(Do(what="abort")), deliver()
        assert (status(shop, cls), status(depot, Remote, "p")) == ("aborted", "aborted")
    else:
        assert 'Nothing in this worker handles "Ship"' in shop.state(cls, "k").told[0]
    assert shop.failed.list() == depot.failed.list() == []
    shop.close(), depot.close()
