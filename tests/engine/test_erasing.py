"""Erasing leaves a person's data in no column of any table, and touches nobody else's."""

import json
import re
from base64 import b64decode
from contextlib import ExitStack, suppress

import pytest
import sqlalchemy as sa
from celery import chain, signature
from pydantic import BaseModel, Field, field_validator

from celery_sagas import (
    Abort,
    AskFailed,
    CallFailed,
    Flow,
    InstanceFilter,
    Message,
    Rejected,
    Saga,
    Unrecoverable,
    handles,
    on_timeout,
    starts,
    workflow,
)
from celery_sagas.engine.task_context import PREFIX as CONTEXT
from celery_sagas.store.tables import messages
from celery_sagas.testing import Harness
from celery_sagas.worker.upkeep import Upkeep
from tests.engine.parts import Note, Open, collector, diary, fails
from tests.engine.test_lookups import Set, Webhook, approval
from tests.support.servers import unique_name

DAY, YEAR = 86_400, 365 * 86_400


@pytest.fixture
def harness(url):
    with ExitStack() as stack:
        yield lambda *code, **options: stack.enter_context(
            Harness(
                *code, database=url, raise_errors=False, sagas_endpoint=unique_name(), **options
            )
        )


class Person:
    """Makes a marker for each place, and finds those that any table still holds."""

    def __init__(self, h):
        self.key, self._prefix, self._engine = unique_name(), unique_name(), h.engine

    def __call__(self, place):
        return f"{self._prefix}x{place}"

    def places(self):
        with self._engine.connect() as connection:
            tables = sa.inspect(connection).get_table_names()
            found = (connection.exec_driver_sql(f"SELECT * FROM {each}") for each in tables)
            rows = [row for each in found for row in each]
        text = " ".join(repr(_as_bytes(value)) for row in rows for value in row)
        for encoded in set(re.findall(r"[A-Za-z0-9+/]{24,}={0,2}", text)):
            with suppress(ValueError):
                text += repr(b64decode(encoded))
        return set(re.findall(f"{self._prefix}x([a-z_]+)", text))


def _as_bytes(value):
    return bytes(value) if isinstance(value, memoryview) else value


def task(name, *arguments, **options):
    return signature(name, arguments, immutable=True, **options)


def set_body(engine, message_id, body):
    with engine.begin() as connection:
        connection.execute(messages.update().filter_by(message_id=message_id).values(body=body))


def check(ctx, text):
    refuse(text)


def joined(ctx, *texts):
    return "".join(texts)


def refuse(text):
    raise ValueError(text)


class Join(Message):
    key: str
    text: str


class Do(Message):
    key: str
    what: str = "nothing"
    text: str = ""
    count: int = 0


class Mailed(Message):
    email: str
    text: str


class Text(Message):
    text: str


class Customer(Saga, key="key", lookups="email"):
    key: str
    email: str = ""
    note: str = ""

    @starts
    def join(self, message: Join, ctx):
        x = message.text
        self.email, self.note = x + "lookup", x + "state"
        ctx.request_timeout(Text(text=x + "timeout"), delay=YEAR)
        ctx.request_timeout(Text(text=x + "fired"), delay=1)
        ctx.call(task("echo", x + "argument"), undo=task("undo", x + "undo"))
        ctx.call(task("waits", x + "running"), timeout=YEAR)
        ctx.call(chain(task("echo", x + "member"), task("waits")))
        ctx.call(task("refuse", x + "task"), on_failure="failed")
        ctx.call(task("waits", x + "limited"), limit="one")
        ctx.enqueue(task("waits", x + "waiting"), limit="one")
        ctx.enqueue(task("waits", x + "enqueued", countdown=YEAR))
        ctx.send(Text(text=x + "sent"), delay=YEAR)
        ctx.send(Text(text=x + "envelope"), to="far", delay=YEAR)

    @handles
    def do(self, message: Do, ctx):
        match message.what:
            case "fail":
                raise Unrecoverable(message.text + "_error")
            case "stumble":
                raise ValueError(message.text + "_error")
            case "reject":
                raise Rejected(message.text + "_reason")
            case "answer":
                ctx.reply(Text(text=message.text + "_answer"))
            case "complete":
                ctx.complete()

    @handles(by="email")
    def mailed(self, message: Mailed, ctx):
        pass

    @on_timeout
    def rang(self, timeout: Text, ctx):
        pass

    def failed(self, failure, ctx):
        raise Unrecoverable(failure.message)


