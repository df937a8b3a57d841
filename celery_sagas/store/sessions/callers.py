"""SQLAlchemy sessions: the one that a caller gives us, and the one that we give a handler."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from celery_sagas.api.errors import InvalidArgument, Unrecoverable

_CALLBACKS = "celery_sagas.after_commit"
_COMMITTED = "celery_sagas.committed"


class HandlerSession(Session):
    """A session inside a message's transaction, which other messages may share."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(bind=connection, join_transaction_mode="rollback_only")

    def commit(self) -> NoReturn:
        _refuse()

    def rollback(self) -> NoReturn:
        _refuse()

    def connection(self, *args: Any, **kwargs: Any) -> sa.Connection:
        connection = super().connection(*args, **kwargs)
        vars(connection).update(commit=_refuse, rollback=_refuse)
        return connection


def _refuse() -> NoReturn:
    raise Unrecoverable(
        "A handler's session cannot be committed or rolled back: it commits with the message. "
        "Use flush() to write now, begin_nested() for a part that may fail, or raise."
    )


def connection_of(session: object) -> sa.Connection:
    target = _unwrap(session)
    if isinstance(target, sa.Connection):
        return target
    try:
        return target.connection()
    except sa.exc.UnboundExecutionError:
        raise InvalidArgument(
            "The session has no default database. Bind it to an engine, or pass "
            "session.connection(bind_arguments=...) as session=."
        ) from None


def identity(connection: sa.Connection) -> tuple[object, ...]:
    """What tells databases apart, whichever host name, socket or pooler leads to them."""
    if connection.dialect.name == "sqlite":
        path = connection.exec_driver_sql("PRAGMA database_list").all()[0][2]
        return (os.path.realpath(path) if path else id(connection.connection.dbapi_connection),)
    if connection.dialect.name == "postgresql":
        query = "SELECT current_database(), extract(epoch FROM pg_postmaster_start_time())"
    else:
        query = "SELECT database(), @@hostname, @@port, @@datadir"
    return tuple(connection.exec_driver_sql(query).one())


def after_commit(session: object, callback: Callable[[], None]) -> None:
    """Call back if what has just been written through the session is committed."""
    target = _unwrap(session)
    if isinstance(target, Session):
        transaction = target.get_nested_transaction() or target.get_transaction()
        target.info.setdefault(_CALLBACKS, []).append((transaction, callback))
        return
    if _CALLBACKS not in vars(target):
        pending: list[Callable[[], None]] = vars(target).setdefault(_CALLBACKS, [])
        commit = target._commit_impl

        def commit_and_run() -> None:
            commit()
            _run(pending)

        # A connection's only event comes before its commit, when nobody else can see the rows.
        vars(target)["_commit_impl"] = commit_and_run
        sa.event.listen(target, "rollback", lambda _: pending.clear())
        sa.event.listen(target, "rollback_savepoint", lambda *_: pending.clear())
    vars(target)[_CALLBACKS].append(callback)


def _unwrap(session: object) -> Session | sa.Connection:
    target = session() if isinstance(session, scoped_session) else session
    if isinstance(target, Session | sa.Connection):
        return target
    advice = " Call through its run_sync()." if hasattr(session, "run_sync") else ""
    raise InvalidArgument(
        f"session= takes a SQLAlchemy Session or Connection, not {type(session).__name__}.{advice}"
    )


def _run(callbacks: list[Callable[[], None]]) -> None:
    while callbacks:
        callbacks.pop(0)()


@sa.event.listens_for(Session, "after_commit")
def _committed(session: Session) -> None:
    if _CALLBACKS in session.info and not session.in_nested_transaction():
        # Run when the session has let go of its connection, since a callback may run handlers.
        session.info[_COMMITTED] = [callback for _, callback in session.info.pop(_CALLBACKS)]


@sa.event.listens_for(Session, "after_soft_rollback")
def _rolled_back(session: Session, ended: SessionTransaction) -> None:
    if _CALLBACKS in session.info:
        entries = session.info[_CALLBACKS]
        entries[:] = [entry for entry in entries if not _within(entry[0], ended)]


@sa.event.listens_for(Session, "after_transaction_end")
def _ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info.pop(_CALLBACKS, None)
        _run(session.info.pop(_COMMITTED, []))


def _within(transaction: SessionTransaction | None, outer: SessionTransaction) -> bool:
    return transaction is not None and (transaction is outer or _within(transaction.parent, outer))
