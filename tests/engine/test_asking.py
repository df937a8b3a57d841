"""`ask`, `Rejected`, and who is told what."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from celery_sagas import AskFailed, AskTimeout, InvalidArgument, Message, Rejected, Unrecoverable
from celery_sagas.asking import Question
from tests.engine.parts import Close, Note, Open, collector, diary
from tests.support import wait_until
from tests.support.racing import before_the_next


class Counted(Message):
    seen: int


class TooLate(Rejected):
    def __init__(self):
        super().__init__("too late")


def voting(saga, message, ctx):
    if saga.seen.count(message.text) > 1:
        raise Rejected("already voted")
    if message.text in ("late", "broken"):
        raise TooLate if message.text == "late" else Unrecoverable("it broke")
    if message.text != "silent":
        ctx.reply(Counted(seen=len(saga.seen))), ctx.reply(Counted(seen=-1))


@pytest.fixture
def e(endpoint):
    others, collect = collector(Counted)
    e = endpoint(cls := diary(on_note=voting), collect)
    e.cls, e.others = cls, others
    e.run(Open())
    return e


def served(e, ask):
    """Ask in a thread, as a web request would, while this one is the worker."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(ask)
        wait_until(lambda: e.run() or future.done())
        return future.result()


def ask(e, text, **options):
    return served(e, lambda: e.ask(Note(text=text), Counted, **options))


@pytest.mark.every_database
def test_the_first_reply_is_the_answer_and_is_not_also_sent(e):
    assert ask(e, "ann") == Counted(seen=2)
    assert e.others == [Counted(seen=-1)]
    assert served(e, lambda: e.ask(Note(text="silent"))) is None


def test_asking_again_under_an_id_gives_the_first_answer(e):
    assert ask(e, "ann", message_id="m") == ask(e, "ann", message_id="m") == Counted(seen=2)
    e.run(Note(text="bob"), message_id="sent")
    with pytest.raises(AskFailed, match="not by ask"):
        ask(e, "bob", message_id="sent")


def test_a_rejection_is_raised_to_the_asker_and_leaves_only_an_entry_in_the_journal(e):
    ask(e, "ann")
    with pytest.raises(Rejected, match="already voted"):
        ask(e, "ann")
    with pytest.raises(TooLate, match="too late"):
        ask(e, "late")
    assert (e.state(e.cls, "k").seen, e.rows("messages")) == (["open", "ann"], [])
    assert [(each.event, each.reason) for each in e.instances.journal(e.cls, "k")[2:]] == [
        ("rejected", "already voted"),
        ("rejected", "too late"),
    ]


@pytest.mark.every_database
def test_a_rejection_in_a_batch_rests_only_on_what_was_committed(endpoint, ledger):
    def vote(saga, message, ctx):
        ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES (:id)"), {"id": ctx.message_id})
        if saga.seen.count(message.text) > 1:
            raise Rejected("already voted")

    e = endpoint(cls := diary(on_note=vote), immediate_retries=0, retry_delays=[])
    e.run(Open())
    e.batch(*(Note(text=text) for text in ["ann", "bob", "ann", "cy"]))
    e.run()
    assert (e.state(cls, "k").seen, e.failed.list()) == (["open", "ann", "bob", "cy"], [])
    assert len(e.sql(f"SELECT * FROM {ledger}")) == 3


def test_a_timeouts_handler_cannot_reject(endpoint):
    def reject(*_):
        raise Rejected("no")

    e = endpoint(diary(on_ring=reject), retry_delays=[])
    e.run(Open(after=0))
    assert "Rejected: no" in e.failed.list()[0].error


@pytest.mark.every_database
@pytest.mark.parametrize(
    ("text", "why"), [("broken", "failed list.*it broke"), ("silent", "without a reply")]
)
def test_the_asker_hears_at_once_that_there_will_be_no_reply(e, text, why):
    with pytest.raises(AskFailed, match=why):
        ask(e, text)


def test_a_question_for_a_saga_that_has_ended_fails(e):
    e.run(Close())
    with pytest.raises(AskFailed, match="no live saga"):
        served(e, lambda: e.ask(Note()))


@pytest.mark.every_database
@pytest.mark.parametrize("key", ["k", "unstarted"])
def test_a_question_that_timed_out_is_withdrawn_and_can_be_asked_again(e, key, monkeypatch):
    if key == "unstarted":
        # A worker puts the message aside, to wait for its saga.
        before_the_next(monkeypatch, Question, "give_up", e.run)

    with pytest.raises(AskTimeout) as raised:
        e.ask(Note(key=key, text="ann"), Counted, timeout=0.05, message_id="m")
    assert raised.value.withdrawn
    e.run(Open(key=key))
    assert "ann" not in e.state(e.cls, key).seen and e.rows("receipts") == []
    served(e, lambda: e.ask(Note(key=key, text="ann"), Counted, message_id="m"))
    assert e.state(e.cls, key).seen.count("ann") == 1


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_a_question_in_a_handlers_hands_is_not_withdrawn(endpoint, monkeypatch):
    def slow(saga, message, ctx):
        entered.append(message)
        wait_until(lambda: asked[0].done())

    entered, e = [], endpoint(cls := diary(on_note=slow))
    e.run(Open())
    before_the_next(monkeypatch, Question, "give_up", lambda: wait_until(lambda: entered))
    with ThreadPoolExecutor(1) as pool:
        asked = [pool.submit(e.ask, Note(), Counted, timeout=0.05)]
        wait_until(lambda: e.run() or asked[0].done())
    assert asked[0].exception().withdrawn is False and e.state(cls, "k").seen == ["open", "note"]


def test_a_handler_cannot_ask(endpoint):
    e = endpoint(diary(on_open=lambda *_: e.ask(Note(), Counted)), retry_delays=[])
    e.run(Open())
    assert "A handler cannot ask" in e.failed.list()[0].error
    with pytest.raises(InvalidArgument, match="another endpoint"):
        endpoint(routes={"Note": "elsewhere"}).ask(Note(), Counted)


@pytest.mark.every_database
def test_many_async_askers_each_get_their_own_answer(e):
    async def ask_all():
        asks = (e.aio.ask(Note(text=str(n)), Counted, timeout=120) for n in range(40))
        return await asyncio.gather(*asks)

    answers = served(e, lambda: asyncio.run(ask_all()))
    seen = e.state(e.cls, "k").seen
    assert [seen[each.seen - 1] for each in answers] == [str(n) for n in range(40)]
