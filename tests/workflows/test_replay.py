"""A replay is exact, or it stops and says why."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import partial
from uuid import uuid4

import pytest
from celery import chain
from pydantic import Field

from celery_sagas import DeclarationError, Message, workflow
from celery_sagas.testing import Harness
from celery_sagas.workflows import records
from celery_sagas.workflows.digests import digest
from tests.calls.parts import names, status, task
from tests.support.servers import unique_name
from tests.workflows.test_flow import Approved, Placed, Said, flow_of, said

NOON = datetime(2031, 1, 1, 12, tzinfo=timezone.utc)


class Colour(Enum):
    RED = "red"


@dataclass
class Line:
    cents: int


class Cart:
    def __init__(self):
        self.cents = 100

    def add_fee(self, ctx):
        self.cents += 5


class Tagged(Message):
    order: str = "k"
    tags: set[str] = set()
    token: str = Field(default_factory=lambda: str(uuid4()))


@pytest.fixture
def deploy(harness):
    """Each call is the next release, on the same database and clock."""
    name, last = unique_name(), []

    def deploy(*code):
        parts = [each if hasattr(each, "__saga__") else flow_of(each) for each in code]
        now = last[-1].now if last else NOON
        last.append(h := harness(*parts, sagas_endpoint=name, now=now, raise_errors=False))
        h.stub("a"), h.stub("b"), h.stub("tax")
        return h

    return deploy


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1.0}),
        ((1, Decimal("2.50")), [1, Decimal("2.5")]),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2)))),
        (task("a", 1, countdown=5), task("a", 1)),
        (Tagged(tags={"x", "y"}), Tagged(order="k", tags={"y", "x"})),
        (object(), object()),
    ],
)
def test_equal_values_have_equal_digests(one, other):
    assert digest(one) == digest(other)


def test_different_values_have_different_digests():
    values = [
        *(1, "1", [1], {1}, {1: 1}, 1.5, True, None, "None", b"1", ["a,b"], ["a", "b"], [[]], []),
        *(Colour.RED, Line(1), Line(2), NOON, NOON.date(), Cart(), object(), uuid4(), uuid4()),
        *(task("a", 1), task("a", 2), task("a", 1) | task("b"), task("a", 2) | task("b")),
        *(Tagged(token="1"), Tagged(token="2"), Tagged(), float("nan"), 10**5000),
    ]
    assert len(set(map(digest, values))) == len(values)


def test_a_digest_uses_up_no_iterator_and_survives_a_circle():
    numbers, circle = iter([1, 2]), []
    circle.append(circle)
    assert digest([numbers, circle]) and list(numbers) == [1, 2]


SETS = """
from celery import signature
from celery_sagas import *
from celery_sagas.testing import Harness

class Go(Message):
    k: str = "k"
    staff: set[str]
    teams: dict[str, frozenset[str]]

def load(ctx) -> set[str]:
    return set("abcdefgh")

@workflow(key="k")
async def pay(flow, go: Go):
    given = await flow.call(signature("a"), returns=list[set[str]])
    sets = go.staff, go.teams["x"], await flow.step(load), given[0], go.staff - {"a"} | {"z"}
    await flow.call(signature("b", ["".join(each) for each in sets] + [go.staff.pop()]))

with Harness(pay) as h:
    h.stub("a", returns=[list("hgfedcba")])
    h.send(Go(staff=set("abcdefgh"), teams={"x": set("abcdefgh")}))
    print(h.tasks[-1].args)
