"""The connection that a process keeps outside the pool of our own PostgreSQL engine."""

import gc
import multiprocessing

import pytest
import sqlalchemy as sa

from celery_sagas.testing.waiting import wait_until
from tests.store.rows import claim, ids, message

pytestmark = pytest.mark.parametrize("url", ["postgresql", "psycopg2"], indirect=True)


def backend(runtime):
    with runtime.database.connect() as connection:
        return connection.scalar(sa.text("SELECT pg_backend_pid()"))


def on_backend(url, column, pid):
    query = sa.text(f"SELECT {column} FROM pg_stat_activity WHERE pid = {pid}")
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.scalar(query)


def wait_for_end(url, pid):
    wait_until(lambda: on_backend(url, "pid", pid) is None, "the connection to end")


def test_it_is_reused_and_holds_no_transaction(runtime, url):
    first = backend(runtime)

    assert runtime.database.engine.pool.checkedout() == 1
    assert backend(runtime) == first
    assert on_backend(url, "state", first) == "idle"


def test_a_transaction_on_it_can_still_be_rolled_back(runtime):
    first = backend(runtime)

    with pytest.raises(KeyError), runtime.transaction() as store:
        store.messages.add([message("undone")])
        assert store.sql.execute(sa.text("SELECT pg_backend_pid()")).scalar() == first
        raise KeyError

    assert ids(runtime.transact(claim)) == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_neither_uses_nor_closes_its_parents(runtime):
    parents = backend(runtime)

    def in_child():
        assert backend(runtime) != parents
        runtime.database.close()
        gc.collect()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()

    assert child.exitcode == 0
    assert backend(runtime) == parents


def test_one_that_the_server_has_ended_is_replaced_before_a_write(runtime, url):
    first = backend(runtime)
    on_backend(url, "pg_terminate_backend(pid)", first)
    wait_for_end(url, first)

    with runtime.at_once() as store:
        store.messages.add([message("a")])

    assert ids(runtime.transact(claim)) == ["a"]


def test_close_ends_it_and_later_use_opens_another(runtime, url):
    first = backend(runtime)

    runtime.database.close()

    wait_for_end(url, first)
    assert backend(runtime) != first
