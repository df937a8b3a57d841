"""What `sagas.aio` takes and refuses, whatever the driver."""

import asyncio
import contextvars
import inspect
import os

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from celery_sagas import ConfigurationError, InvalidArgument, Sagas
from celery_sagas.aio import AsyncSagas
from celery_sagas.testing import Harness
from tests.engine.parts import Note, Open, diary
from tests.support.driven import Driven

METHODS = [name for name in vars(AsyncSagas) if not name.startswith("_")]


@pytest.fixture
def driven(sqlite_url):
    made = Driven(sqlite_url)
    made.migrate()
    yield made
    made.close()


def described(function):
    signature = inspect.signature(function)
    return signature.return_annotation, [
        each.replace(annotation=None) if each.name == "session" else each
        for each in signature.parameters.values()
    ]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_the_parameters_and_result_of_its_synchronous_twin(name):
    assert inspect.iscoroutinefunction(getattr(AsyncSagas, name))
    assert described(getattr(AsyncSagas, name)) == described(getattr(Sagas, name))


def test_every_method_that_takes_a_session_has_an_awaitable_form():
    functions = inspect.getmembers(Sagas, inspect.isfunction)
    wanted = {name for name, f in functions if "session" in inspect.signature(f).parameters}
    assert {"send"} <= {name for name in wanted if not name.startswith("_")} <= set(METHODS)


@pytest.mark.parametrize(
    "make",
    [
        Session,
        lambda: scoped_session(sessionmaker()),
        lambda: create_async_engine("sqlite+aiosqlite://"),
        sessionmaker,
    ],
)
def test_anything_but_an_async_session_is_refused(driven, make):
    with pytest.raises(InvalidArgument, match=r"aio\.send takes an AsyncSession or AsyncConn"):
        asyncio.run(driven.aio.send(Open(), session=make()))
    assert driven.rows("messages") == []


def test_a_synchronous_method_sends_an_async_session_to_aio(driven):
    with pytest.raises(InvalidArgument, match=r"sagas\.aio"):
        driven.sagas.send(Open(), session=AsyncSession())


@pytest.mark.parametrize(
    ("given", "advised"),
    [
        ("postgresql+asyncpg://ann:secret@db/shop", "postgresql+psycopg://ann:***@db/shop"),
        ("postgresql+psycopg_async://db/shop?password=secret", "postgresql+psycopg://db/shop"),
        ("mysql+aiomysql://ann:secret@db/shop", "mysql+pymysql://ann:***@db/shop"),
        ("sqlite+aiosqlite:///shop.db", "sqlite+pysqlite:///shop.db"),
    ],
)
def test_an_async_engine_or_url_is_answered_with_the_url_to_set(given, advised):
    engine = create_async_engine(given)
    for each in (engine, engine.sync_engine, None):
        app = Celery("shop", set_as_current=False)
        app.conf.sagas_database_url = None if each else given
        with pytest.raises(ConfigurationError) as refusal:
            asyncio.run(Sagas(app, engine=each).aio.send(Open()))
        assert f'sagas_database_url to "{advised}"' in str(refusal.value)


def test_the_callers_context_reaches_what_stamps_headers(driven):
    request = contextvars.ContextVar("request")
    driven.runtime.registry.header_stamps.append(lambda each: each.update(id=request.get()))

    async def story():
        request.set("R-1")
        await driven.aio.send(Open())

    asyncio.run(story())
    assert [row.headers for row in driven.rows("messages")] == [{"id": "R-1"}]


def test_a_forked_child_has_threads_of_its_own(driven):
    asyncio.run(driven.aio.send(Open()))
    if (pid := os.fork()) == 0:
        try:
            asyncio.run(asyncio.wait_for(driven.aio.send(Open()), 30))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert len(driven.rows("messages")) == 2


@pytest.mark.parametrize("on_a_session", [False, True])
def test_a_harness_on_one_connection_takes_concurrent_senders(on_a_session):
    Diary = diary()

    async def story(aio):
        await asyncio.gather(*(aio.send(Open()) for _ in range(20)))
        return await aio.state(Diary, "k")

    session = Session(sa.create_engine("sqlite://"))
    with session, Harness(Diary, session=session if on_a_session else None) as harness:
        assert asyncio.run(story(harness.sagas.aio)).seen == ["open"] * 20


def test_async_code_that_a_handler_runs_joins_the_handlers_transaction(sqlite_url):
    def on_note(saga, message, ctx):
        asyncio.run(driven.aio.send(Open(key=message.text)))
        assert message.text == "kept"

    Diary = diary(on_note=on_note)
    driven = Driven(sqlite_url, Diary)
    driven.migrate()
    driven.run(Open(), Note(text="kept"), Note(text="undone"))
    assert [bool(driven.state(Diary, key)) for key in ("kept", "undone")] == [True, False]
    driven.close()
