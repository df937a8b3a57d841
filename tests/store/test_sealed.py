"""``sql.sealed``: nothing inside the block can commit a part of the transaction."""

from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from celery_sagas.store.faults import causes
from tests.store.rows import claim, ids, message, on_postgresql


@contextmanager
def sealed(runtime):
    """As a batch has it, with one row written."""
    with runtime.transaction() as store, store.sql.bounded(1, 60), store.sql.sealed(nested=False):
        store.messages.add([message("inside")])
        store.sql.flush()
        assert store.sql.state() == "open"
        yield store


def committed(runtime):
    return ids(runtime.transact(claim))


def refused(runtime, error):
    return any(map(runtime.database.dialect.is_refusal, causes(error)))


def test_a_sealed_transaction_commits_at_its_end_without_its_undone_savepoints(runtime):
    with sealed(runtime) as store:
        with store.sql.connection.begin_nested() as savepoint:
            store.messages.add([message("undone")])
            store.sql.flush()
            savepoint.rollback()
        assert store.sql.state() == "open"
        store.messages.add([message("last")])
    assert committed(runtime) == ["inside", "last"]


def test_an_error_rolls_it_back_and_leaves_the_connection_fit_for_the_next(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, sealed(runtime) as store:
        driver = store.sql.driver
        store.sql.execute(sa.text("SELECT nothing FROM nowhere"))
    assert not refused(runtime, raised.value)
    with sealed(runtime) as store:
        assert store.sql.driver is driver
    assert committed(runtime) == ["inside"]


@pytest.mark.parametrize("how", ["statement", "driver"])
def test_a_commit_from_inside_is_refused_and_commits_nothing(runtime, how):
    errors = sa.exc.DBAPIError, runtime.database.engine.dialect.loaded_dbapi.Error
    with pytest.raises(errors) as raised, sealed(runtime) as store:
        store.sql.driver.commit() if how == "driver" else store.sql.execute(sa.text("COMMIT"))
    assert refused(runtime, raised.value)
    assert committed(runtime) == []


def test_what_follows_a_rollback_from_inside_is_not_committed(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, sealed(runtime) as store:
        store.sql.execute(sa.text("ROLLBACK"))
        store.messages.add([message("after")])
    assert refused(runtime, raised.value)
    assert committed(runtime) == []


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_a_statement_that_commits_by_itself_is_refused(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, sealed(runtime) as store:
        store.sql.execute(sa.text("TRUNCATE celery_sagas_workers"))
    assert refused(runtime, raised.value)
    assert committed(runtime) == []


@on_postgresql
def test_the_state_shows_a_swallowed_error_and_a_rollback(runtime):
    states = []
    with pytest.raises(KeyError), sealed(runtime) as store:
        with pytest.raises(sa.exc.DBAPIError):
            store.sql.execute(sa.text("SELECT 1 / 0"))
        states.append(store.sql.state())
        store.sql.driver.rollback()
        states.append(store.sql.state())
        raise KeyError
    assert states == ["failed", "ended"]


def test_a_nested_seal_leaves_the_commit_to_the_outer_transaction(runtime):
    with pytest.raises(KeyError), runtime.transaction() as store:
        for name in "ab":
            with store.sql.connection.begin_nested(), store.sql.sealed(nested=True):
                store.messages.add([message(name)])
        assert ids(claim(store)) == ["a", "b"]
        raise KeyError
    assert committed(runtime) == []
