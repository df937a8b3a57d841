"""A harness on the transaction of a test's SQLAlchemy session."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from celery_sagas import Context, InvalidArgument, SchemaError
from celery_sagas.testing import Harness
from tests.testing.shop import DAY, Expired, Subscribed, Trial

pytestmark = pytest.mark.every_database


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    name: Mapped[str] = mapped_column(sa.String(20), primary_key=True)
    active: Mapped[bool] = mapped_column(default=True)


def deactivate(message: Expired, ctx: Context) -> None:
    ctx.session.connection()
    ctx.session.get(User, message.user).active = False
    ctx.session.flush()
    if message.user == "bad":
        raise OSError


def sign_up(sagas, session, name):
    user = User(name=name)
    session.add(user)
    sagas.send(Subscribed(user=name), session=session)
    return user


@pytest.fixture
def engine(database_url):
    engine = sa.create_engine(database_url)
    Base.metadata.create_all(engine)
    if engine.dialect.name in ("mysql", "mariadb"):
        with Session(engine) as session, pytest.raises(SchemaError, match="migrate"):
            Harness(Trial, session=session)
        Harness(database=engine).close()
    yield engine
    engine.dispose()


def test_all_happens_inside_the_tests_transaction(sagas, engine):
    with (
        engine.connect() as connection,
        connection.begin() as outer,
        Session(connection, join_transaction_mode="create_savepoint") as session,
    ):
        with Harness(sagas, deactivate, session=session, raise_errors=False) as harness:
            sign_up(sagas, session, "undone")
            session.rollback()
            good, bad = sign_up(sagas, session, "good"), sign_up(sagas, session, "bad")
            assert harness.state(Trial, "good") is None
            session.commit()
            assert good.active and harness.state(Trial, "good")

            harness.advance(30 * DAY)

            assert (good.active, bad.active) == (False, True)
            assert [each.user for each in harness.messages(Expired)] == ["good", "bad"]
            assert [entry.type for entry in harness.failed] == ["Expired"]
        session.close()
        outer.rollback()
    with Session(engine) as session, Harness(sagas, session=session) as harness:
        assert session.scalars(sa.select(User)).all() == []
        assert harness.failed == []


def test_a_session_that_never_commits_leaves_nothing(sagas, engine):
    for _ in range(2):
        with Session(engine) as session, Harness(sagas, deactivate, session=session) as harness:
            user = sign_up(sagas, session, "u")
            harness.run()
            assert len(harness.timeouts) == 3

            harness.advance(20 * DAY)

            assert not user.active
            session.rollback()


@pytest.mark.parametrize("begin", [lambda e: e.begin(), lambda e: sa.orm.sessionmaker(e).begin()])
def test_the_in_memory_database_takes_the_tests_own_tables(sagas, saga_harness, begin):
    harness = saga_harness(sagas, deactivate)
    Base.metadata.create_all(harness.engine)
    with begin(harness.engine) as transaction:
        transaction.execute(sa.insert(User).values(name="u"))
        sagas.send(Subscribed(user="u"), session=transaction)

    harness.advance(20 * DAY)

    with Session(harness.engine) as session:
        assert not session.get(User, "u").active


def test_a_session_that_the_harness_was_not_given_is_refused(sagas, saga_harness):
    saga_harness(sagas)

    with (
        Session(sa.create_engine("sqlite://")) as session,
        pytest.raises(InvalidArgument, match="session=session"),
    ):
        sagas.send(Subscribed(user="u"), session=session)
