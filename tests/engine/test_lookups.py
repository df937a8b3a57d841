"""Finding sagas, and sending to them, by something other than their key."""

from uuid import UUID

import pytest

from celery_sagas import (
    DeclarationError,
    InvalidArgument,
    Message,
    NotIndexed,
    Saga,
    handles,
    on_timeout,
    starts,
)
from celery_sagas.lookups import indexing
from tests.engine.parts import Ring, fails, work_together


class Set(Message):
    id: int
    invoice: str | None = None
    waiting_for: list[str] = []
    after: float | None = None
    then: str | None = None


class Webhook(Message):
    invoice_id: str | None


def approval(lookups=("invoice", "waiting_for"), on_paid=None, if_missing="wait", **keywords):
    class Approval(Saga, key="id", lookups=lookups, **keywords):
        id: int
        invoice: str | None = None
        waiting_for: list[str] = []
        seen: list[str] = []

        @starts
        def set(self, message: Set, ctx):
            self.invoice, self.waiting_for = message.invoice, message.waiting_for
            if message.after is not None:
                ctx.request_timeout(Ring(), delay=message.after)
            if message.then:
                getattr(ctx, message.then)()

        @on_timeout
        def rang(self, timeout: Ring, ctx):
            self.seen.append("ring")

        if lookups:

            @handles(by="invoice", key="invoice_id", if_missing=if_missing)
            def paid(self, message: Webhook, ctx):
                self.seen.append("paid")
                on_paid and on_paid()

    return Approval


def ids(found):
    return [each.id for each in found]


@pytest.mark.every_database
def test_find_follows_each_change_of_live_sagas(endpoint):
    e = endpoint(cls := approval())
    e.batch(*(Set(id=n, invoice="i", waiting_for=["ann", f"user {n}"]) for n in range(1, 6)))
    e.run(Set(id=2, waiting_for=["bob"]), Set(id=3, waiting_for=["ann"], then="complete"))
    e.run(Set(id=4, waiting_for=["ann"], then="abort"))
    assert ids(e.find(cls, waiting_for="ann")) == ids(e.find(cls, invoice="i")) == [1, 5]
    assert ids(e.find(cls, waiting_for="user 5", invoice="i")) == [5]
    [first] = e.find(cls, waiting_for="ann", limit=1)
    assert ids(e.find(cls, waiting_for="ann", after=first)) == [5]
    assert e.find(cls, waiting_for="Ann") == e.find(cls, waiting_for="ann ") == []
    assert {row.key for row in e.rows("lookups") if row.field} == {"1", "2", "5"}
    assert len([row for row in e.rows("lookups") if row.field]) == 7


@pytest.mark.every_database
def test_values_compare_as_keys_do(endpoint):
    class Typed(Saga, key="id", lookups=("owners", "token", "votes", "pair")):
        id: int
        owners: set[int] = {7}
        token: UUID = UUID(int=0xABC)
        votes: dict[int, str] | None = {3: "yes"}
        pair: tuple[str, str] = ("a", "b")

        @starts
        def begin(self, message: Set, ctx):
            pass

    e = endpoint(Typed)
    e.run(Set(id=1))
    assert ids(e.find(Typed, owners="7", token=str(UUID(int=0xABC)).upper())) == [1]
    assert ids(e.find(Typed, votes="3", pair="b")) == [1]
    for where, advice in (({"owners": "x"}, 'is no "owners"'), ({"id": 1}, '"owners", "token"')):
        with pytest.raises(InvalidArgument, match=advice):
            e.find(Typed, **where)


def test_a_lookup_that_is_not_declared_is_refused(endpoint):
    with pytest.raises(DeclarationError, match='Did you mean "invoice"'):
        endpoint(approval(lookups=("invoce",)))
    with pytest.raises(DeclarationError, match=r'has no lookup "invoice"\. It has "seen"'):
        endpoint(approval(lookups="seen"))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_message_goes_to_every_match_also_within_a_batch(endpoint, ordered):
    e = endpoint(cls := approval(ordered=ordered))
    e.run(Set(id=1, invoice="i"), Set(id=2, invoice="i"), Set(id=3, invoice="j"))
    e.batch(Set(id=2, invoice="k"), Set(id=4, invoice="i"), Webhook(invoice_id="i"))
    if ordered:
        # It waits for whatever was held for the values that the batch has added.
        e.advance(1)
    assert [e.state(cls, n).seen for n in (1, 2, 3, 4)] == [["paid"], [], [], ["paid"]]
    assert {row.saga_type for row in e.rows("sagas")} == {"Approval"}


