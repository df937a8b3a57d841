"""A handler that ends its batch's transaction harms only its own message."""

from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from celery_sagas.store.dialects.mysql import MySql
from tests.engine.parts import Note, Open, diary


def run(*statements):
    return lambda session, _: [session.execute(sa.text(each)) for each in statements]


def hiding(way):
    def hidden(session, table):
        with suppress(Exception):
            way(session, table)

    return hidden


def own_session(session, _):
    with Session(bind=session.connection()) as own:
        own.execute(sa.text("SELECT 1"))
        own.rollback()


def on_driver(*statements):
    def way(session, _):
        for each in statements:
            session.connection().connection.cursor().execute(each)

    return way


def then_write_and_commit(way):
    """Each part is tried, whatever became of the one before."""

    def all_three(session, table):
        write = run(f"INSERT INTO {table} VALUES ('after the end')")
        for part in (way, write, run("COMMIT"), WAYS["driver commit"]):
            hiding(part)(session, table)
        raise ValueError("declined")

    return all_three


WAYS = {
    "driver commit": lambda session, _: session.connection().connection.commit(),
    "driver rollback": lambda session, _: session.connection().connection.rollback(),
    "transaction object": lambda session, _: session.get_transaction().rollback(),
    "another session": own_session,
    "COMMIT": run("COMMIT"),
    "ROLLBACK": run("ROLLBACK"),
    "ROLLBACK AND CHAIN": run("/* undo */ rollback and chain"),
    "COMMIT, BEGIN": run("COMMIT", "BEGIN"),
    "ROLLBACK, BEGIN, unseen": on_driver("ROLLBACK", "BEGIN"),
}


def batch_with(endpoint, ledger, way):
    def write(saga, message, ctx):
        ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES (:text)"), {"text": message.text})
        if message.text == "bad":
            way(ctx.session, ledger)

    cls = diary(on_note=write)
    e = endpoint(cls, immediate_retries=0, retry_delays=[])
    e.run(Open())
    e.batch(*(Note(text=text) for text in ["a", "b", "bad", "c"]))
    e.advance(3)
    return e, e.state(cls, "k").seen[1:], sorted(e.sql(f"SELECT entry FROM {ledger}"))


@pytest.fixture(params=["its own seal", "no XA"])
def seal(request, url, monkeypatch):
    """MariaDB as it is, and as MySQL or a cluster would be."""
    if request.param == "no XA":
        monkeypatch.setattr(MySql, "_start_xa", lambda *_: False)


SEALS = [(url, "its own seal") for url in ("sqlite", "postgresql", "psycopg2", "mysql")]
SEALS += [("mysql", "no XA")]
on_mysql = pytest.mark.parametrize(("url", "seal"), SEALS[-2:], indirect=True)
without_xa = pytest.mark.parametrize(("url", "seal"), SEALS[-1:], indirect=True)
pytestmark = [pytest.mark.usefixtures("seal"), pytest.mark.every_database]


@pytest.mark.parametrize(("url", "seal"), SEALS, indirect=True)
@pytest.mark.parametrize("name", WAYS)
class TestEachWay:
    def test_nothing_that_a_failing_handler_writes_afterwards_is_kept(self, endpoint, ledger, name):
        e, seen, entries = batch_with(endpoint, ledger, then_write_and_commit(WAYS[name]))
        assert (seen, entries, len(e.failed.list())) == (["a", "b", "c"], ["a", "b", "c"], 1)

    def test_the_handler_is_parked_and_the_others_commit_once(self, endpoint, ledger, name):
        e, seen, entries = batch_with(endpoint, ledger, WAYS[name])
        [entry] = e.failed.list()
        assert seen == entries == ["a", "b", "c"]
        assert b"bad" in entry.body and "transaction" in entry.error.splitlines()[0]

    def test_hiding_the_error_never_leaves_half_a_message(self, endpoint, ledger, name):
        e, seen, entries = batch_with(endpoint, ledger, hiding(WAYS[name]))
        assert sorted(seen) == entries
        assert sorted(seen + ["bad"] * len(e.failed.list())) == ["a", "b", "bad", "c"]


