from datetime import datetime, timedelta
from uuid import UUID

import pytest
import sqlalchemy as sa
from celery import signature
from sqlalchemy.orm import Session

from celery_sagas import BrokerUnavailable, InvalidArgument, Message
from celery_sagas.admin.operations import Operations
from tests.engine.parts import Close, Note, Open, Rang, collector, diary, fails


def test_a_delayed_message_needs_no_saga_and_waits_in_the_database(endpoint):
    got, collect = collector(Note)
    e = endpoint(collect)
    e.run(Note(text="later"), delay=timedelta(days=2))
    e.run(Note(text="past"), at=e.now - timedelta(days=1))
    e.advance(days=2, seconds=-1)
    assert got == [Note(text="past")]
    e.advance(1)
    assert got[1:] == [Note(text="later")]


@pytest.mark.every_database
def test_a_callers_id_is_handled_once_within_the_retention_and_ours_are_not_remembered(endpoint):
    got, collect = collector(Note)
    e = endpoint(collect, retention=100)
    assert e.run(Note(), Note(), message_id="any \x00 string") == "any \x00 string"
    ours = e.run(Note())
    e.run(Note(), message_id="any \x00 string")
    assert (len(got), len(e.rows("receipts")), ours) == (2, 1, str(UUID(ours)))
    e.advance(101)
    e.dispatcher.prune()
    e.run(Note(), message_id="any \x00 string")
    assert len(got) == 3


@pytest.mark.every_database
def test_two_endpoints_on_one_database_share_no_ids_and_no_timeouts(endpoint):
    cls = diary()
    first, second = endpoint(cls), endpoint(cls)
    for e in (first, second):
        e.run(Open(after=60), message_id="same")
    first.advance(61)
    [theirs] = second.timeouts.list()
    assert first.timeouts.get(theirs.id) is None
    assert (first.state(cls, "k").seen, second.state(cls, "k").seen) == (["open", "ring"], ["open"])


@pytest.mark.every_database
@pytest.mark.parametrize("commit", [True, False])
def test_a_message_shares_the_fate_of_the_callers_session(endpoint, ledger, commit):
    got, collect = collector(Note)
    e = endpoint(collect)
    theirs = sa.create_engine(e.engine.url)
    with Session(theirs) as session:
        session.execute(sa.text(f"INSERT INTO {ledger} VALUES ('row')"))
        e.send(Note(), Note(), session=session, message_id="twice")
        with pytest.raises(RuntimeError), session.begin_nested():
            e.send(Note(text="in a savepoint"), session=session)
            raise RuntimeError
        assert e.publisher.wakes == 0
        (session.commit if commit else session.rollback)()
        assert e.publisher.wakes == int(commit)
    theirs.dispose()
    e.run()
    assert (got, e.sql(f"SELECT entry FROM {ledger}")) == (
        ([Note()], ["row"]) if commit else ([], [])
    )


@pytest.mark.every_database
def test_a_session_on_another_database_is_refused(endpoint, url, new_database):
    e = endpoint()
    other = sa.create_engine(new_database(sa.make_url(url).get_backend_name()))
    with Session(other) as session, pytest.raises(InvalidArgument, match="another database"):
        e.send(Note(), session=session)
    other.dispose()


@pytest.mark.every_database
def test_inside_a_handler_sagas_send_joins_its_transaction(endpoint):
    got, collect = collector(Rang)
    fail_once = fails(1)

    def relay(message: Note, ctx):
        e.sagas.send(Rang(key="k", text="inner"))
        fail_once()

    e = endpoint(relay, collect)
    e.run(Note())
    assert (fail_once.calls, len(got)) == (2, 1)


@pytest.mark.every_database
def test_send_many_stores_all_or_nothing(endpoint):
    got, collect = collector(Note)
    e = endpoint(collect, max_bytes=100)
    with pytest.raises(InvalidArgument):
        e.send_many([Note(), Note(text="x" * 100)])
    ids = e.send_many((Note(text=t) for t in "abcd"), message_ids=["2", None, "1", "2"])
    e.run()
    assert ([each.text for each in got], ids[0]) == (["a", "b", "c"], "2")


def test_publishing_to_nobody_is_fine_even_from_a_process_that_lacks_the_receivers(endpoint):
    got, collect = collector(Note)
    worker = endpoint(collect)
    web = endpoint(endpoint=worker.endpoint)
    web.publish(Note())
    web.publish(Close())
    worker.advance(1)
    assert (got, worker.rows("messages")) == ([Note()], [])


def spoiled():
    message = Note()
    message.text = 5
    return message


@pytest.mark.every_database
@pytest.mark.parametrize(
    ("message", "options", "words"),
    [
        (Note(), {"at": datetime(2031, 1, 1)}, "naive"),
        (Note(), {"at": datetime.now().astimezone(), "delay": 1}, "only one"),
        (Note(), {"delay": float("nan")}, "length of time"),
        (Note(), {"delay": "3d"}, "timedelta"),
        (Note(), {"message_id": "x" * 256}, "255"),
        (Note(), {"headers": {"n": 1}}, "strings"),
        (Note(), {"to": " "}, "endpoint"),
        (Note(), {"session": object()}, "Session"),
        (Note(text="x" * 2**20), {}, "sagas_max_bytes"),
        (spoiled(), {}, "text: Input should be a valid string"),
        (Note, {}, r"Note\(...\)"),
        ({"key": "k"}, {}, Message.__name__),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_raises_at_the_call_and_stores_nothing(endpoint, message, options, words):
    e = endpoint()
    with pytest.raises(InvalidArgument, match=words):
        e.sagas.send(message, **options)
    assert e.rows("messages") == e.rows("tasks") == e.rows("receipts") == []


@pytest.mark.every_database
def test_pruning_takes_what_has_expired_and_leaves_what_is_unfinished(endpoint):
    e = endpoint(diary(on_note=fails()), retention=100, retry_delays=[])
    e.run(Open(key="done"), Close(key="done"), Open(after=1e6), Note())
    e.advance(99)
    e.dispatcher.prune()
    assert len(e.rows("sagas")) == 2
    e.advance(2)
    e.dispatcher.prune()
    assert {row.key for row in e.rows("sagas") + e.rows("events")} == {"k"}
    assert (len(e.timeouts.list()), len(e.failed.list())) == (1, 1)


def test_status_keeps_the_age_of_a_task_that_the_broker_never_confirms(endpoint):
    e = endpoint()
    e.publisher.publish = fails(error=BrokerUnavailable)
    e.enqueue(signature("mail"))
    enqueued = e.now
    for _ in range(3):
        e.advance(minutes=10)
    status = Operations(e.sagas).status()
    assert (e.publisher.publish.calls, status.unsent, status.oldest_unsent) == (3, 1, enqueued)
