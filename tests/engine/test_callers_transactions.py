"""Signals and wake-ups follow the real commit of a caller's transaction, whatever its shape."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from celery_sagas import signals
from celery_sagas.timeouts.statements import TimeoutRows
from tests.engine.parts import Open, diary

pytestmark = pytest.mark.every_database


class Scene:
    def __init__(self, endpoint):
        self.e = endpoint(diary())
        self.e.run(Open(after=1000))
        [self.timeout] = self.e.timeouts.list()
        self.engine = sa.create_engine(self.e.engine.url)
        self.heard, self.e.publisher.wakes = [], 0
        signals.timeout_changed.connect(self.hear, sender=self.e.sagas)

    def hear(self, **_):
        self.heard.append(self.version())

    def version(self):
        return self.e.timeouts.get(self.timeout).version

    def trigger(self, session):
        self.e.timeouts.trigger(self.timeout, session=session)

    def told(self):
        """The versions that others could see when the signals came, and the wake-ups."""
        return self.heard, self.e.publisher.wakes


@pytest.fixture
def scene(endpoint):
    yield (made := Scene(endpoint))
    made.engine.dispose()


@pytest.mark.parametrize("mode", ["rollback_only", "create_savepoint"])
@pytest.mark.parametrize("commit", [True, False])
def test_a_session_on_a_connection_commits_when_the_connection_does(scene, ledger, mode, commit):
    with scene.engine.connect() as connection:
        connection.execute(sa.text(f"INSERT INTO {ledger} VALUES ('begun')"))
        with Session(bind=connection, join_transaction_mode=mode) as session:
            scene.trigger(session)
            session.commit()
        assert scene.told() == ([], 0)
        (connection.commit if commit else connection.rollback)()
    assert scene.told() == (([2], 1) if commit else ([], 0))


@pytest.mark.parametrize("kind", [Session, sa.Connection])
@pytest.mark.parametrize(("inner", "outer"), [(True, True), (True, False), (False, True)])
def test_a_savepoint_counts_only_if_it_and_its_transaction_commit(
    scene, ledger, kind, inner, outer
):
    with kind(scene.engine) as session:
        session.execute(sa.text(f"INSERT INTO {ledger} VALUES ('begun')"))
        savepoint = session.begin_nested()
        scene.trigger(session)
        (savepoint.commit if inner else savepoint.rollback)()
        assert scene.told() == ([], 0)
        (session.commit if outer else session.rollback)()
        session.execute(sa.text("SELECT 1"))
        session.commit()
    assert scene.told() == (([2], 1) if inner and outer else ([], 0))


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
@pytest.mark.parametrize("commit", [True, False])
def test_a_two_phase_session_counts_at_its_second_phase(scene, commit):
    with Session(scene.engine, twophase=True) as session:
        scene.trigger(session)
        session.prepare()
        assert scene.told() == ([], 0)
        (session.commit if commit else session.rollback)()
    assert scene.told() == (([2], 1) if commit else ([], 0))


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_commit_that_fails_tells_nobody(scene, ledger):
    scene.e.sql(f"CREATE TABLE {ledger}_d (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with Session(scene.engine) as session, pytest.raises(sa.exc.DBAPIError, match="duplicate"):
        session.execute(sa.text(f"INSERT INTO {ledger}_d VALUES (1), (1)"))
        scene.trigger(session)
        session.commit()
    assert scene.told() == ([], 0)


def test_a_change_through_an_autocommit_session_is_whole_or_not_made(scene, monkeypatch):
    def die(*_):
        raise OSError("between deleting the old row and adding the new")

    with Session(scene.engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        with monkeypatch.context() as patch, pytest.raises(OSError):
            patch.setattr(TimeoutRows, "add", die)
            scene.trigger(session)
        assert (scene.version(), scene.told()) == (1, ([], 0))
        scene.trigger(session)
        assert scene.told() == ([2], 1)
