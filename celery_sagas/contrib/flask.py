"""Flask: an app context for each message, and ``db.session`` in the message's transaction.

``Sagas`` finds this module by itself. There is nothing to import from it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, cast

import flask
import sqlalchemy as sa
from sqlalchemy.orm import Session

from celery_sagas.api.context import Context
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.message import Message
from celery_sagas.contrib._automatic import existing_app, when_worker_starts
from celery_sagas.endpoint import Sagas
from celery_sagas.engine.decide import Attempt
from celery_sagas.store.database import Database
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.sessions.handlers import HandlerSession
from celery_sagas.store.store import Store

__all__: list[str] = []

_TRANSLATION = "schema_translate_map"


def adopt(sagas: Sagas, web: flask.Flask) -> None:
    """``sagas.init_app(web)``. The factory may create the Celery app before or after."""
    earlier = sagas._own_parts.bound_app

    def celery_app() -> Any:
        if (app := web.extensions.get("celery") or earlier or existing_app()) is None:
            raise ConfigurationError(
                f'{web!r} has no Celery app. Keep it in app.extensions["celery"], or call '
                "sagas.init_app(celery_app) as well."
            )
        return app

    _scope(sagas, web)
    if "celery" in web.extensions:
        sagas.init_app(celery_app())
    else:
        sagas._init_later(celery_app)
        when_worker_starts(lambda _: sagas.app)


def attach(sagas: Sagas) -> None:
    """After ``sagas.init_app(celery_app)``, look for the Flask app that made it."""
    if (web := _flask_app_of(sagas.app)) is not None:
        _scope(sagas, web)


def _flask_app_of(app: Any) -> flask.Flask | None:
    """The usual task base class pushes an app context, and so refers to the Flask app."""
    near = [*vars(app).values(), *(v for cls in app.Task.__mro__ for v in vars(cls).values())]
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(inspect.unwrap(app.Task.__call__))
        near += [*names.nonlocals.values(), *names.globals.values()]
    if flask.has_app_context() and flask.current_app.extensions.get("celery") is app:
        near.append(flask.globals.app_ctx.app)
    return next((each for each in near if issubclass(type(each), flask.Flask)), None)


def _scope(sagas: Sagas, web: flask.Flask) -> None:
    scope, middleware = _MessageScope(web), sagas._own_parts.declared.middleware
    middleware[:] = [scope, *(each for each in middleware if not isinstance(each, _MessageScope))]
    sagas._own_parts.framework_database = scope.database


class _MessageScope:
    """Middleware. Each message has a context of its own, though a task handles many."""

    def __init__(self, web: flask.Flask) -> None:
        self._web = web
        # By the engine that handles messages, which a test harness replaces.
        self._shares_database: dict[sa.Pool, bool] = {}

    def database(self) -> Database | None:
        if (db := self._web.extensions.get("sqlalchemy")) is None:
            return None
        with self._web.app_context():
            return Database(db.engine)

    def __call__(self, message: Message, ctx: Context, call_next: Callable[[], None]) -> None:
        db, attempt = self._web.extensions.get("sqlalchemy"), cast(Attempt, ctx._attempt)
        sql = cast(Store, attempt.draft.reader).sql
        with self._web.app_context():
            joined = db is not None and self._is_ours(db, sql)
            with _joined_session(db, attempt, sql.connection) if joined else nullcontext():
                call_next()

    def _is_ours(self, db: Any, sql: Sql) -> bool:
        pool = sql.connection.engine.pool
        if pool not in self._shares_database:
            engine = db.engines.get(None)
            if engine is None or engine.pool is pool:
                return engine is not None
            with engine.connect() as theirs:
                self._shares_database[pool] = sql.shares_database(sql.connection, theirs)
        return self._shares_database[pool]


@contextmanager
def _joined_session(db: Any, attempt: Attempt, connection: sa.Connection) -> Iterator[None]:
    factory = db.session.session_factory
    session = _joined_class(factory.class_)(connection, db.engine, factory.kw)
    attempt.use_session(session)
    db.session.registry.set(session)
    # The app's tables are where its own engine translates them to, whatever ours does.
    ours = connection.get_execution_options().get(_TRANSLATION)
    connection.execution_options(
        **{_TRANSLATION: db.engine.get_execution_options().get(_TRANSLATION)}
    )
    try:
        yield
        session.flush()
        if session.used_other_bind:
            # This commits the other databases only: the session does not own our transaction.
            Session.commit(session)
    finally:
        # The app's teardown functions may commit db.session, so they get an ordinary one.
        db.session.registry.clear()
        connection.execution_options(**{_TRANSLATION: ours})


@cache
def _joined_class(base: Any) -> Any:
    """The app's own session class, with its options and listeners, on a handler's connection."""

    class JoinedSession(HandlerSession, base):  # type: ignore[misc]
        def __init__(self, connection: sa.Connection, engine: sa.Engine, options: Any) -> None:
            base.__init__(self, **options | {"join_transaction_mode": "rollback_only"})
            self._ours, self._replaced = connection, engine
            self.used_other_bind = False

        def get_bind(self, *args: Any, **kwargs: Any) -> Any:
            bind = base.get_bind(self, *args, **kwargs)
            if bind is self._replaced or bind is self._ours:
                return self._ours
            self.used_other_bind = True
            return bind

    return JoinedSession
