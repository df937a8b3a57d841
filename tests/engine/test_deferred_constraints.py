"""A step that breaks a deferred constraint raises, and nobody else in its batch notices."""

import sqlite3
from contextlib import suppress

import pytest
import sqlalchemy as sa

from celery_sagas import Message
from celery_sagas.store.dialects.sqlite_keys import broken_keys
from celery_sagas.store.dialects.syntax import may_write
from tests.support.servers import unique_name

with_deferring = pytest.mark.parametrize(
    "url", ["sqlite", "postgresql", "psycopg2", "pg8000"], indirect=True
)
on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
CHILD, PARENT = "INSERT INTO child VALUES ({})".format, "INSERT INTO parent VALUES ({})".format


class Steps(Message):
    key: str
    steps: list[list[str]]


class Plain(Message):
    statements: list[str]


@pytest.fixture
def shop(endpoint):
    """An endpoint with tables `parent` and `child`. `outcomes` has how each step went."""
    e, prefix = endpoint(immediate_retries=0, retry_delays=[]), unique_name()
    if e.engine.name == "sqlite":
        sa.event.listen(e.engine, "connect", lambda c, _: c.execute("PRAGMA foreign_keys = ON"))

    def named(statement):
        return statement.replace("parent", f"{prefix}_p").replace("child", f"{prefix}_c")

    def execute(ctx, statements: list[str]) -> None:
        for each in statements:
            ctx.session.execute(sa.text(named(each)))

    def note(ctx, key: str, outcomes: list[str]) -> None:
        e.outcomes[key] = outcomes

    @e.handler
    def plain(message: Plain, ctx):
        execute(ctx, message.statements)

    @e.workflow(key="key")
    async def stepping(flow, message: Steps):
        outcomes = []
        for statements in message.steps:
            outcomes.append("raised")
            with suppress(sa.exc.DBAPIError):
                await flow.step(execute, statements)
                outcomes[-1] = "done"
        await flow.step(note, message.key, outcomes)

    e.outcomes, e.ask = {}, lambda statement: e.sql(named(statement))
    e.ask("CREATE TABLE parent (id int PRIMARY KEY)")
    e.ask("CREATE TABLE child (id int REFERENCES parent DEFERRABLE INITIALLY DEFERRED)")
    e.ask(PARENT(1))
    return e


def children(e):
    return sorted(e.ask("SELECT id FROM child"))


@with_deferring
@pytest.mark.parametrize("breaking", [CHILD(9), "UPDATE child SET id = 9", "DELETE FROM parent"])
def test_the_step_raises_and_is_undone_alone(shop, breaking):
    shop.batch(
        Steps(key="a", steps=[[CHILD(1)]]),
        Steps(key="b", steps=[[PARENT(5), breaking], ["SELECT 1"], [CHILD(2), PARENT(2)]]),
        Steps(key="c", steps=[[breaking]]),
    )
    shop.run()
    assert shop.outcomes == {"a": ["done"], "b": ["raised", "done", "done"], "c": ["raised"]}
    assert (children(shop), shop.failed.list()) == ([1, 2], [])
    assert sorted(shop.ask("SELECT id FROM parent")) == [1, 2]


@with_deferring
def test_a_step_is_not_blamed_for_what_an_earlier_handler_broke(shop):
    shop.batch(
        Plain(statements=[CHILD(9)]),
        Steps(key="good", steps=[[CHILD(1)]]),
        Steps(key="bad", steps=[[CHILD(8)]]),
    )
    shop.run()
    assert (shop.outcomes, children(shop)) == ({"good": ["done"], "bad": ["raised"]}, [1])
    assert [each.type for each in shop.failed.list()] == ["Plain"]


@with_deferring
def test_a_later_handler_may_still_write_a_child_before_its_parent(shop):
    attempts = []
    shop.middleware(lambda message, ctx, call_next: (attempts.append(message), call_next()))
    shop.batch(
        Steps(key="a", steps=[[CHILD(1)], [CHILD(9)]]), Plain(statements=[CHILD(2), PARENT(2)])
    )
    shop.run()
    assert (children(shop), shop.failed.list(), len(attempts)) == ([1, 2], [], 2)


@with_deferring
def test_steps_that_only_read_are_not_checked(shop, monkeypatch):
    checks, dialect = [], shop.runtime.database.dialect
    monkeypatch.setattr(dialect, "deferred_violation", lambda sql: checks.append(sql))
    shop.run(Steps(key="a", steps=[[], ["SELECT count(*) FROM child WHERE id IN (1, 2)"]]))
    assert (shop.outcomes, checks) == ({"a": ["done", "done"]}, [])
    shop.run(Steps(key="b", steps=[[CHILD(1)], ["SELECT 1"]]))
    assert len(checks) == 1


@on_postgresql
def test_a_constraint_that_is_only_deferrable_stays_immediate(shop):
    shop.ask("CREATE TABLE child_once (id int UNIQUE DEFERRABLE INITIALLY IMMEDIATE)")
    twice = ["INSERT INTO child_once VALUES (1), (1)", "DELETE FROM child_once"]
    shop.run(Steps(key="a", steps=[[CHILD(1)], twice]))
    assert shop.outcomes == {"a": ["done", "raised"]}


@on_postgresql
def test_a_function_that_a_select_calls_is_checked_too(shop):
    shop.ask(f"CREATE FUNCTION child_add() RETURNS void LANGUAGE sql AS '{CHILD(9)}'")
    shop.run(Steps(key="a", steps=[["SELECT child_add() FROM parent"]]))
    assert shop.outcomes == {"a": ["raised"]}


def test_sqlite_reads_no_table_unless_this_transaction_has_broken_a_key():
    driver, statements = sqlite3.connect(":memory:", isolation_level=None), []
    driver.executescript(
        "CREATE TABLE parent (id int PRIMARY KEY);"
        "CREATE TABLE child (id int REFERENCES parent DEFERRABLE INITIALLY DEFERRED);"
        f"{CHILD(7)}; PRAGMA foreign_keys = ON; BEGIN; {CHILD(1)}; {PARENT(1)}"
    )
    driver.set_trace_callback(statements.append)
    assert broken_keys(driver) == []
    assert not any("foreign_key_check" in each for each in statements)
    driver.execute(CHILD(2))
    assert broken_keys(driver) == ["child to parent"]
    driver.close()


@pytest.mark.parametrize(
    ("statement", "writes"),
    [
        ('SELECT COUNT(*) AS "n" FROM "t" WHERE ("a" = %s AND "b" IN (%s))', False),
        ('ROLLBACK TO SAVEPOINT "s1"', False),
        ('SELECT "place_order"(1)', True),
        ("SELECT 1; DELETE FROM t", True),
        ("WITH gone AS (DELETE FROM t RETURNING id) SELECT * FROM gone", True),
        (b"SELECT 1", True),
    ],
)
def test_only_a_plain_read_is_taken_for_one(statement, writes):
    assert may_write(statement) is writes
