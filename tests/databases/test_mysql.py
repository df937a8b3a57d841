"""Batches on MySQL and MariaDB, by the server's own count of statements."""

import pytest
import sqlalchemy as sa

from celery_sagas import Message
from celery_sagas.store.dialects.mysql import MySql
from celery_sagas.store.faults import fault_of, is_read_only
from celery_sagas.testing import Harness
from tests.engine.parts import Open, diary
from tests.support.servers import ordinary_account, server_url

pytestmark = pytest.mark.parametrize("url", ["mysql"], indirect=True)


def inserts_of(e, work):
    def count():
        assert e.engine.pool.checkedin() <= 1, "A second connection's would not be counted."
        with e.engine.connect() as connection:
            return int(connection.exec_driver_sql("SHOW STATUS LIKE 'Com_insert'").one()[1])

    before = count()
    work()
    return count() - before


def test_a_batch_of_fifty_sagas_takes_as_many_inserts_as_one_of_two(url, endpoint):
    e = endpoint(url, diary())

    def inserts(count):
        e.sagas._parts.loop.pace.seconds_each = 0.0
        e.send_many([Open(key=f"{count}-{n}", after=1000) for n in range(count)])
        return inserts_of(e, e.sagas._parts.loop.step)

    assert inserts(50) == inserts(2) > 0
    assert len(e.rows("timeouts")) == 52


def test_a_batch_that_is_larger_than_a_packet_is_split(url, endpoint):
    class Large(Message):
        n: int
        text: str

    e = endpoint(url)
    [packet] = e.sql("SELECT @@max_allowed_packet")
    messages = [Large(n=n, text="'" * 900_000) for n in range(packet // 1_800_000 + 2)]
    e.send_many([Open(), Open(), *messages, Open()])
    stored = [row.body for row in sorted(e.rows("messages"), key=lambda row: row.seq)]
    assert stored[2:-1] == [each.model_dump_json().encode() for each in messages]
    assert len(stored) == len(messages) + 3


def test_the_migration_lock_has_the_name_that_the_release_gives_it(url):
    engine = sa.create_engine(
        sa.make_url(server_url("mysql")).set(database="mysql"), poolclass=sa.NullPool
    )
    # What MD5('mysql') gives, on servers that have it.
    used = "SELECT IS_USED_LOCK('celery_sagas.81c3b080dad537de7e10e0987a4bf52e') = connection_id()"
    with engine.connect() as connection, MySql.migrating(connection):
        assert connection.exec_driver_sql(used).scalar() == 1


def test_an_accounts_first_sign_in_works_with_the_servers_default_method(url, endpoint):
    """Without TLS, MySQL asks for RSA this once, for which PyMySQL needs its extra."""
    with ordinary_account("mysql") as account:
        e = endpoint(account.set(database=sa.make_url(url).database).render_as_string(False))
        e.send(Open())
        assert len(e.rows("messages")) == 1


def test_a_connection_goes_back_to_the_application_with_its_own_settings(url, endpoint):
    e = endpoint(sa.create_engine(url, pool_size=1, max_overflow=0), diary())

    def settings():
        names = "'wait_timeout', 'innodb_lock_wait_timeout'"
        with e.engine.connect() as connection:
            return connection.exec_driver_sql(
                f"SHOW VARIABLES WHERE variable_name IN ({names})"
            ).all()

    before = settings()
    e.run(Open(after=10))
    e.advance(20)
    assert e.state(diary(), "k").seen == ["open", "ring"]
    assert settings() == before


def test_a_harness_runs_in_a_transaction_that_has_written(url):
    Diary = diary()
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        connection.exec_driver_sql("UPDATE celery_sagas_version SET version_num = version_num")
        with Harness(Diary, session=connection) as harness:
            harness.send(Open())
            assert harness.state(Diary, "k").seen == ["open"]


def test_a_handler_may_use_a_temporary_table(url, endpoint):
    def on_open(saga, message, ctx):
        ctx.session.execute(sa.text("CREATE TEMPORARY TABLE scratch SELECT 'from scratch' AS text"))
        saga.seen += ctx.session.scalars(sa.text("SELECT text FROM scratch"))
        ctx.session.execute(sa.text("DROP TEMPORARY TABLE scratch"))

    Diary = diary(on_open=on_open)
    e = endpoint(url, Diary)
    e.run(Open())
    assert e.state(Diary, "k").seen == ["open", "from scratch"]


def test_no_user_variable_is_set_and_mysql_is_sent_no_xa(url, endpoint):
    """The first pins a proxy's connection, and the second upsets a replica that has filters."""
    e, statements = endpoint(url, diary()), []
    sa.event.listen(e.engine, "before_cursor_execute", lambda *all_: statements.append(all_[2]))
    e.run(Open(after=10))
    assert [each for each in statements if each.startswith("SET") and "@" in each] == []
    assert any(each.startswith("XA") for each in statements) == e.engine.dialect.is_mariadb


@pytest.mark.parametrize(
    ("number", "fault"), [(3101, "conflict"), *((n, "outage") for n in (1290, 1792, 1836, 1874))]
)
def test_the_errors_of_a_cluster_are_not_a_messages_fault(url, endpoint, number, fault):
    with pytest.raises(sa.exc.DBAPIError) as raised:
        endpoint(url).sql(f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {number}")
    assert (fault_of(raised.value), is_read_only(raised.value)) == (fault, fault == "outage")