def fill(h, who):
    """Give a customer something in every place that a saga class has."""
    key, headers = who.key, {"trace": who("header"), CONTEXT + "tenant": f'"{who("context")}"'}
    h.send(Join(key=key, text=who("")), headers=headers), h.advance(1)
    h.ask(Do(key=key, what="answer", text=who("asked")), Text)
    with pytest.raises(Rejected):
        h.ask(Do(key=key, what="reject", text=who("rejected")))
    with pytest.raises(AskFailed):
        h.ask(Do(key=key, what="fail", text=who("discarded")), message_id=key)
    h.failed.discard(key)
    h.send(Do(key=key, what="fail", text=who("failed")))
    invalid = {"key": key, "text": who("invalid"), "count": "many"}
    set_body(h.engine, h.send(Do(key=key), delay=1), json.dumps(invalid).encode()), h.advance(1)
    h.send(Do(key=key, text=who("delayed")), delay=YEAR)
    h.send(Mailed(email=who("lookup"), text=who("looked")), delay=YEAR)
    h.instances.pause(Customer, key, reason=who("operator")), h.instances.resume(Customer, key)


KEPT_BY_DEFAULT = {
    *("state", "lookup", "timeout", "fired", "header", "context", "operator"),
    *("argument", "argument_result", "undo", "running", "member", "member_result", "task_error"),
    *("limited", "waiting", "enqueued", "sent", "envelope", "delayed", "looked", "invalid"),
    *("asked_answer", "rejected_reason", "discarded_error", "failed", "failed_error"),
}


@pytest.mark.every_database
@pytest.mark.parametrize("stage", ["live", "paused", "aborting", "ended", "begun again"])
def test_nothing_of_a_saga_class_is_left(harness, stage):
    mode = "events" if stage == "live" else "full"
    settings = {"sagas_journal": mode, "sagas_report_timeouts": True, "sagas_retry_delays": [DAY]}
    settings["sagas_propagate_headers"] = ["trace"]
    h = harness(Customer, sagas_limits={"one": {"concurrency": 1}}, **settings)
    h.stub("echo", returns=lambda text: text + "_result")
    h.stub("refuse", returns=lambda text: refuse(text + "_error"))
    ann, bob = Person(h), Person(h)
    fill(h, bob), fill(h, ann)
    assert ann.places() >= KEPT_BY_DEFAULT | ({"asked", "discarded"} if mode == "full" else set())
    if stage == "live":
        h.send(Do(key=ann.key, what="stumble", text=ann("retried")))
    elif stage == "paused":
        h.instances.pause(Customer, ann.key), h.send(Do(key=ann.key, text=ann("held")))
    elif stage == "aborting":
        h.instances.abort(Customer, ann.key, reason=ann("why"))
    else:
        h.send(Do(key=ann.key, what="complete"))
    if stage == "begun again":
        h.send(Join(key=ann.key, text="another"))
    before = bob.places()

    h.instances.erase(Customer, ann.key)

    assert (ann.places(), bob.places()) == (set(), before)
    published = len(h.tasks)
    h.stub("waits", returns=lambda *texts: texts), h.advance(DAY)
    assert ann.places() == set()
    h.advance(YEAR)
    later = repr(h.tasks[published:])
    assert (ann("") in later, bob("enqueued") in later) == (False, True)


class Ship(Message):
    parcel: str
    text: str


@workflow(key="parcel")
async def shipping(flow: Flow, ship: Ship) -> None:
    await flow.sleep(YEAR)


@workflow(key="key", receives=[Note, Do])
async def onboarding(flow: Flow, join: Join) -> None:
    x = join.text
    await flow.step(joined, x, "step")
    await flow.call(task("echo", x + "argument"), undo=task("waits", x + "undo"))
    for _ in range(8):
        await flow.receive(Note)
    try:
        await flow.call(Ship(parcel=join.key, text=x + "child"))
    except CallFailed:
        raise Abort(x + "reason", then=Text(text=x + "then")) from None
    await flow.receive(Do)


