from types import SimpleNamespace

import flask
import pytest
import sqlalchemy as sa
from celery import Celery, Task
from flask_sqlalchemy import SQLAlchemy

from celery_sagas import Context, InvalidArgument, Message, Sagas
from celery_sagas.testing import Harness

db = SQLAlchemy()


class Note(db.Model):
    text = sa.Column(sa.String(100), primary_key=True)


class Audit(db.Model):
    __bind_key__ = "audit"
    text = sa.Column(sa.String(100), primary_key=True)


class Jot(Message):
    text: str
    then: str = ""


def make_celery(web):
    class InContext(Task):
        def __call__(self, *args, **kwargs):
            with web.app_context():
                return self.run(*args, **kwargs)

    app = Celery("notes", broker="memory://", task_cls=InContext, set_as_current=False)
    app.conf.update(sagas_immediate_retries=0, sagas_retry_delays=(), **web.config["CELERY"])
    return app


def flask_last(sagas, web):
    web.extensions["celery"] = make_celery(web)
    sagas.init_app(web)


def flask_first(sagas, web):
    sagas.init_app(web)
    web.extensions["celery"] = make_celery(web)


def celery_alone(sagas, web):
    sagas.init_app(make_celery(web))


def both(sagas, web):
    sagas.init_app(make_celery(web))
    sagas.init_app(web)


@pytest.fixture
def factory(new_database):
    sagas, seen, apps = Sagas(), [], []

    @sagas.handler
    def jot(message: Jot, ctx: Context) -> None:
        seen.append((flask.current_app.name, dict(vars(flask.g)), ctx.session is db.session()))
        flask.g.text = message.text
        db.session.add(Note(text=message.text))
        if message.then == "audit":
            db.session.add(Audit(text=message.text))
        if message.then == "commit":
            db.session.commit()
        if message.then == "raise":
            db.session.flush()
            raise RuntimeError("on purpose")

    def create(url, init=flask_last, name="notes", **celery):
        web = flask.Flask(name)
        binds = {"audit": new_database("sqlite")}
        web.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_BINDS=binds, CELERY=celery)
        init(sagas, web)
        db.init_app(web)
        apps.append(web)
        with web.app_context():
            db.create_all()
        sagas.migrate()

        def stored(model=Note):
            while sagas._parts.loop.step():
                pass
            with web.app_context():
                return sorted(db.session.scalars(sa.select(model.text)))

        return SimpleNamespace(web=web, sagas=sagas, seen=seen, stored=stored)

    yield create
    sagas.close()
    for web in apps:
        with web.app_context():
            for engine in db.engines.values():
                engine.dispose()


@pytest.mark.parametrize("init", [flask_last, flask_first, celery_alone, both])
def test_each_message_has_a_fresh_context_of_the_newest_app(factory, new_database, init):
    factory(new_database("sqlite"), init, "older")
    site = factory(new_database("sqlite"), init, "newer")
    site.sagas.send_many([Jot(text=text) for text in "abc"])
    with site.web.app_context():
        flask.g.text = "the task's"
        assert site.stored() == ["a", "b", "c"]
    assert site.seen == [("newer", {}, True)] * 3


@pytest.mark.every_database
def test_row_and_message_commit_or_vanish_together(factory, database_url):
    site = factory(database_url)
    for text, end in (("lost", "remove"), ("undone", "rollback"), ("kept", "commit")):
        with site.web.app_context():
            db.session.add(Note(text=f"row {text}"))
            site.sagas.send(Jot(text=f"message {text}"), session=db.session)
            getattr(db.session, end)()
    assert site.stored() == ["message kept", "row kept"]


@pytest.mark.every_database
@pytest.mark.parametrize("with_url", [False, True])
def test_a_handler_can_neither_commit_nor_leave_writes_behind(factory, database_url, with_url):
    site = factory(database_url, **{"sagas_database_url": database_url} if with_url else {})
    site.sagas.send_many([Jot(text=then, then=then) for then in ("a", "commit", "raise", "z")])
    site.stored()
    assert site.stored() == ["a", "z"]
    errors = " ".join(entry.error for entry in site.sagas.failed.list())
    assert "cannot be committed" in errors and "on purpose" in errors


def test_writes_to_another_bind_are_kept(factory, sqlite_url):
    site = factory(sqlite_url)
    site.sagas.send(Jot(text="a", then="audit"))
    assert site.stored() == site.stored(Audit) == ["a"]


def test_a_teardown_function_may_commit(factory, sqlite_url):
    site = factory(sqlite_url)
    site.web.teardown_appcontext(lambda _: db.session.commit())
    site.sagas.send(Jot(text="a"))
    assert site.stored() == ["a"]


def test_a_session_on_another_database_is_refused_and_stays_the_apps_own(factory, new_database):
    site = factory(new_database("sqlite"), sagas_database_url=new_database("sqlite"))
    with site.web.app_context(), pytest.raises(InvalidArgument, match="another database"):
        site.sagas.send(Jot(text="refused"), session=db.session)
    site.sagas.send(Jot(text="a", then="commit"))
    assert site.stored() == ["a"]


def test_a_harness_runs_handlers_on_the_tests_session(factory, sqlite_url):
    site = factory(sqlite_url)
    with site.web.app_context(), Harness(site.sagas, session=db.session) as harness:
        harness.send(Jot(text="a"))
        assert db.session.get(Note, "a") is not None
    assert site.stored() == []


@pytest.mark.parametrize("init", [flask_first, celery_alone])
def test_a_harness_that_is_the_first_use_has_the_apps_context_and_settings(init):
    sagas, web, seen = Sagas(), flask.Flask("notes"), []
    web.config["CELERY"] = {"sagas_endpoint": "jotter"}
    init(sagas, web)

    @sagas.handler
    def jot(message: Jot, ctx: Context) -> None:
        seen.append((flask.current_app.name, sagas.settings.endpoint))

    with Harness(sagas) as harness:
        harness.send(Jot(text="a"))
    assert seen == [("notes", "jotter")]
