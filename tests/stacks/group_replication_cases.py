"""Two members of a MySQL group both take writes, so a commit can lose to the other's."""

import uuid
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from chaos.server import HOST, free_port
from tests.engine.parts import Open, diary
from tests.stacks.databases import MySQL
from tests.stacks.failover_cases import sql
from tests.support import wait_until
from tests.support.driven import Driven
from tests.support.servers import fresh_database, ordinary_account, variable


def member(number, group, addresses):
    options = {
        "group-name": group,
        "local-address": addresses[number],
        "group-seeds": ",".join(addresses),
        "ip-allowlist": HOST,
        "start-on-boot": "OFF",
        "single-primary-mode": "OFF",
        "recovery-get-public-key": "ON",
    }
    return MySQL(
        "8.4",
        *("--gtid-mode=ON", "--enforce-gtid-consistency=ON", f"--server-id={number + 1}"),
        *("--plugin-load-add=group_replication.so", f"--report-host={HOST}"),
        *(f"--group-replication-{name}={value}" for name, value in options.items()),
    )


@pytest.fixture
def members():
    group, addresses = uuid.uuid4(), [f"{HOST}:{free_port()}" for _ in range(2)]
    start = "START GROUP_REPLICATION USER = 'sagas', PASSWORD = 'for-tests'"
    online = (
        "SELECT 1 FROM performance_schema.replication_group_members WHERE member_state = 'ONLINE'"
    )
    with ExitStack() as stack:
        first, second = (stack.enter_context(member(n, group, addresses)) for n in range(2))
        sql(first, "SET GLOBAL group_replication_bootstrap_group = ON", start)
        sql(second, "RESET BINARY LOGS AND GTIDS", start)
        wait_until(lambda: len(sql(second, online)) == 2, "the second member to join")
        yield first, second


def catch_up(server, source):
    [(done,)] = sql(source, "SELECT @@gtid_executed")
    assert sql(server, f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{done}', 60)") == [(0,)]


@pytest.mark.parametrize("when", ["at its commit", "in the handler"])
def test_a_handler_that_loses_to_another_member_spends_no_retry(members, when, monkeypatch):
    """The loser finds out as it commits, unless the winner's write has already been applied."""

    def add_one(saga, message, ctx):
        ctx.session.execute(sa.text("UPDATE stock SET amount = amount + 1"))
        runs.append(1)
        if len(runs) > 1:
            return
        if when == "at its commit":
            # The applier takes the group's transactions in order, so this one holds up the next.
            blocker.exec_driver_sql("LOCK TABLES gate WRITE")
            sql(second, f"INSERT INTO {name}.gate VALUES (1)")
        sql(second, f"UPDATE {name}.stock SET amount = amount + 10")
        if when == "in the handler":
            catch_up(first, second)

    def note_error(context):
        errors.append(context.original_exception.args[0])
        blocker.exec_driver_sql("UNLOCK TABLES")
        catch_up(first, second)

    (first, second), runs, errors = members, [], []
    monkeypatch.setenv(variable("mysql"), first.url())
    with ordinary_account("mysql") as account, fresh_database("mysql", account=account) as url:
        name = sa.make_url(url).database
        e = Driven(url, cls := diary(add_one), immediate_retries=0, retry_delays=[])
        e.migrate()
        e.sql("CREATE TABLE stock (id int PRIMARY KEY, amount int)")
        e.sql("CREATE TABLE gate (id int PRIMARY KEY)")
        e.sql("INSERT INTO stock VALUES (1, 0)")
        catch_up(second, first)
        sa.event.listen(e.engine, "handle_error", note_error)
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as blocker:
            e.run(Open())
            e.advance(60)

        assert errors[0] == {"at its commit": 3101, "in the handler": 1213}[when]
        assert (len(runs), e.failed.list(), e.state(cls, "k").seen) == (2, [], ["open"])
        assert e.sql("SELECT amount FROM stock") == [11]
        e.sagas.close()
