"""PostgreSQL keeps our statements only where that is safe, and handlers do not notice."""

from contextlib import ExitStack, closing, suppress

import psycopg
import pytest
import sqlalchemy as sa

from celery_sagas.store.dialects import plans
from celery_sagas.store.dialects.script import Script
from tests.engine.parts import Note, Open, diary
from tests.support.driven import Driven, migrated_database

SETTINGS = ("enable_seqscan", "enable_bitmapscan", "jit", "plan_cache_mode")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """With psycopg 3, whichever driver the server's URL names."""
    with migrated_database("psycopg", tmp_path_factory.mktemp("prepared")) as url:
        yield url


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr(plans.Plans, "_are_dropped", False)
    with ExitStack() as stack:

        def make(source, *code):
            driven = Driven(source, *code, immediate_retries=0, retry_delays=[])
            stack.callback(driven.engine.dispose)
            stack.enter_context(closing(driven.sagas))
            return driven

        yield make


def unprepared_engine(url):
    return sa.create_engine(url, connect_args={"prepare_threshold": None})


def converse(e, cls, notes=4):
    e.run(Open(after=60))
    for _ in range(notes):
        e.run(Note())
    assert (e.state(cls, "k").seen, e.failed.list()) == (["open"] + ["note"] * notes, [])


def ours(e):
    return e.sql("SELECT name FROM pg_prepared_statements WHERE from_sql")


@pytest.mark.parametrize("source", [str, unprepared_engine], ids=["our engine", "the app's"])
def test_a_direct_connection_prepares_each_statement_once(url, endpoint, source):
    converse(e := endpoint(source(url), cls := diary()), cls)
    before = ours(e)
    e.run(Note())
    assert len(before) >= 10 and sorted(ours(e)) == sorted(before)
    assert all(name.startswith("celery_sagas_") for name in before)


def test_nothing_is_prepared_if_the_server_is_not_the_one_that_greeted_the_driver(
    url, endpoint, monkeypatch
):
    monkeypatch.setattr(psycopg.ConnectionInfo, "backend_pid", 1)
    converse(e := endpoint(url, cls := diary()), cls)
    assert ours(e) == []


def test_nothing_is_prepared_where_psycopg_would_drop_it(url, endpoint):
    converse(e := endpoint(sa.create_engine(url), cls := diary()), cls)
    assert ours(e) == []


def test_handlers_have_the_connections_own_settings(url, endpoint):
    def look(saga, message, ctx):
        ctx.session.execute(sa.text("SET LOCAL plan_cache_mode = force_custom_plan"))
        ctx.find_timeouts()
        seen.add(tuple(ctx.session.scalar(sa.text(f"SHOW {name}")) for name in SETTINGS))

    seen, e = set(), endpoint(url, cls := diary(on_note=look))
    e.run(Open(key="first"), Open(key="second"))
    e.sql("SET enable_bitmapscan = off")
    e.sql("SET jit = on")
    converse(e, cls)
    assert ours(e) and seen == {("on", "off", "on", "force_custom_plan")}
    assert [e.sql(f"SHOW {name}")[0] for name in SETTINGS] == ["on", "off", "on", "auto"]


def test_a_send_survives_the_dropping_of_its_statement(url, endpoint):
    e = endpoint(url)
    e.send(Open(), Open(), Open())
    assert ours(e)
    e.sql("DEALLOCATE ALL")
    e.send(Open(), Open(), Open())
    assert (len(e.rows("messages")), ours(e)) == (6, [])


def test_a_handler_that_drops_the_statements_spends_no_attempt(url, endpoint):
    def drop(saga, message, ctx):
        if message.text == "drop":
            ctx.session.execute(sa.text("DEALLOCATE ALL"))

    converse(e := endpoint(url, cls := diary(on_note=drop)), cls)
    e.run(Note(text="drop"))
    e.advance(5)
    assert (e.state(cls, "k").seen.count("drop"), e.failed.list()) == (1, [])


def test_a_column_that_changes_type_under_a_worker_spends_no_attempt(url, endpoint):
    converse(e := endpoint(url, cls := diary()), cls)
    for table in ("messages", "sagas"):
        e.sql(f"ALTER TABLE celery_sagas_{table} ALTER saga_type TYPE varchar(300)")
    with suppress(sa.exc.DBAPIError):
        e.run(Note(text="after"))
    e.run(Note(text="later"))
    assert (e.state(cls, "k").seen[-2:], e.failed.list()) == (["after", "later"], [])
    assert ours(e)


def test_a_failed_script_leaves_nothing_prepared_and_does_not_spoil_the_next(url, endpoint):
    def send_and_fail():
        with pytest.raises(sa.exc.DataError), e.runtime.at_once() as store:
            store.messages.delete([1])
            store.sql.do(sa.text("SELECT 1 / 0"))

    e = endpoint(url, cls := diary())
    e.send(Open(key="first"))
    send_and_fail(), send_and_fail()
    assert ours(e) == []
    converse(e, cls)


@pytest.mark.parametrize(("seconds", "discards"), [(600, False), (0, True)])
def test_old_plans_are_made_again(url, endpoint, monkeypatch, seconds, discards):
    def note(script, driver, commits, lines, texts=None):
        sent.extend(texts or ())
        execute(script, driver, commits, lines, texts)

    sent, execute = [], Script._execute
    monkeypatch.setattr(Script, "_execute", note)
    monkeypatch.setattr(plans, "_PLAN_SECONDS", seconds)
    converse(endpoint(url, cls := diary()), cls)
    assert any(text.startswith("EXECUTE") for text in sent)
    assert ("DISCARD PLANS" in sent) == discards