@pytest.mark.every_database
@pytest.mark.parametrize("together", [False, True])
def test_an_early_message_is_held_and_goes_before_a_timeout_that_is_due_at_once(endpoint, together):
    e = endpoint(cls := approval())
    (e.send if together else e.run)(Webhook(invoice_id="i"))
    e.batch(Set(id=1, invoice="i", after=0))
    e.advance(1)
    assert e.state(cls, 1).seen == ["paid", "ring"]


def test_a_message_that_finds_nobody_fails_or_is_ignored(endpoint):
    e = endpoint(approval(), early_wait=5)
    e.run(Webhook(invoice_id="i"), Webhook(invoice_id=None))
    e.advance(5)
    no_value, waited = sorted(each.error for each in e.failed.list())[::-1]
    assert 'no usable "invoice"' in no_value and "for Approval with invoice 'i'" in waited
    ignoring = endpoint(approval(if_missing="ignore"))
    ignoring.run(Webhook(invoice_id="i"))
    assert ignoring.rows("messages") == []


def test_a_timeout_waits_for_an_older_message_by_lookup(endpoint):
    e = endpoint(cls := approval(on_paid=fails(1)), immediate_retries=0, retry_delays=[60])
    e.run(Set(id=1, invoice="i", after=10), Set(id=2, invoice="j", after=10))
    e.run(Webhook(invoice_id="i"))
    e.advance(30)
    assert (e.state(cls, 1).seen, e.state(cls, 2).seen) == ([], ["ring"])
    e.advance(30), e.advance(5)
    assert e.state(cls, 1).seen == ["paid", "ring"]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_no_message_is_stranded_by_a_value_that_arrives_at_the_same_time(endpoint):
    first = endpoint(cls := approval(), batch_size=1)
    workers = [first, *(endpoint(cls, endpoint=first.endpoint, batch_size=1) for _ in range(2))]
    for each in workers:
        each.runtime.clock = None
    pairs = ((Webhook(invoice_id=str(n)), Set(id=n, invoice=str(n))) for n in range(40))
    first.send_many([message for pair in pairs for message in pair])
    work_together(workers)
    assert [first.state(cls, n).seen for n in range(40)] == [["paid"]] * 40


def test_a_new_lookup_waits_for_a_reindex_that_can_be_resumed(endpoint, monkeypatch):
    def interrupt(done):
        raise KeyboardInterrupt

    old = endpoint(approval(lookups=()))
    old.batch(*(Set(id=n, invoice="i") for n in range(7)))
    e = endpoint(cls := approval(), endpoint=old.endpoint)
    monkeypatch.setattr(indexing, "_PAGE", 3)
    e.run(Webhook(invoice_id="i"))
    with pytest.raises(KeyboardInterrupt):
        e.reindex(cls, progress=interrupt)
    with pytest.raises(NotIndexed, match="sagas reindex Approval"):
        e.find(cls, invoice="i")
    assert e.reindex(cls) == 4
    e.advance(5)
    assert [each.seen for each in e.find(cls, invoice="i")] == [["paid"]] * 7


def test_a_handler_finds_what_earlier_messages_of_its_batch_did(endpoint):
    found = []

    def look(message: Ring, ctx):
        found.append(ids(e.find(cls, invoice="i")))

    e = endpoint(cls := approval(), look)
    e.batch(Set(id=1, invoice="i"), Ring())
    e.run()
    assert found == [[1]]


def test_a_message_is_not_stranded_when_one_batch_drops_its_value_and_takes_it_again(endpoint):
    e = endpoint(cls := approval())
    e.run(Set(id=1, invoice="i"))
    e.batch(Set(id=1, invoice="other"), Webhook(invoice_id="i"), Set(id=1, invoice="i"))
    e.advance(1)
    assert e.state(cls, 1).seen == ["paid"]


def test_an_ordered_saga_takes_what_was_held_for_a_new_value_before_its_next_message(endpoint):
    e = endpoint(cls := approval(ordered=True))
    e.run(Set(id=1), Webhook(invoice_id="i"))
    e.batch(Set(id=1, invoice="i"), Set(id=1, invoice="other"))
    e.advance(1)
    assert (e.state(cls, 1).seen, e.state(cls, 1).invoice) == (["paid"], "other")
