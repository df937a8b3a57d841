"""What PostgreSQL is spared: a seal that nobody needs, and round trips for BEGIN and COMMIT."""

from contextlib import suppress

import flask
import pytest
import sqlalchemy as sa
from flask_sqlalchemy import SQLAlchemy

from benchmarks.proxy import CountingProxy
from celery_sagas import Context, Message
from celery_sagas.contrib.flask import _scope
from tests.store.rows import claim, ids, message
from tests.support.driven import Driven
from tests.support.servers import unique_name

pytestmark = pytest.mark.parametrize("url", ["postgresql"], indirect=True)


class Job(Message):
    name: str


@pytest.fixture
def endpoint(url):
    """`endpoint(name=work)` gives `work` the context of each Job of that name."""
    made = []

    def new(through=url, **works):
        def do(message: Job, ctx: Context) -> None:
            works.get(message.name, id)(ctx)

        made.append(Driven(through, do, immediate_retries=0, retry_delays=[]))
        return made[-1]

    yield new
    for each in made:
        each.close()


@pytest.fixture
def table(runtime):
    name = unique_name()
    with runtime.database.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {name} (entry text)")
    return name


def jobs(*names):
    return [Job(name=name) for name in names]


def test_a_batch_is_sealed_once_and_only_if_a_handler_takes_a_session(url, endpoint):
    proxy = CountingProxy(url)
    e = endpoint(proxy.url, query=lambda ctx: ctx.session.execute(sa.text("SELECT 1")))

    def seal_of(*names):
        proxy.trips.clear()
        e.batch(*jobs(*names))
        sent = [each for trip in proxy.trips for each in trip.statements]
        assert e.rows("messages") == []
        return [each.split()[0] for each in sent if "celery_sagas_seal" in each]

    assert seal_of("plain", "plain") == []
    assert seal_of("plain", "query", "query") == ["DECLARE", "CLOSE"]


ENDINGS = {
    "session commit": lambda session: session.commit(),
    "session rollback": lambda session: session.rollback(),
    "COMMIT": lambda session: session.execute(sa.text("COMMIT")),
    "ROLLBACK": lambda session: session.execute(sa.text("ROLLBACK")),
    "driver commit": lambda session: session.connection().connection.commit(),
    "driver rollback": lambda session: session.connection().connection.rollback(),
    "driver COMMIT": lambda session: session.connection().connection.cursor().execute("COMMIT"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("place", ["alone", "second in its batch", "Flask-SQLAlchemy"])
def test_a_handler_that_takes_a_session_cannot_end_the_transaction(
    url, endpoint, table, place, ending
):
    db = SQLAlchemy() if place == "Flask-SQLAlchemy" else None

    def write(ctx, entry):
        session = db.session() if db else ctx.session
        session.execute(sa.text(f"INSERT INTO {table} VALUES ('{entry}')"))
        return session

    e = endpoint(
        bad=lambda ctx: ENDINGS[ending](write(ctx, "bad")), good=lambda ctx: write(ctx, "good")
    )
    if db:
        web = flask.Flask(__name__)
        web.config.update(
            SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS={"poolclass": sa.NullPool}
        )
        db.init_app(web)
        _scope(e.sagas, web)

    e.batch(*(jobs("bad") if place == "alone" else jobs("plain", "bad", "good")))
    e.advance(3)

    assert e.sql(f"SELECT entry FROM {table}") == ([] if place == "alone" else ["good"])
    [failed] = e.failed.list()
    assert b'"bad"' in failed.body and "transaction" in failed.error
    assert len(e.rows("messages")) == 1


def test_begin_and_commit_travel_with_a_transactions_statements(url, endpoint):
    if sa.make_url(url).get_driver_name() != "psycopg":
        pytest.skip("Other drivers send BEGIN and COMMIT themselves.")
    proxy = CountingProxy(url)
    runtime = endpoint(proxy.url).runtime
    runtime.transact(claim)
    proxy.trips.clear()

    runtime.transact(lambda store: store.messages.add([message("a")]))

    [trip] = proxy.trips
    assert [each.split()[0] for each in trip.statements] == ["BEGIN", "INSERT", "COMMIT"]


def test_a_commit_that_fails_in_a_script_is_an_error(runtime, table):
    with runtime.database.begin() as connection:
        connection.exec_driver_sql(f"ALTER TABLE {table} ADD UNIQUE (entry) INITIALLY DEFERRED")

    with pytest.raises(sa.exc.IntegrityError), runtime.transaction() as store:
        store.sql.execute(sa.text(f"INSERT INTO {table} VALUES ('twice'), ('twice')"))
        store.messages.add([message("lost")])

    runtime.transact(lambda store: store.messages.add([message("next")]))
    assert ids(runtime.transact(claim)) == ["next"]


def test_a_listener_for_the_commit_is_still_inside_the_transaction(runtime):
    def refuse(_):
        raise KeyError

    with suppress(KeyError), runtime.transaction() as store:
        sa.event.listen(store.sql.connection, "commit", refuse)
        store.messages.add([message("refused")])

    assert ids(runtime.transact(claim)) == []
