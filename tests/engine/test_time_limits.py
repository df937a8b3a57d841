"""A handler that hangs is reported, stopped at its deadline, and charged alone."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib import import_module

import pytest
import sqlalchemy as sa

from celery_sagas.admin.operations.status import read_status
from celery_sagas.api.times import UTC, duration
from celery_sagas.store.sql import NOW, SESSION_ID
from celery_sagas.worker import watchdog
from tests.engine.parts import Note
from tests.support import wait_until
from tests.support.driven import Driven
from tests.support.servers import administrator, ordinary_account

pytestmark = [pytest.mark.slow, pytest.mark.every_database]

on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)

ENDLESS_SQL = {
    "postgresql": "SELECT pg_sleep(600)",
    "mysql": "SELECT sleep(600)",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n",
}


def in_a_socket(ctx):
    near, far = socket.socketpair()
    with near, far:
        near.recv(1)


def in_a_loop(ctx):
    while True:
        with suppress(Exception):
            time.sleep(0.01)


def in_sql(ctx):
    ctx.session.execute(sa.text(ENDLESS_SQL[ctx.session.bind.dialect.name]))


def hiding_it(ctx):
    with suppress(BaseException):
        in_a_loop(ctx)


def hanging(make, ledger, hang, time_limit=None, **settings):
    e = make(**{"immediate_retries": 0, "retry_delays": [], **settings})
    e.runtime.clock = None
    # Only the hang is timed, so that no other handler can be late.
    e.stopwatch.set_running(False)

    @e.handler(time_limit=time_limit)
    def write(message: Note, ctx):
        ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES (:text)"), {"text": message.text})
        if message.text == "bad":
            with e.stopwatch.running():
                hang(ctx)

    return e


def assert_only_it_failed(e, ledger, attempts=1):
    [entry] = e.failed.list()
    assert (b"bad" in entry.body, entry.attempts) == (True, attempts)
    assert "time limit of 0.5 s" in entry.error
    assert sorted(e.sql(f"SELECT entry FROM {ledger}")) == ["a", "c"]


def settle(e):
    e.batch(*(Note(text=text) for text in ["a", "bad", "c"]))
    wait_until(lambda: e.run() or len(e.rows("messages")) == len(e.failed.list()) == 1)


@pytest.mark.parametrize("hang", [in_a_socket, in_a_loop, in_sql, hiding_it])
def test_a_hung_handler_is_logged_stopped_and_charged_alone(endpoint, ledger, hang, caplog):
    e = hanging(endpoint, ledger, hang, handler_time_limit=0.5)
    settle(e)
    assert_only_it_failed(e, ledger)
    assert "has been running for" in caplog.text and hang.__name__ in caplog.text


@pytest.mark.parametrize("hang", [in_a_loop, in_sql])
def test_it_is_stopped_in_a_pool_of_threads_too(endpoint, ledger, hang):
    e = hanging(endpoint, ledger, hang, handler_time_limit=0.5)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(settle, e).result()
    assert_only_it_failed(e, ledger)


@pytest.mark.parametrize("url", ["postgresql", "psycopg2", "pg8000"], indirect=True)
def test_a_session_that_has_set_a_role_is_ended_on_the_server(url):
    owner = sa.make_url(url)
    with ordinary_account("postgresql") as login:
        with administrator("postgresql") as connection:
            connection.exec_driver_sql(f"GRANT {owner.username} TO {login.username}")
            connection.exec_driver_sql(f"ALTER ROLE {login.username} SET role = {owner.username}")
        theirs = owner.set(username=login.username, password=login.password)
        e = Driven(theirs.render_as_string(hide_password=False))
        assert severs(e)
        assert e.sql("SELECT current_user") == [owner.username]
        e.sagas.close()


def severs(e, began_earlier=timedelta()):
    """Whether the server was made to end another connection's transaction."""
    e.runtime.clock = None
    with suppress(sa.exc.DBAPIError), e.runtime.transaction() as stuck:
        with stuck.sql.bounded(1, 600):
            [(now, session)] = stuck.sql.ask(sa.select(NOW, SESSION_ID))
        with e.runtime.transaction() as store:
            said = store.sql.sever(stuck.sql, session, now - began_earlier)
        while said:
            stuck.sql.execute(sa.text("SELECT 1"))
        stuck.sql.execute(sa.text("SELECT 1"))
        return False
    return said


