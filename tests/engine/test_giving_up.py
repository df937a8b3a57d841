"""No failure that a message brings on itself goes on for ever, and users choose when to stop."""

import sqlite3
from datetime import timedelta

import psycopg
import pymysql
import pytest
import sqlalchemy as sa

from celery_sagas import DeclarationError, InvalidArgument, Saga, Sagas, Unrecoverable, starts
from celery_sagas.broker import envelope, inbox
from celery_sagas.engine import recovery
from tests.engine.parts import Note, Open, Rang, collector, diary, fails
from tests.support.driven import Driven

pytestmark = pytest.mark.every_database

FOREIGN = [
    sqlite3.OperationalError("database is locked"),
    psycopg.errors.DeadlockDetected(),
    psycopg.errors.AdminShutdown(),
    pymysql.OperationalError(1205, "Lock wait timeout"),
    pymysql.OperationalError(2006, "gone"),
    sa.exc.TimeoutError("another pool"),
]


@pytest.mark.parametrize("wrapper", [None, KeyError, Unrecoverable])
def test_the_troubles_of_other_connections_are_ordinary_failures(endpoint, wrapper):
    def handle(message: Note, ctx):
        error = FOREIGN[int(message.text)]
        if wrapper:
            raise wrapper("wrapped") from error
        raise error

    e = endpoint(handle, immediate_retries=1, retry_delays=[])
    e.run(*(Note(text=str(n)) for n in range(len(FOREIGN))))
    attempts = 1 if wrapper is Unrecoverable else 2
    assert [each.attempts for each in e.failed.list()] == [attempts] * len(FOREIGN)


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_a_conflict_that_never_ends_is_logged_and_then_charged(
    endpoint, ledger, monkeypatch, caplog
):
    lock, runs = sa.text(f"SELECT * FROM {ledger} FOR UPDATE NOWAIT"), fails(0)

    def handle(message: Note, ctx):
        runs()
        ctx.session.execute(lock)

    monkeypatch.setattr(recovery, "MOST_CONFLICTS", 4)
    e = endpoint(handle, immediate_retries=0, retry_delays=[])
    e.sql(f"INSERT INTO {ledger} VALUES ('row')")
    with e.engine.begin() as other:
        other.execute(lock)
        e.run(Note())
        for _ in range(6):
            e.advance(2)
    assert (runs.calls, [each.attempts for each in e.failed.list()]) == (5, [1])
    assert "lost a lock conflict" in caplog.text


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_an_error_that_the_connection_cannot_store_is_still_parked(url):
    def handle(message: Note, ctx):
        raise ValueError("no \N{PILE OF POO}")

    narrow = {"charset": "utf8mb3"} if "mysql" in url else {"client_encoding": "LATIN1"}
    e = Driven(
        sa.make_url(url).update_query_dict(narrow), handle, retry_delays=[5], error_queue="e"
    )
    e.run(Note())
    e.advance(5)
    [entry] = e.failed.list()
    e.close()
    assert entry.error.startswith(("ValueError: no \\U0001f4a9", "ValueError: no \N{PILE OF POO}"))


def test_listed_exceptions_and_their_subclasses_skip_the_retries(endpoint):
    def handle(message: Note, ctx):
        raise {"listed": KeyError, "other": OSError}[message.text]

    e = endpoint(handle, unrecoverable=[LookupError], immediate_retries=2, retry_delays=[])
    e.run(Note(text="listed"), Note(text="other"))
    assert [each.attempts for each in e.failed.list()] == [1, 3]


@pytest.mark.parametrize("attempts", [1, 2, 7])
def test_a_handler_has_as_many_attempts_as_it_asks_for(endpoint, attempts):
    class Fussy(Saga, key="key"):
        key: str

        @starts(attempts=attempts)
        def opened(self, message: Open, ctx):
            raise OSError

    e = endpoint(Fussy, immediate_retries=1, retry_delays=[10])

    @e.handler(attempts=attempts)
    def plain(message: Note, ctx):
        raise OSError

    e.run(Open(), Note())
    for _ in range(5):
        e.advance(10)
    assert [each.attempts for each in e.failed.list()] == [attempts, attempts]


@pytest.mark.parametrize("option", [{"attempts": 0}, {"attempts": "3"}, {"time_limit": -1}])
def test_a_senseless_limit_is_refused_where_it_is_written(option):
    for decorator in (starts, Sagas().handler):
        with pytest.raises(DeclarationError, match=next(iter(option))):
            decorator(**option)


def test_a_message_past_its_expiry_is_recorded_and_not_handled(endpoint):
    cls, (got, collect) = diary(), collector(Rang)
    e = endpoint(cls, collect)
    e.run(Open())
    e.send(Note(text="in time"), expires=11)
    late = e.send(Note(text="late"), expires=e.now + timedelta(seconds=10))
    plain = e.publish(Rang(key="", text=""), expires=timedelta(seconds=5))
    e.advance(10)
    assert (e.state(cls, "k").seen, got, e.rows("messages")) == (["open", "in time"], [], [])
    expired = {(row.message_id, row.key) for row in e.rows("events") if row.event == "expired"}
    assert expired == {(late, "k"), (plain, None)}


def test_a_message_expires_between_retries_and_while_it_is_held(endpoint):
    fail = fails(1)
    e = endpoint(diary(on_open=fail), immediate_retries=0, retry_delays=[10], early_wait=10)
    e.run(Open(), Note(key="never started"), expires=5)
    e.advance(11)
    assert (fail.calls, e.rows("messages"), e.rows("sagas")) == (1, [], [])


def test_an_expiry_travels_to_another_endpoint(endpoint):
    got, collect = collector(Note)
    there, here = endpoint(collect), endpoint()
    there.now = here.now
    here.run(Note(text="late"), to=there.endpoint, expires=5)
    here.run(Note(text="in time"), to=there.endpoint, expires=50)
    for row in here.publisher.published:
        inbox.accept_message(there.runtime, envelope.unwrap(envelope.wrap(row), 1000))
    there.advance(10)
    assert got == [Note(text="in time")]


def test_an_expiry_that_is_no_time_is_refused(endpoint):
    with pytest.raises(InvalidArgument, match="expires="):
        endpoint().send(Note(), expires="tomorrow")
