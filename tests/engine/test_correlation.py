from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest

from celery_sagas import Message, Saga, handles, on_not_found, starts
from tests.engine.parts import Close, Note, Open, collector, diary, fails

pytestmark = pytest.mark.every_database


def test_a_start_message_continues_a_live_saga(endpoint):
    news = []
    cls = diary(on_open=lambda saga, message, ctx: news.append((ctx.is_new, ctx.saga_id)))
    e = endpoint(cls)
    e.run(Open(), Open())
    assert e.state(cls, "k").seen == ["open", "open"]
    assert [new for new, _ in news] == [True, False]
    assert news[0][1] == news[1][1] == str(UUID(news[0][1]))


def test_keys_that_differ_only_in_case_spaces_or_odd_characters_are_different_sagas(endpoint):
    cls = diary()
    e = endpoint(cls)
    keys = ["a", "A", "a ", "á", "", "a\x00", "a\ud800", "a\uffff0000", "😀" * 255, "'%_\\"]
    e.batch(*(Open(key=key, after=99) for key in keys))
    e.run(*(Note(key=key, text=key) for key in keys))
    assert [e.state(cls, key).seen for key in keys] == [["open", key] for key in keys]
    assert [[t.key for t in e.timeouts.list(key=key)] for key in keys] == [[key] for key in keys]


NOON = datetime(2031, 1, 1, 12, tzinfo=timezone.utc)
AN_ID = "6f9619ff-8b86-d011-b42d-00c04fc964ff"


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        (int, ["7", "007", " 7 "]),
        (Decimal, ["1.5", "1.50", "15e-1"]),
        (UUID, [AN_ID, AN_ID.upper()]),
        (datetime, [NOON.isoformat(), NOON.astimezone(timezone(timedelta(hours=2))).isoformat()]),
    ],
)
def test_keys_are_equal_when_equal_as_the_declared_type(endpoint, kind, spellings):
    class Counter(Saga, key="id"):
        id: kind
        count: int = 0

        @starts(key="key")
        def opened(self, message: Open, ctx):
            self.count += 1

    e = endpoint(Counter)
    e.run(*(Open(key=each) for each in spellings))
    assert e.state(Counter, spellings[0]).count == len(spellings)


def test_the_key_may_come_from_a_function_a_header_or_several_fields(endpoint):
    class Basket(Saga, key=("tenant", "key")):
        tenant: int
        key: str
        seen: list[str] = []

        @starts(header="x-tenant")
        def opened(self, message: Open, ctx):
            self.seen.append("open")

        @handles(key=lambda note: (note.text, note.key))
        def noted(self, message: Note, ctx):
            self.seen.append("note")

    e = endpoint(Basket)
    e.run(Open(), headers={"x-tenant": "1"})
    e.run(Open(), headers={"x-tenant": "2"})
    e.run(Note(text="2"))
    assert [e.state(Basket, (tenant, "k")).seen for tenant in (1, 2)] == [
        ["open"],
        ["open", "note"],
    ]


class Maybe(Message):
    number: int | str | None = None


class Numbered(Saga, key="number"):
    number: int

    @starts
    def by_field(self, message: Maybe, ctx):
        self.number += message.number == 13

    @starts(header="n")
    def by_header(self, message: Open, ctx):
        pass


@pytest.mark.parametrize(
    ("message", "headers", "words"),
    [
        (Maybe(), None, ["Maybe", "no value"]),
        (Maybe(number="9" * 300), None, ["Maybe", "255"]),
        (Open(), None, ["Open", '"n" is absent']),
        (Open(), {"n": "seven"}, ["Open", "integer"]),
        (Maybe(number=13), None, ["changed the key"]),
    ],
)
def test_a_bad_key_fails_without_retries_naming_saga_and_field(endpoint, message, headers, words):
    e = endpoint(Numbered)
    e.run(message, headers=headers)
    [entry] = e.failed.list()
    assert entry.attempts == 1
    assert all(word in entry.error.splitlines()[0] for word in ["Numbered", '"number"', *words])
    assert e.rows("sagas") == []


def test_after_completion_messages_skip_the_saga_and_the_key_can_be_used_again(endpoint):
    cls, (notes, collect) = diary(), collector(Note)
    e = endpoint(cls, collect)
    e.run(Open(after=10), Close(), Note())
    assert (e.state(cls, "k"), len(notes), e.rows("messages")) == (None, 1, [])
    [marker] = e.rows("sagas")
    assert marker.state is None
    assert [row.event for row in e.rows("events")].count("late") == 1
    e.run(Open())
    e.advance(20)
    assert e.state(cls, "k").seen == ["open"]
    assert e.rows("sagas")[0].id != marker.id


