"""A handler that ends its batch's transaction harms only its own message."""

from contextlib import suppress

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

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


WAYS = {
    "driver commit": lambda session, _: session.connection().connection.commit(),
    "driver rollback": lambda session, _: session.connection().connection.rollback(),
    "transaction object": lambda session, _: session.get_transaction().rollback(),
    "another session": own_session,
    "COMMIT": run("COMMIT"),
    "ROLLBACK": run("ROLLBACK"),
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


@pytest.mark.parametrize("url", ["sqlite", "postgresql", "psycopg2", "mysql"], indirect=True)
@pytest.mark.parametrize("name", WAYS)
class TestEachWay:
    def test_the_handler_is_parked_and_the_others_commit_once(self, endpoint, ledger, name):
        e, seen, entries = batch_with(endpoint, ledger, WAYS[name])
        [entry] = e.failed.list()
        assert seen == entries == ["a", "b", "c"]
        assert b"bad" in entry.body and "transaction" in entry.error.splitlines()[0]

    def test_hiding_the_error_never_leaves_half_a_message(self, endpoint, ledger, name):
        e, seen, entries = batch_with(endpoint, ledger, hiding(WAYS[name]))
        assert sorted(seen) == entries
        assert sorted(seen + ["bad"] * len(e.failed.list())) == ["a", "b", "bad", "c"]


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
@pytest.mark.parametrize("statement", ["TRUNCATE {}", "CREATE TABLE {}_2 (n int)", "BEGIN"])
def test_a_statement_that_commits_by_itself_is_refused(endpoint, ledger, statement):
    e, seen, entries = batch_with(endpoint, ledger, run(statement.format(ledger)))
    assert seen == entries == ["a", "b", "c"]
    assert ["commits by itself" in each.error for each in e.failed.list()] == [True]
