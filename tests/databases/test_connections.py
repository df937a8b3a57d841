"""Connections that die while they are idle, or in a handler."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from celery_sagas.store import liveness
from celery_sagas.store.faults import fault_of
from celery_sagas.testing.waiting import wait_until
from chaos.proxy import Proxy
from tests.engine.parts import Note, Open, diary

USES = {
    "send": lambda e: e.send(Open()),
    "send with an id": lambda e: e.send(Open(), message_id="1"),
    "state": lambda e: e.state(diary(), "k") or e.send(Open()),
}


def end_sessions(url):
    """End every session on the database, as a server that restarts does."""
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    find = "SELECT id FROM information_schema.processlist WHERE db = database()"
    find, end = f"{find} AND id <> connection_id()", "KILL {}"
    if engine.name == "postgresql":
        find = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
        find += " AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
        end = "SELECT pg_terminate_backend({})"
    with engine.connect() as connection:
        for session in connection.exec_driver_sql(find).scalars().all():
            connection.exec_driver_sql(end.format(session))
        wait_until(lambda: not connection.exec_driver_sql(find).all(), "the sessions to end")


def fill_pool(engine):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(engine.connect())


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("source", [str, sa.create_engine], ids=["our engine", "the app's"])
def test_the_first_call_after_a_restart_works_and_stores_once(url, endpoint, source, use):
    e = endpoint(source(url))
    fill_pool(e.engine)
    end_sessions(url)
    USES[use](e)
    assert len(e.rows("messages")) == 1


def test_a_reset_that_the_driver_lets_through_gives_up_the_whole_pool(url, endpoint):
    def reset(*_):
        raise ConnectionResetError

    e = endpoint(url)
    fill_pool(e.engine)
    end_sessions(url)
    sa.event.listen(e.engine, "before_cursor_execute", reset, once=True)
    with liveness.connect(e.engine) as connection:
        assert connection.scalar(sa.text("SELECT 2")) == 2


def test_a_connection_that_died_in_silence_is_found_once_it_has_been_idle(
    url, endpoint, monkeypatch
):
    e = endpoint(url)
    e.send(Open())
    end_sessions(url)
    monkeypatch.setattr(liveness, "_has_spoken", lambda _: False)
    monkeypatch.setattr(liveness, "_TRUSTED_SECONDS", 0)
    e.send(Open())
    assert len(e.rows("messages")) == 2


def test_a_connection_in_steady_use_is_not_tested(url, endpoint, monkeypatch):
    monkeypatch.setattr(liveness, "_TRUSTED_SECONDS", 600)
    e, statements = endpoint(url), []
    sa.event.listen(e.engine, "before_cursor_execute", lambda *all_: statements.append(all_[2]))
    e.send(Open(), Open(), Open())
    e.sql("SELECT 2")
    assert [each for each in statements if each in ("SELECT 1", "SELECT 2")] == ["SELECT 2"]


def test_a_server_that_is_down_is_an_outage_and_is_used_again_when_it_is_back(url, endpoint):
    real = sa.make_url(url)
    server = SimpleNamespace(port=real.port, url=lambda port: real.set(port=port))
    with Proxy(server) as proxy:
        e = endpoint(proxy.url.render_as_string(hide_password=False))
        e.send(Open())
        with proxy.down(), pytest.raises(Exception) as raised:
            e.send(Open())
        assert fault_of(raised.value) == "outage"
        e.send(Open())
        assert len(e.rows("messages")) == 2


def test_the_tests_account_is_no_administrator(url, endpoint):
    e = endpoint(url)
    secrets = "pg_authid" if e.engine.name == "postgresql" else "mysql.user"
    with pytest.raises(sa.exc.DBAPIError, match="denied"):
        e.sql(f"SELECT count(*) FROM {secrets}")


def test_hanging_up_spares_a_socket_that_has_taken_a_closed_connections_number():
    (ours, server), (theirs, peer) = socket.socketpair(), socket.socketpair()
    with ours, server, theirs, peer:
        hang_up = liveness.breaker(ours)
        hang_up()
        assert server.recv(1) == b""
        os.dup2(theirs.fileno(), ours.fileno())
        hang_up()
        theirs.send(b"x")
        assert peer.recv(1) == b"x"


def in_a_session(e):
    with Session(e.engine) as session, session.begin():
        e.send(Open(), session=session)


@pytest.mark.parametrize(
    "use",
    [USES["send"], USES["send with an id"], in_a_session, lambda e: e.sagas._parts.loop.step()],
    ids=["send", "send with an id", "send in a session", "a worker's claim"],
)
@pytest.mark.parametrize("source", [str, sa.create_engine], ids=["our engine", "the app's"])
def test_one_refused_write_replaces_every_read_only_connection(url, endpoint, source, use):
    def as_on_a_standby(driver, _):
        whose = "CHARACTERISTICS AS" if e.engine.name == "postgresql" else ""
        driver.cursor().execute(f"SET SESSION {whose} TRANSACTION READ ONLY")
        driver.commit()

    e = endpoint(source(url), diary())
    sa.event.listen(e.engine, "connect", as_on_a_standby)
    fill_pool(e.engine)
    sa.event.remove(e.engine, "connect", as_on_a_standby)
    with pytest.raises(sa.exc.DBAPIError) as raised:
        use(e)
    assert fault_of(raised.value) == "outage"
    e.run(Open(key="after"), *[Note(key="after")] * 4)
    assert len(e.state(diary(), "after").seen) == 5


def test_a_connection_lost_in_a_handler_spends_no_attempt(url, endpoint):
    def cut_once(saga, message, ctx):
        if not cuts:
            cuts.append(end_sessions(url))
            ctx.session.execute(sa.text("SELECT 1"))

    cuts, Diary = [], diary(on_note=cut_once)
    e = endpoint(url, Diary, immediate_retries=0, retry_delays=())
    e.run(Open())
    e.send(Note())
    e.sagas._parts.loop.work()
    e.advance(600)
    assert (len(cuts), e.state(Diary, "k").seen, e.failed.list()) == (1, ["open", "note"], [])


def test_a_connection_that_is_reset_as_pg8000_opens_it_is_an_outage_and_another_reset_is_not():
    def reset():
        with listener.accept()[0] as peer:
            # Closing with unread data resets the connection.
            peer.recv(1, socket.MSG_PEEK)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as server:
        server.submit(reset)
        url = f"postgresql+pg8000://nobody@127.0.0.1:{listener.getsockname()[1]}/nothing"
        with pytest.raises(Exception, match=r"reset|network error") as from_the_driver:
            sa.create_engine(url).connect()
        server.submit(reset)
        with socket.create_connection(listener.getsockname()) as other:
            other.send(b"hello")
            with pytest.raises(ConnectionResetError) as from_a_handler:
                other.recv(1)

    assert (fault_of(from_the_driver.value), fault_of(from_a_handler.value)) == ("outage", None)