@pytest.mark.every_database
@pytest.mark.parametrize("stage", ["live", "aborting"])
def test_nothing_of_a_workflow_or_its_child_is_left(harness, stage):
    h = harness(onboarding, shipping)
    h.stub("echo", returns=lambda text: text + "_result")
    ann, bob = Person(h), Person(h)
    for who in ann, bob:
        h.send(Join(key=who.key, text=who("")))
        for _ in range(8):
            h.send(Note(key=who.key, text=who("record") + " and more" * 2000))
        h.send(Do(key=who.key, text=who("mail")))
    expected = {"step", "argument_result", "undo", "record", "mail", "child"}
    assert h.instances.get(shipping, ann.key).status == "live"
    if stage == "aborting":
        h.instances.terminate(shipping, ann.key), h.run()
        expected = expected - {"child"} | {"reason", "then"}
    assert (h.instances.get(onboarding, ann.key).status, expected - ann.places()) == (stage, set())
    before = bob.places()

    h.instances.erase(onboarding, ann.key), h.run()

    assert ann.places() == ({"child"} if stage == "live" else set())
    [child] = h.instances.journal(onboarding, ann.key)[-1].effects
    h.instances.erase(child["type"], child["key"]), h.run()
    assert (ann.places(), bob.places()) == (set(), before)


def test_any_number_of_waiting_tasks_is_erased(harness):
    def note(saga, message, ctx):
        for _ in range(150):
            ctx.enqueue(task("mail", message.text, countdown=DAY))

    h = harness(cls := diary(on_note=note))
    ann = Person(h)
    h.send(Open()), h.send(Note(text=ann("address")))
    h.instances.erase(cls, "k"), h.advance(DAY)
    assert (ann.places(), h.tasks) == (set(), [])


def test_what_an_instance_sent_is_erased_after_its_journal_has_gone(harness):
    def note(saga, message, ctx):
        ctx.send(Text(text=message.text), delay=YEAR), ctx.complete()

    h = harness(cls := diary(on_note=note), sagas_retention=DAY)
    ann = Person(h)
    h.send(Open()), h.send(Note(text=ann("sent"))), h.advance(3 * DAY)
    assert (h.instances.journal(cls, "k"), ann.places()) == ([], {"sent"})
    h.instances.erase(cls, "k")
    assert ann.places() == set()


def test_an_answer_is_erased_after_its_entry_has_left_the_journal(harness):
    def note(saga, message, ctx):
        ctx.reply(Text(text=message.text)), ctx.complete()

    class Brief(diary(on_note=note), retention=60):
        pass

    h = harness(Brief)
    ann = Person(h)
    h.send(Open()), h.ask(Note(text=ann("answer")), Text, message_id="m"), h.advance(DAY)
    h._driver.dispatcher.prune()
    assert (h.instances.journal(Brief, "k"), ann.places()) == ([], {"answer"})
    h.instances.erase(Brief, "k")
    assert ann.places() == set()
    with pytest.raises(AskFailed, match="was erased"):
        h.ask(Note(), Text, message_id="m")


def test_a_message_that_is_being_retried_is_erased_after_its_value_was_edited_away(harness):
    h = harness(cls := approval(on_paid=fails()))
    ann = Person(h)
    h.send(Set(id=1, invoice=ann("value"))), h.send(Webhook(invoice_id=ann("value")))
    h.instances.edit(cls, 1, state={"invoice": "another"})
    assert ann.places() == {"value"}

    h.instances.erase(cls, 1)

    assert ann.places() == set()


def test_a_lookups_value_is_not_kept_for_a_message_that_was_ignored(harness):
    h = harness(approval(if_missing="ignore"))
    ann = Person(h)
    h.send(Webhook(invoice_id=ann("value")))
    assert ann.places() == set()


@pytest.mark.every_database
@pytest.mark.parametrize("is_of_format_2", [False, True])
def test_a_task_that_the_broker_refused_is_erased_from_the_failed_list(endpoint, is_of_format_2):
    e = endpoint(cls := diary(on_note=lambda *given: given[2].enqueue(task("t"))), retry_delays=[])
    e.publisher.publish = fails()
    e.run(Open(), Note()), e.advance(1)
    [entry] = e.failed.list()
    if is_of_format_2:
        meta = sa.literal('{"kind": "task", "destination": null, "meta": {}}', sa.Text)
        with e.engine.begin() as connection:
            connection.execute(messages.update().filter_by(seq=entry.seq).values(meta=meta))
    e.instances.erase(cls, "k")
    assert e.failed.list() == []


