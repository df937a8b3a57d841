"""SQLAlchemy's `schema_translate_map`, on the sagas' engine and on a caller's."""

import flask
import pytest
import sqlalchemy as sa
from celery import Celery
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.orm import Session

from celery_sagas import ConfigurationError, Sagas, SchemaError
from celery_sagas.admin.operations import Operations
from celery_sagas.store import schema
from celery_sagas.store.dialects.base import schema_of
from celery_sagas.store.tables import VERSION_TABLE, metadata
from celery_sagas.testing import Harness
from tests.engine.parts import Close, Note, Open, diary, fails
from tests.support.servers import unique_name


def translating(url, name):
    return sa.create_engine(url, execution_options={"schema_translate_map": {None: name}})


@pytest.fixture
def bare_url(url, new_database):
    """A database with no saga tables, so that a statement that is not translated fails."""
    parsed = sa.make_url(url)
    return parsed.set(database=sa.make_url(new_database(parsed.get_backend_name())).database)


@pytest.fixture
def moved(bare_url):
    """An empty schema, whose name must be quoted."""
    engine, name = sa.create_engine(bare_url, poolclass=sa.NullPool), f"{unique_name()} My-Sagas"
    with engine.begin() as connection:
        connection.execute(sa.schema.CreateSchema(name))
    yield name
    if engine.name != "postgresql":
        with engine.begin() as connection:
            connection.execute(sa.schema.DropSchema(name))


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_a_migration_in_that_schema_is_resumed(bare_url, moved, endpoint):
    """MySQL commits each change, so a migration may have made all but its last."""
    e = endpoint(translating(bare_url, moved))
    e.migrate()
    e.sql(f"UPDATE `{moved}`.{VERSION_TABLE} SET version_num = '0003'")
    e.migrate()
    assert set(sa.inspect(e.engine).get_table_names(moved)) == {*metadata.tables, VERSION_TABLE}


def test_an_endpoint_lives_in_the_schema_that_its_engine_names(bare_url, moved, endpoint):
    Diary = diary(on_note=fails(1))
    e = endpoint(translating(bare_url, moved), Diary, immediate_retries=0, retry_delays=())
    with pytest.raises(SchemaError, match="no saga tables"):
        schema.check(e.runtime.database)
    e.migrate()
    e.migrate()
    schema.check(e.runtime.database)

    e.send_many([Open(key=key, after=10) for key in "abc"], message_ids=list("abc"))
    e.schedule(e.app.signature("task"), delay=5, key="kept")
    e.run(Note(key="a"), Close(key="c"))
    e.failed.retry(*e.failed.list())
    e.timeouts.cancel(*e.timeouts.list(saga=Diary, key="b"))
    assert Operations(e.sagas).status().failed == 0
    e.advance(20)
    assert [e.state(Diary, key).seen for key in "ab"] == [["open", "note", "ring"], ["open"]]
    assert [row.type for row in e.publisher.published] == ["task"]

    e.send(Open())
    with e.runtime.transaction() as store:
        assert len(list(store.sql.lanes())) == 1
    e.advance(days=400)
    e.dispatcher.prune()
    assert e.rows("receipts") == []
    tables = sa.inspect(e.engine).get_table_names
    assert (tables(), set(tables(moved))) == ([], {*metadata.tables, VERSION_TABLE})
    assert sa.inspect(e.engine).default_schema_name != moved


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_backlog_in_that_schema_is_analysed(bare_url, moved, endpoint):
    e = endpoint(translating(bare_url, moved))
    e.migrate()
    e.send_many([Open()] * 5001)
    e.sql("SELECT pg_stat_force_next_flush()")
    e.runtime.transact(lambda store: store.sql.refresh_statistics())
    assert e.sql("SELECT reltuples FROM pg_class WHERE relname = 'celery_sagas_messages'")[0] > 0


@pytest.mark.parametrize("theirs", [None, "tenant"])
def test_a_callers_own_translation_does_not_move_the_tables(url, bare_url, moved, endpoint, theirs):
    for place, name in ((url, None), (bare_url, moved)):
        e, engine = endpoint(translating(place, name)), translating(place, theirs)
        e.migrate()
        with Session(engine) as session, session.begin():
            e.sagas.send(Open(), session=session)
            e.send_many([Open(), Open()], message_ids=["1", "2"], session=session)
            assert schema_of(session.connection()) == theirs
        engine.dispose()
        assert len(e.rows("messages")) == 3


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_harness_follows_its_sessions_translation(bare_url, moved):
    Diary, engine = diary(), sa.create_engine(bare_url, poolclass=sa.NullPool)
    with engine.connect().execution_options(schema_translate_map={None: moved}) as connection:
        for key in "ab":
            with Harness(Diary, session=connection) as harness:
                harness.send(Open(key=key))
                assert harness.state(Diary, key).seen == ["open"]
        assert sa.inspect(connection).get_table_names() == []


def test_newer_tables_are_refused_whatever_a_caller_translates(url, bare_url, moved, endpoint):
    endpoint(translating(bare_url, moved)).migrate()
    e, theirs = endpoint(translating(bare_url, moved)), translating(bare_url, "tenant")
    version = sa.table(VERSION_TABLE, sa.column("version_num"), schema=moved)
    with Session(theirs) as session, session.begin():
        session.execute(version.update().values(version_num="9999"))
        with pytest.raises(SchemaError, match="revision 9999"):
            e.sagas.send(Open(), session=session)
    theirs.dispose()


def test_a_schema_that_does_not_exist_is_named(url, endpoint):
    with pytest.raises(SchemaError, match=r'"sgas", but there is no such schema'):
        endpoint(translating(url, "sgas")).migrate()


def test_sqlite_keeps_the_tables_in_its_main_database(sqlite_url, endpoint):
    with pytest.raises(ConfigurationError, match=r'"other".*main database'):
        endpoint(translating(sqlite_url, "other"))


@pytest.mark.parametrize("url", ["postgresql", "pg8000"], indirect=True)
@pytest.mark.parametrize("whose", ["the app's", "ours"])
def test_flasks_session_translates_in_a_handler_as_it_does_in_a_view(bare_url, moved, whose):
    theirs, ours = (moved, None) if whose == "the app's" else (None, moved)
    web, db = flask.Flask("notes"), SQLAlchemy()
    web.config["SQLALCHEMY_DATABASE_URI"] = bare_url
    options = {"execution_options": {"schema_translate_map": {None: theirs}}}
    web.config["SQLALCHEMY_ENGINE_OPTIONS"] = options
    web.extensions["celery"] = Celery("notes", broker="memory://", set_as_current=False)
    web.extensions["celery"].conf.update(task_always_eager=True, task_eager_propagates=True)
    notes = db.Table("notes", sa.Column("text", sa.Text))
    db.init_app(web)
    sagas, Diary = Sagas(web, engine=translating(bare_url, ours)), diary()

    @sagas.handler
    def note(message: Note, ctx):
        db.session.execute(notes.insert().values(text=f"{sagas.state(Diary, 'k')}"))

    with web.app_context():
        db.create_all()
        sagas.migrate()
        sagas.send(Note())
        assert db.session.scalars(sa.select(notes)).all() == ["None"]
