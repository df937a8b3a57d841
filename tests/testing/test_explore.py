import ast
from datetime import timedelta

import pytest

from celery_sagas import (
    Context,
    InvalidArgument,
    Message,
    Saga,
    TaskFailed,
    handles,
    on_timeout,
    starts,
)
from celery_sagas.testing import EndlessLoop, InvariantBroken, explore
from tests.testing.shop import Checkout, Purchase

pytestmark = pytest.mark.slow


class OfOrder(Message):
    order: str = "O-1"


class Placed(OfOrder):
    pass


class Paid(OfOrder):
    pass


class Cancelled(OfOrder):
    pass


class Ship(OfOrder):
    pass


class Refund(OfOrder):
    pass


class Deadline(Message):
    pass


class RacyOrder(Saga, key="order"):
    """Cancelling ends the saga, so a payment that is on its way is kept, and nothing shipped."""

    order: str
    outcome: str = ""

    @starts
    def placed(self, message: Placed, ctx: Context) -> None:
        ctx.request_timeout(Deadline(), delay=timedelta(days=1), name="deadline")

    @handles
    def paid(self, message: Paid, ctx: Context) -> None:
        if self.outcome in ("", "closed"):
            ctx.send(Refund() if self.outcome else Ship())
            self.outcome = "settled"

    @handles
    def cancelled(self, message: Cancelled, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def unpaid(self, timeout: Deadline, ctx: Context) -> None:
        self.outcome = self.outcome or "closed"


class CorrectedOrder(RacyOrder):
    @handles
    def cancelled(self, message: Cancelled, ctx: Context) -> None:
        self.outcome = self.outcome or "closed"
        ctx.cancel_timeout(name="deadline")


def place(harness):
    harness.send(Placed())


def a_payment_is_shipped_or_refunded_once(harness):
    if harness.messages(Paid):
        assert len(harness.messages(Ship) + harness.messages(Refund)) == 1


RACE = {
    "setup": place,
    "messages": [Paid(), Cancelled()],
    "timeouts": [Deadline],
    "invariant": a_payment_is_shipped_or_refunded_once,
}
PLAIN = {"duplicates": 0, "retries": 0}


def failure_of(*parts, **options):
    with pytest.raises(InvariantBroken) as caught:
        explore(*parts, **options)
    return caught.value


@pytest.mark.parametrize("seed", range(3))
def test_an_order_cancelled_while_its_payment_arrives_is_found_at_its_shortest(seed):
    failure = failure_of(RacyOrder, **RACE, seed=seed)

    assert failure.ordering == ["Cancelled", "Paid"]
    assert str(failure).startswith("The shortest ordering that fails:\n  1. Cancelled\n  2. Paid\n")
    assert "RacyOrder 'O-1' had ended before Paid" in str(failure)


def test_the_printed_ordering_replays():
    printed = ast.literal_eval(str(failure_of(RacyOrder, **RACE)).rpartition("replay=")[2])

    assert failure_of(RacyOrder, **RACE, replay=printed).ordering == printed
    assert explore(CorrectedOrder, **RACE, replay=printed).orderings == 1


def test_the_corrected_saga_passes_every_ordering(capsys):
    result = explore(CorrectedOrder, **RACE)

    assert result.exhaustive
    assert capsys.readouterr().out == f"explore ran all {result.orderings} orderings.\n"


@pytest.mark.parametrize(
    ("duplicates", "retries", "count"),
    # AB and BA. A duplicate follows its original: 3 ways for each. A retry: any step, or none.
    [(0, 0, 2), (1, 0, 6), (0, 1, 2 * 3), (1, 1, 6 * 4)],
)
def test_each_ordering_is_run_once(duplicates, retries, count):
    options = RACE | {"timeouts": [], "duplicates": duplicates, "retries": retries}

    assert explore(CorrectedOrder, **options).orderings == count


def test_past_the_limit_a_seeded_sample_is_run_and_said_to_be_one(capsys):
    def sample(seed):
        ends = []
        at_end = lambda harness: ends.append(harness.messages(OfOrder))  # noqa: E731
        result = explore(CorrectedOrder, **RACE, at_end=at_end, limit=5, seed=seed)
        assert (result.exhaustive, result.orderings) == (False, 5)
        return ends

    assert sample(1) == sample(1) != sample(2)
    assert "a sample of 5 orderings (seed=2)" in capsys.readouterr().out


def test_a_duplicate_finds_a_handler_that_is_not_idempotent():
    def ship(message: Paid, ctx: Context) -> None:
        ctx.send(Ship())

    failure = failure_of(ship, messages=[Paid()], invariant=a_payment_is_shipped_or_refunded_once)

    assert failure.ordering == ["Paid", "Paid again"]


def test_a_retry_finds_an_effect_outside_the_transaction():
    mails = []

    def mail(message: Paid, ctx: Context) -> None:
        mails.append(message)

    failure = failure_of(
        mail,
        setup=lambda _: mails.clear(),
        messages=[Paid()],
        duplicates=0,
        invariant=lambda _: len(mails) == 1,
    )

    assert failure.ordering == ["Paid, retried"]


def test_messages_between_handlers_race_too_and_an_error_is_a_failure():
    opened, shipped = [], []

    def ship(message: Ship, ctx: Context) -> None:
        shipped.append(message)

    def cancel(message: Cancelled, ctx: Context) -> None:
        if (order := opened[0].state(CorrectedOrder, "O-1")).outcome == "settled":
            assert shipped, order

    def setup(harness):
        opened[:], shipped[:] = [harness], []
        place(harness)

    failure = failure_of(CorrectedOrder, ship, cancel, **RACE | {"setup": setup} | PLAIN)

    assert failure.ordering == ["Paid", "Cancelled"]


def test_a_timeout_never_overtakes_a_stored_message_of_its_saga():
    def pay_at_once(message: Placed, ctx: Context) -> None:
        ctx.send(Paid())

    result = explore(
        CorrectedOrder,
        pay_at_once,
        messages=[Placed()],
        timeouts=[Deadline],
        at_end=lambda harness: harness.messages(Ship),
        **PLAIN,
    )

    assert (result.orderings, result.exhaustive) == (1, True)


def test_a_tasks_answer_races_with_the_calls_deadline():
    failure = failure_of(
        Purchase,
        setup=lambda harness: harness.stub("shop.charge", returns=7),
        messages=[Checkout(cart="c")],
        timeouts=[TaskFailed],
        at_end=lambda harness: harness.state(Purchase, "c").receipt == 7,
        **PLAIN,
    )

    assert failure.ordering == ["Checkout", "TaskFailed is handled", "shop.charge answers"]


def test_a_loop_gets_an_error(monkeypatch):
    def again(message: Paid, ctx: Context) -> None:
        ctx.send(message)

    monkeypatch.setattr("celery_sagas.testing.exploration._LONGEST_ORDERING", 10)
    with pytest.raises(EndlessLoop, match="Paid is handled"):
        explore(again, messages=[Paid()], invariant=bool)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"invariant": None}, "nothing to check"),
        ({"messages": Paid()}, "take a list"),
        ({"messages": [Paid]}, "in place of a message"),
        ({"timeouts": [Deadline()]}, "classes"),
        ({"messages": [], "timeouts": []}, "Nothing can happen"),
        ({"replay": ["Paid", "Shipped"]}, "Step 2 .* cannot happen"),
        ({"limit": 0}, "from 1"),
    ],
)
def test_misuse_is_refused_with_advice(options, advice):
    with pytest.raises(InvalidArgument, match=advice):
        explore(CorrectedOrder, **RACE | options)