class Buyer(BaseModel):
    email: str
    age: int


class Bought(Message):
    shop: str = Field(alias="Shop")
    buyer: Buyer

    @field_validator("shop")
    @classmethod
    def _in_lower_case(cls, shop):
        return shop.lower()


class Shop(Saga, key="shop"):
    shop: str

    @starts
    def bought(self, message: Bought, ctx):
        pass


class Account(Saga, key="email"):
    email: str

    @starts(key=lambda message: message.buyer.email)
    def bought(self, message: Bought, ctx):
        pass


@pytest.mark.parametrize("cls, key", [(Shop, "books"), (Account, "a@b")])
@pytest.mark.parametrize("has_failed", [False, True])
def test_an_invalid_message_belongs_to_the_saga_that_it_names(endpoint, cls, key, has_failed):
    e = endpoint(cls)
    body = b'{"Shop":"BOOKS","buyer":{"email":"a@b","age":"old"}}'
    set_body(e.engine, e.send(Bought(Shop="x", buyer=Buyer(email="x", age=1)), delay=1), body)
    if has_failed:
        e.advance(2)
        assert [(each.saga_type, each.key) for each in e.failed.list()] == [(cls.__name__, key)]
        assert [each.event for each in e.instances.journal(cls, key)] == ["parked"]
    e.instances.erase(cls, "someone else")
    assert len(e.rows("messages")) == 1
    e.instances.erase(cls, key)
    assert e.rows("messages") == []


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"buyer":7,"_fields_set":1,"cls":2}'])
def test_a_message_that_names_no_saga_still_goes_to_the_failed_list(endpoint, body):
    e = endpoint(Shop, Account)
    set_body(e.engine, e.send(Bought(Shop="x", buyer=Buyer(email="x", age=1)), delay=1), body)
    e.advance(2), e.instances.erase(Shop, "x")
    assert [(each.key, each.body) for each in e.failed.list()] == [(None, body)]


@pytest.mark.every_database
@pytest.mark.parametrize("in_one_batch", [False, True])
def test_a_message_by_lookup_is_erased_after_its_saga_has_ended(endpoint, in_one_batch):
    e = endpoint(cls := approval(), early_wait=5)
    story = [Set(id=n, invoice=f"i{n}", then=then) for n in (1, 2) for then in (None, "complete")]
    e.batch(*story) if in_one_batch else [e.run(each) for each in story]
    for invoice in "i1", "i2":
        e.run(Webhook(invoice_id=invoice)), e.advance(5)
        e.run(Webhook(invoice_id=invoice)), e.send(Webhook(invoice_id=invoice), delay=DAY)
    ids = {e.instances.get(cls, n).id for n in (1, 2)}
    assert {(row.field, row.value) for row in e.rows("lookups")} == {("", id) for id in ids}
    e.instances.erase(cls, 1)
    assert [row.body for row in e.rows("messages")] == [b'{"invoice_id":"i2"}'] * 3
    assert [row.key for row in e.rows("lookups")] == ["2"]
    with e.runtime.transaction() as store:
        Upkeep(store.sql).prune(e.now, 100)
    assert e.rows("lookups") == []


@pytest.mark.every_database
@pytest.mark.parametrize("earlier", [[], [Set(id=1, invoice="old")]])
def test_a_value_that_only_the_completing_handler_sets_finds_the_ended_saga(endpoint, earlier):
    e = endpoint(cls := approval())
    e.run(*earlier, Set(id=1, invoice="i", then="complete"), Set(id=2, then="complete"))
    found = e.instances.page(InstanceFilter(saga=cls, where="invoice=i")).items
    assert ([each.key for each in found], e.find(cls, invoice="i")) == (["1"], [])
    assert {row.field for row in e.rows("lookups")} == {""}