"""


@pytest.mark.parametrize("seed", ["1", "2"])
def test_the_sets_that_the_code_is_given_have_one_order_under_any_hash_seed(seed, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", seed)
    printed = subprocess.check_output([sys.executable, "-c", SETS], text=True)
    assert printed.strip() == str((*["abcdefgh"] * 4, "bcdefghz", "a"))


def test_such_a_set_can_be_sent_on_like_any_other(harness):
    async def code(flow, tagged: Tagged):
        flow.publish(
            Said(what=sorted(await flow.step(lambda ctx, tags: sorted(tags), tagged.tags)))
        )
        flow.publish(
            tagged.model_copy(update={"order": "next"}) if flow.key == "k" else Said(what=1)
        )
        return tagged.tags

    h = harness(workflow(key="order")(code))
    h.send(Tagged(tags={"x", "y"}))
    assert said(h) == [["x", "y"], ["x", "y"], 1]


def note(ctx, value):
    pass


@pytest.mark.parametrize(
    ("wait", "words"),
    [
        (lambda flow, n: flow.call(task("a", n)), "other arguments"),
        (lambda flow, n: flow.call(chain(task("a", n), task("b"))), "other arguments"),
        (lambda flow, n: flow.step(note, {"n": n}), "other arguments"),
        (lambda flow, n: flow.step(partial(note, value=n)), "other arguments"),
        (lambda flow, n: flow.sleep(at=NOON + timedelta(seconds=n)), "until 2031-01-01T12:00:02"),
        (lambda flow, n: flow.receive(Approved, timeout=NOON + timedelta(seconds=n)), "until 2031"),
    ],
)
def test_other_arguments_stop_the_instance_and_its_deadline_waits_behind(deploy, wait, words):
    def version(n):
        async def code(flow, placed):
            await wait(flow, n)
            flow.publish(Said(what=bool(await flow.receive(Approved, timeout=3600))))

        return code

    old = deploy(version(1))
    old.send(Placed()), old.advance(1)
    new = deploy(version(2))
    new.send(Approved()), new.advance(7200)
    [entry] = new.failed
    assert words in entry.error and "test_replay.py:" in entry.error
    assert (entry.attempts, status(new, "wf"), said(new)) == (4, "failed", [])
    back = deploy(version(1))
    back.failed.retry(entry)
    assert (said(back), status(back, "wf")) == ([True], "completed")


def test_options_and_relative_delays_may_be_edited(deploy):
    def version(n, **options):
        async def code(flow, placed):
            await flow.call(task("a", countdown=n - 1), **options)
            await flow.sleep(n)
            flow.publish(Said(what=n))

        return code

    deploy(version(1)).send(Placed())
    new = deploy(version(50, timeout=9, undo=task("b")))
    new.advance(1)
    assert said(new) == [50]


@pytest.mark.parametrize("cold", [False, True])
def test_a_step_cannot_change_the_workflows_objects(harness, cold):
    def add_fee(ctx, prices, line):
        prices["cents"].append(5)
        line.cents += 5

    async def code(flow, placed):
        prices, line, cart, total = {"cents": [100]}, Line(100), Cart(), 100

        def inner(ctx):
            nonlocal total
            total += 5
            prices["cents"].clear()
            return flow.random.random()

        await flow.step(add_fee, prices, line=line), await flow.step(cart.add_fee)
        await flow.step(inner), await flow.gather(flow.step(lambda ctx: setattr(placed, "n", 5)))
        await flow.call(task("a", flow.random.random()))
        flow.publish(Said(what=[prices["cents"], line.cents, cart.cents, total, placed.n]))

    h = harness(flow_of(code))
    h.send(Placed())
    if cold:
        records.cache.clear()
    h.stub("a")
    assert said(h) == [[[100], 100, 100, 100, 0]]


LEDGER = Cart()


def test_a_step_still_reaches_an_object_of_the_modules_own():
    async def code(flow, placed):
        await flow.step(LEDGER.add_fee)

    before = LEDGER.cents
    with Harness(flow_of(code)) as h:
        h.send(Placed())
    assert LEDGER.cents == before + 5


def test_a_steps_error_has_its_fields_and_cause_in_every_run(harness):
    class Short(Exception):
        def __init__(self):
            super().__init__("not enough", Decimal(3))
            self.details = [Decimal("12.50"), NOON, Colour.RED, Line(1), Placed(n=2), {"a"}, Cart()]
            self.errors = [self]

    def debit(ctx):
        raise Short from KeyError("wallet")

    async def code(flow, placed):
        try:
            await flow.step(debit)
        except Short as error:
            seen.append([error.args, error.details, error.__cause__.args, error.errors == [error]])
        await flow.sleep(1)

    seen, h = [], harness(flow_of(code))
    h.send(Placed()), records.cache.clear(), h.advance(1)
    details = [Decimal("12.50"), NOON, Colour.RED, Line(1), Placed(n=2), {"a"}, "<Cart>"]
    assert len(seen) > 1
    assert seen == [[("not enough", Decimal(3)), details, ("wallet",), True]] * len(seen)


@pytest.mark.every_database
def test_changed_is_asked_afresh_in_each_round_and_a_pair_of_uses_agrees(deploy):
    def version(is_edited):
        async def code(flow, placed):
            while True:
                if is_edited and flow.changed("tax"):
                    await flow.call(task("tax"))
                await flow.sleep(10)
                await flow.call(task("b" if is_edited and flow.changed("tax") else "a"))

        return code

    old = deploy(version(False))
    old.send(Placed()), old.advance(15)
    new = deploy(version(True))
    new.advance(10), records.cache.clear(), new.advance(10)
    assert (names(old), names(new)) == (["a"], ["a", "tax", "b", "tax"])


def versioned(number, **options):
    async def code(flow, placed):
        await flow.sleep(10 * number)
        flow.publish(Said(what=[placed.order, number]))
        if not placed.n:
            flow.restart(Placed(order=placed.order, n=1))

    return flow_of(code, version=number, **options)


def test_an_instance_stays_on_its_version_until_it_restarts(deploy):
    deploy(versioned(1)).send(Placed(order="old"))
    h = deploy(versioned(2), versioned(1))
    h.send(Placed(order="new", n=1)), h.advance(30)
    assert said(h) == [["old", 1], ["new", 2], ["old", 2]]


def test_an_instance_whose_version_is_gone_fails_after_the_delayed_retries(deploy):
    deploy(versioned(1)).send(Placed(n=1))
    h = deploy(versioned(2))
    h.advance(11)
    assert h.failed == []
    h.advance(600)
    assert "is on version 1, which is not registered" in h.failed[0].error
    h = deploy(versioned(1), versioned(2))
    h.failed.retry(h.failed[0])
    assert said(h) == [["k", 1]]


def test_versions_that_cannot_stand_together_are_refused():
    with pytest.raises(DeclarationError, match="or another version="):
        Harness(versioned(1), versioned(1))
    with pytest.raises(DeclarationError, match="must have the same key"):
        Harness(versioned(1), versioned(2, key="n", receives=[]))
    with pytest.raises(DeclarationError, match="version=0"):
        versioned(0)


def test_a_run_of_steps_is_refused_as_it_passes_the_records_limit(monkeypatch):
    def page(ctx) -> str:
        runs.append(1)
        return "x" * 1000

    async def code(flow, placed):
        for _ in range(100):
            await flow.step(page)

    runs = []
    monkeypatch.setattr(records, "_LONGEST_RECORD", 10_000)
    with Harness(flow_of(code), raise_errors=False) as h:
        h.send(Placed())
        assert (len(runs), "flow.restart" in h.failed[0].error) == (10, True)
