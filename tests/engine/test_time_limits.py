"""A handler that hangs is reported, stopped at its deadline, and charged alone."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from celery_sagas.admin.operations.status import read_status
from celery_sagas.api.times import UTC, duration
from celery_sagas.worker import watchdog
from tests.engine.parts import Note
from tests.support import wait_until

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

    @e.handler(time_limit=time_limit)
    def write(message: Note, ctx):
        ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES (:text)"), {"text": message.text})
        if message.text == "bad":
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