def test_a_start_message_may_be_ignored_once_the_saga_has_completed(endpoint):
    runs = []

    class Once(Saga, key="key"):
        key: str

        @starts(if_completed="ignore")
        def opened(self, message: Open, ctx):
            runs.append(message.key)
            ctx.complete()

    endpoint(Once).run(Open(), Open(), Open(key="other"))
    assert runs == ["k", "other"]


def watchful(name, missed, **options):
    class Watchful(Saga, key="key", name=name):
        key: str
        notes: int = 0

        @starts(key=lambda message: f"{message.key}" if message.key == name else "elsewhere")
        def opened(self, message: Open, ctx):
            pass

        @handles(key="text", **options)
        def noted(self, message: Note, ctx):
            self.notes += 1

        @on_not_found
        @classmethod
        def missing(cls, message, ctx):
            missed.append(name)

    return Watchful


def test_only_the_receivers_that_found_nothing_run_on_not_found(endpoint):
    missed = []
    classes = [watchful(name, missed, if_missing="ignore") for name in "ABC"]
    e = endpoint(*classes)
    e.run(Open(key="B"), Note(text="B"))
    assert missed == ["A", "C"]
    assert e.state(classes[1], "B").notes == 1


def test_a_message_for_two_sagas_commits_both_changes_or_neither(endpoint):
    first, second = diary(name="First"), diary(on_note=fails(1), name="Second")
    e = endpoint(first, second, immediate_retries=0)
    e.run(Open(), Note())
    assert e.state(first, "k").seen == e.state(second, "k").seen == ["open"]
    e.advance(10)
    assert e.state(first, "k").seen == e.state(second, "k").seen == ["open", "note"]


@pytest.mark.parametrize("together", [False, True])
def test_an_early_message_is_held_for_its_saga_while_other_receivers_go_ahead(endpoint, together):
    cls, (notes, collect) = diary(), collector(Note)
    e = endpoint(cls, collect)
    if together:
        e.batch(Note(), Open())
    else:
        e.run(Note())
        assert (len(notes), [row.held for row in e.rows("messages")]) == (1, [True])
        e.send(Open())
    e.run()
    assert (e.state(cls, "k").seen, len(notes), e.rows("messages")) == (["open", "note"], 1, [])


def test_a_held_message_whose_saga_never_starts_fails_and_can_be_retried(endpoint):
    cls = diary()
    e = endpoint(cls, early_wait=60)
    sent = e.run(Note())
    e.advance(59)
    assert e.failed.list() == []
    e.advance(2)
    assert "sagas_early_wait" in e.failed.get(sent).error
    e.run(Open())
    e.failed.retry(sent)
    e.run()
    assert e.state(cls, "k").seen == ["open", "note"]


def test_a_held_message_goes_to_on_not_found_when_the_wait_runs_out(endpoint):
    missed = []
    e = endpoint(watchful("A", missed))
    e.run(Note())
    assert missed == []
    e.advance(hours=1)
    assert (missed, e.rows("messages")) == (["A"], [])


def test_unions_and_base_classes_receive_and_the_nearest_handler_wins(endpoint):
    class Parcel(Message):
        key: str = "k"

    class Letter(Parcel):
        pass

    class Crate(Parcel):
        pass

    class Depot(Saga, key="key"):
        key: str
        seen: list[str] = []

        @starts
        def any(self, message: Parcel | Open, ctx):
            self.seen.append(type(message).__name__)

        @handles
        def crate(self, message: Crate, ctx):
            self.seen.append("heavy")

    e = endpoint(Depot)
    e.run(Open(), Letter(), Crate())
    assert e.state(Depot, "k").seen == ["Open", "Letter", "heavy"]


def test_what_one_saga_sends_starts_another_by_that_sagas_own_key(endpoint):
    class Order(Saga, key="number"):
        number: int

        @starts
        def placed(self, message: Maybe, ctx):
            ctx.send(Open(key=f"for-{self.number}"))

    cls = diary()
    e = endpoint(Order, cls)
    e.run(Maybe(number=4))
    assert e.state(cls, "for-4").seen == ["open"]