@on_mysql
@pytest.mark.parametrize(
    "statement",
    [
        "TRUNCATE {}",
        "CREATE TABLE {}_2 (n int)",
        "BEGIN",
        "-- why\n  lock tables {} write",
        "/*!50000 TRUNCATE {} */",
        "ANALYZE TABLE {}",
        "SET @@session.autocommit = 1",
    ],
)
def test_a_statement_that_commits_by_itself_is_refused(endpoint, ledger, statement):
    e, seen, entries = batch_with(endpoint, ledger, run(statement.format(ledger)))
    assert seen == entries == ["a", "b", "c"]
    assert ["commits by itself" in each.error for each in e.failed.list()] == [True]


@pytest.mark.parametrize(("url", "seal"), SEALS, indirect=True)
def test_text_that_only_looks_like_an_ending_is_run(endpoint, ledger):
    def write(session, table):
        session.execute(sa.text(f"INSERT INTO {table} VALUES (:x)"), {"x": "\\'; ROLLBACK; \\"})
        run("/* ; COMMIT; */ SELECT 'it''s; ROLLBACK;' -- ; ROLLBACK")(session, table)
        run("SAVEPOINT mine", "ROLLBACK TO mine", "RELEASE SAVEPOINT mine")(session, table)

    e, _, entries = batch_with(endpoint, ledger, write)
    assert (entries, e.failed.list()) == (["\\'; ROLLBACK; \\", "a", "b", "bad", "c"], [])


@on_mysql
def test_a_procedure_may_be_called(endpoint, ledger):
    body = f"BEGIN INSERT INTO {ledger} VALUES ('called'); SELECT 1; END"
    endpoint().sql(f"CREATE PROCEDURE {ledger}_p() {body}")
    e, _, entries = batch_with(endpoint, ledger, run(f"CALL {ledger}_p()", "SELECT 2"))
    assert (entries, e.failed.list()) == (["a", "b", "bad", "c", "called"], [])


@without_xa
@pytest.mark.parametrize("then", ["returns", "raises", "writes"])
def test_a_procedure_that_commits_is_parked_at_once_and_commits_nobody_elses_writes(
    endpoint, ledger, then
):
    def call(session, table):
        calls.append(session.execute(sa.text(f"CALL {table}_p()")))
        if then == "writes":
            then_write_and_commit(run())(session, table)
        if then == "raises":
            raise ValueError("declined")

    calls = []
    endpoint().sql(f"CREATE PROCEDURE {ledger}_p() COMMIT")
    e, seen, entries = batch_with(endpoint, ledger, call)
    assert (seen, entries, len(calls)) == (["a", "b", "c"], ["a", "b", "bad", "c"], 1)
    assert ["ended its transaction" in each.error for each in e.failed.list()] == [True]


@without_xa
def test_nothing_runs_after_a_deadlock_that_a_handler_hides(endpoint, ledger):
    deadlock = hiding(run("SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213"))
    e, seen, entries = batch_with(endpoint, ledger, deadlock)
    assert seen == entries == ["a", "b", "c"]
    assert ["caught and ignored" in each.error for each in e.failed.list()] == [True]


@pytest.mark.parametrize(("url", "seal"), SEALS, indirect=True)
def test_an_ending_among_several_statements_in_one_text_keeps_nothing(endpoint, ledger):
    text = f"SELECT ';'; ROLLBACK; INSERT INTO {ledger} VALUES ('after the end'); COMMIT"
    e, seen, entries = batch_with(endpoint, ledger, run(text))
    assert (seen, entries, len(e.failed.list())) == (["a", "b", "c"], ["a", "b", "c"], 1)


@pytest.mark.parametrize(("url", "seal"), SEALS[1:3], indirect=True)
def test_resetting_the_settings_is_no_ending(endpoint, ledger):
    e, _, entries = batch_with(endpoint, ledger, run("RESET ALL", "SELECT 1"))
    assert (entries, e.failed.list()) == (["a", "b", "bad", "c"], [])


@pytest.mark.parametrize(("url", "seal"), SEALS, indirect=True)
def test_a_helper_that_uses_the_drivers_own_connection_keeps_nothing(endpoint, ledger):
    def helper(session, table):
        hiding(WAYS["driver rollback"])(session, table)
        on_driver(f"INSERT INTO {table} VALUES ('after the end')")(session, table)
        WAYS["driver commit"](session, table)

    e, _, entries = batch_with(endpoint, ledger, helper)
    # As the manual says, nothing can stand between psycopg2's connection and its server.
    kept = ["after the end"] * (e.engine.driver == "psycopg2")
    assert (entries, len(e.failed.list())) == (["a", *kept, "b", "c"], 1)
