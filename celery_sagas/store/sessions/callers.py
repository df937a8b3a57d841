"""The session or connection that a caller gives us, and what follows its real commit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.store.sessions.savepoints import Savepoints, watch

_PENDING = "celery_sagas.pending"
# In a session's info while it commits: what to run when it has let go of its connection.
_COMMITTED = "celery_sagas.committed"
_PRETENDING = "celery_sagas.pretending"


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


def after_commit(session: object, callback: Callable[[], None]) -> None:
    """Call back if what has just been written through the session is committed."""
    target, connection = _unwrap(session), connection_of(session)
    if _PENDING not in vars(connection):
        vars(connection)[_PENDING] = _Pending(connection)
    if isinstance(target, Session):
        callback = partial(_once_free, target, callback)
    vars(connection)[_PENDING].callbacks.append(callback)


def pretend_commits(session: object) -> None:
    """In a test's transaction, which never commits, count the session's own commits as real."""
    target = _unwrap(session)
    if isinstance(target, Session):
        target.info[_PRETENDING] = vars(connection_of(target))[_PENDING]


class _Pending:
    """A session's own commit may be a savepoint's, or none at all, so we follow the connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self.callbacks: list[Callable[[], None]] = []
        self._savepoints = Savepoints(self.callbacks, self._keep)
        watch(connection, self._savepoints.seen)
        for event in ("rollback", "rollback_twophase"):
            sa.event.listen(connection, event, lambda *_: self.take())
        # A connection's only events come before its commit, when nobody else can see the rows.
        for method in ("_commit_impl", "_commit_twophase_impl"):
            vars(connection)[method] = partial(self._commit, getattr(connection, method))

    def _keep(self, length: int) -> None:
        del self.callbacks[length:]

    def take(self) -> list[Callable[[], None]]:
        taken = self.callbacks[:]
        self.callbacks.clear()
        self._savepoints.clear()
        return taken

    def _commit(self, commit: Callable[..., None], *arguments: Any) -> None:
        callbacks = self.take()
        commit(*arguments)
        for callback in callbacks:
            callback()


def _once_free(session: Session, callback: Callable[[], None]) -> None:
    """A callback may run handlers or receivers that use the session."""
    if _COMMITTED in session.info:
        session.info[_COMMITTED].append(callback)
    else:
        callback()


def _unwrap(session: object) -> Session | sa.Connection:
    target = session() if isinstance(session, scoped_session) else session
    if isinstance(target, Session | sa.Connection):
        return target
    advice = " Await the method of sagas.aio, or call through the session's run_sync()."
    advice = advice if hasattr(session, "run_sync") else ""
    raise InvalidArgument(
        f"session= takes a SQLAlchemy Session or Connection, not {type(session).__name__}.{advice}"
    )


@sa.event.listens_for(Session, "before_commit")
def _committing(session: Session) -> None:
    if not session.in_nested_transaction():
        session.info.setdefault(_COMMITTED, [])


@sa.event.listens_for(Session, "after_commit")
def _committed(session: Session) -> None:
    if _COMMITTED in session.info and _PRETENDING in session.info:
        for callback in session.info.pop(_PRETENDING).take():
            callback()


@sa.event.listens_for(Session, "after_transaction_end")
def _ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        for callback in session.info.pop(_COMMITTED, ()):
            callback()