def test_a_message_for_a_value_that_another_saga_has_taken_over_is_left_to_it(endpoint):
    e = endpoint(cls := approval())
    e.run(Set(id=1, invoice="i"), Set(id=1, invoice="i", then="complete"), Set(id=2, invoice="i"))
    e.send(Webhook(invoice_id="i"), delay=5), e.instances.erase(cls, 1), e.advance(5)
    assert e.state(cls, 2).seen == ["paid"]


@pytest.mark.every_database
def test_a_shared_message_goes_with_the_last_of_its_sagas(endpoint):
    e = endpoint(first := diary(name="First"), second := diary(name="Second"))
    e.send(Open(), delay=5), e.instances.erase(first, "k")
    assert len(e.rows("messages")) == 1
    e.instances.erase(second, "k")
    assert e.rows("messages") == []


def test_a_message_that_is_left_for_others_does_not_reach_the_erased_saga(endpoint):
    got, collect = collector(Open)
    e = endpoint(cls := diary(), collect, journal="full")
    e.send(Open(), delay=5), e.instances.erase(cls, "k"), e.advance(5)
    assert (got, e.instances.get(cls, "k")) == ([Open()], None)
    assert [each.body for each in e.instances.journal(cls, "k")] == [None, None]


QUOTES = {
    "str": (str, "charge failed: ValueError"),
    "within a sentence": (lambda f: f"no money ({f.message})", "no money: ValueError"),
    "traceback": (lambda f: f.error, "ValueError"),
    "none": (lambda f: "the card was declined", "the card was declined"),
}


@pytest.mark.parametrize("is_handling", [True, False])
@pytest.mark.parametrize("quote", QUOTES)
def test_a_default_journal_keeps_no_error_that_an_abort_quotes(harness, quote, is_handling):
    word, shown = QUOTES[quote]

    @workflow(key="key")
    async def pay(flow: Flow, join: Join) -> None:
        try:
            await flow.call(task("charge", join.text))
        except CallFailed as failure:
            if is_handling:
                raise Abort(word(failure)) from failure
            reason = word(failure)
        raise Abort(reason)

    h = harness(pay, sagas_report_timeouts=True)
    ann = Person(h)
    h.stub("charge", returns=lambda text: refuse(f"the card of {text}@example.org is void"))
    h.send(Join(key="k", text=ann("email")))
    assert (h.instances.journal(pay, "k")[-1].reason, ann.places()) == (shown, set())


@pytest.mark.parametrize("mode", ["events", "full"])
def test_a_parent_and_a_full_journal_get_the_whole_reason(harness, mode):
    @workflow(key="parcel")
    async def child(flow: Flow, ship: Ship) -> None:
        try:
            await flow.step(check, ship.text)
        except ValueError as error:
            raise Abort(f"no address: {error}") from error

    @workflow(key="key")
    async def parent(flow: Flow, join: Join) -> None:
        try:
            await flow.call(Ship(parcel="p", text=join.text))
        except CallFailed as failure:
            flow.publish(Text(text=failure.message))
            raise Abort(str(failure)) from failure

    h = harness(parent, child, sagas_journal=mode)
    h.send(Join(key="k", text="1 High Street"))
    assert h.messages(Text)[0].text.endswith("no address: 1 High Street")
    reasons = [h.instances.journal(*each)[-1].reason for each in ((child, "p"), (parent, "k"))]
    assert ["High Street" in each for each in reasons] == [mode == "full"] * 2


def test_a_default_journal_keeps_no_error_that_a_rejection_quotes(harness):
    def note(saga, message, ctx):
        try:
            refuse(message.text)
        except ValueError as error:
            raise Rejected(f"bad note: {error}") from error

    @workflow(key="key")
    async def picky(flow: Flow, join: Join) -> None:
        try:
            refuse(join.text)
        except ValueError as error:
            flow.reject(f"bad note: {error}")

    h = harness(cls := diary(on_note=note), picky)
    h.send(Open())
    for message in Note(text="ann@example.org"), Join(key="k", text="ann@example.org"):
        with pytest.raises(Rejected, match="bad note: ann@example"):
            h.ask(message)
    entries = [*h.instances.journal(cls, "k"), *h.instances.journal(picky, "k")]
    assert [each.reason for each in entries if each.reason] == ["bad note: ValueError"] * 2
