"""Batches on MySQL and MariaDB, by the server's own count of statements."""

import pytest
import sqlalchemy as sa

from celery_sagas import Message
from celery_sagas.store.dialects.mysql import MySql
from celery_sagas.testing import Harness
from tests.engine.parts import Open, diary
from tests.support.servers import unique_name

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
    engine = sa.create_engine(sa.make_url(url).set(database="mysql"), poolclass=sa.NullPool)
    # What MD5('mysql') gives, on servers that have it.
    used = "SELECT IS_USED_LOCK('celery_sagas.81c3b080dad537de7e10e0987a4bf52e') = connection_id()"
    with engine.connect() as connection, MySql.migrating(connection):
        assert connection.exec_driver_sql(used).scalar() == 1


def test_an_accounts_first_sign_in_works_with_the_servers_default_method(url, endpoint):
    """Without TLS, MySQL asks for RSA this once, for which PyMySQL needs its extra."""
    admin, name = endpoint(url), unique_name()
    [host] = admin.sql("SELECT substring_index(user(), '@', -1)")
    admin.sql(f"CREATE USER {name}@'{host}' IDENTIFIED BY 'p@ss'")
    try:
        admin.sql(f"GRANT ALL ON {admin.engine.url.database}.* TO {name}@'{host}'")
        theirs = admin.engine.url.set(username=name, password="p@ss")
        e = endpoint(theirs.render_as_string(hide_password=False))
        e.send(Open())
        assert len(e.rows("messages")) == 1
    finally:
        admin.sql(f"DROP USER {name}@'{host}'")


def test_a_connection_goes_back_to_the_application_with_its_own_settings(url, endpoint):
    e = endpoint(sa.create_engine(url, pool_size=1, max_overflow=0), diary())

    def settings():
        names = "'wait_timeout', 'innodb_lock_wait_timeout', 'xa_detach_on_prepare'"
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