@on_servers
def test_a_session_whose_number_may_have_been_given_out_again_is_left_alone(endpoint):
    assert not severs(endpoint(), began_earlier=timedelta(days=3650))
    assert severs(endpoint())


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_a_number_that_the_stuck_connection_was_not_greeted_with_is_left_alone(endpoint):
    """A proxy's first number may equal the server's by chance, and its next transaction's not."""
    e = endpoint()
    e.runtime.clock = None
    with e.engine.connect() as bystander, e.runtime.transaction() as stuck:
        number = bystander.scalar(sa.select(SESSION_ID))
        with e.runtime.transaction() as store:
            assert not store.sql.sever(stuck.sql, number, store.now())
        assert bystander.scalar(sa.select(SESSION_ID)) == number


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_behind_a_proxy_the_connection_is_broken_and_no_session_is_named(
    endpoint, ledger, monkeypatch
):
    e, statements = hanging(endpoint, ledger, in_sql, handler_time_limit=0.5), []
    driver = import_module(f"{e.engine.dialect.loaded_dbapi.__name__}.connections")
    # A proxy greets the driver with a number of its own.
    monkeypatch.setattr(driver.Connection, "thread_id", lambda _: 0)
    sa.event.listen(e.engine, "before_cursor_execute", lambda *all_: statements.append(all_[2]))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(settle, e).result()
    assert_only_it_failed(e, ledger)
    assert not any("KILL" in each for each in statements)


@on_servers
def test_its_sql_is_stopped_when_no_second_connection_can_be_had(url, endpoint, ledger):
    engine = sa.create_engine(url, pool_size=1, max_overflow=0, pool_timeout=0.1)
    e = hanging(partial(Driven, engine), ledger, in_sql, handler_time_limit=0.5)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(settle, e).result()
    assert_only_it_failed(e, ledger)
    engine.dispose()


def test_each_attempt_has_the_handlers_own_limit(endpoint, ledger):
    e = hanging(endpoint, ledger, in_a_socket, 0.5, handler_time_limit=None, immediate_retries=1)
    settle(e)
    assert_only_it_failed(e, ledger, attempts=2)


@on_servers
def test_a_thread_that_cannot_be_stopped_is_shown_runs_once_and_frees_its_mates(
    endpoint, ledger, monkeypatch
):
    def block(ctx):
        entered.append(ctx.message_id)
        gate.wait()

    gate, entered = threading.Event(), []
    monkeypatch.setattr(watchdog, "_LEAST_PATIENCE", 3)
    stuck = hanging(endpoint, ledger, block, 0.5)
    other = hanging(endpoint, ledger, block, 0.5, endpoint=stuck.endpoint)
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(stuck.batch, *(Note(text=text) for text in ["a", "bad", "c"]))
            [slow] = wait_until(
                lambda: read_status(other.runtime, duration(60), None, UTC).slow_handlers
            )
            assert [slow.message_id] == entered and "in block" in slow.stack
            wait_until(lambda: other.run() or len(other.sql(f"SELECT entry FROM {ledger}")) == 2)
            wait_until(lambda: other.run() or other.failed.list())
        finally:
            gate.set()
    assert len(entered) == 1
    assert_only_it_failed(other, ledger)
    assert read_status(other.runtime, duration(60), None, UTC).slow_handlers == []


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_status_names_a_transaction_that_stays_open(endpoint):
    e = endpoint()
    with e.engine.connect() as other:
        session = other.scalar(sa.text("SELECT pg_backend_pid() WHERE txid_current() > 0"))
        before = read_status(e.runtime, duration(60), None, UTC).notes
        e.now += duration(120)
        [note] = set(read_status(e.runtime, duration(60), None, UTC).notes) - set(before)
    assert f"session {session} has kept a transaction open" in note
