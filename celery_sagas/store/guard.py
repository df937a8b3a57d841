"""The checks on a transaction that handlers share, and on their savepoints."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from celery_sagas.api.errors import SagasError, Unrecoverable
from celery_sagas.engine.decide import RunAlone, on_direct_effect
from celery_sagas.engine.draft import Draft
from celery_sagas.store.database import Database
from celery_sagas.store.dialects.base import Sql
from celery_sagas.store.dialects.syntax import may_write
from celery_sagas.store.faults import causes, fault_of
from celery_sagas.store.sessions.handlers import ADVICE, HandlerSession
from celery_sagas.store.sessions.savepoints import Savepoints

_SWALLOWED = (
    "A database error was caught and ignored, but it had already ended the transaction. "
    "Put a statement that may fail in a savepoint: ctx.session.begin_nested(), or atomic()."
)


class TransactionEnded(Unrecoverable):
    def __init__(self) -> None:
        super().__init__(
            "The handler ended its transaction, or tried to: by a commit, a rollback, closing the "
            "connection, or a statement that commits by itself, as TRUNCATE and DDL do on MySQL. "
            f"The transaction commits with the message. {ADVICE}"
        )


def check_sql_is_allowed() -> None:
    """Raise if the code that is running may have no direct effect, as a workflow's own may not."""
    if refuse := on_direct_effect.get():
        refuse("SQL")


class Guard:
    """Stops handlers from ending their shared transaction, and finds out if one has."""

    def __init__(self, database: Database, sql: Sql, *, nested: bool) -> None:
        self._database = database
        self._sql = sql
        self._connection = sql.connection
        self._transaction = sql.connection.get_transaction()
        # The effects before this place are those of earlier messages.
        self._floor = 0
        self._overreached = False
        # Statements of this message that were begun and did not return.
        self._unfinished = 0
        # What a commit would raise for a deferred constraint, and whether writes have followed
        # that finding. A test's transaction may have come with writes of its own.
        self._violation: Exception | None = None
        self._is_nested = self._has_written = nested
        self._seal, self._is_sealed = ExitStack(), False
        # What is yet to be done when a handler first takes a session.
        self._follow: Callable[[], object] | None = None

    def begin(self, floor: int) -> None:
        """The next message is about to be handled."""
        self._floor, self._unfinished = floor, 0

    @contextmanager
    def sealing(self) -> Iterator[None]:
        """Wrap the whole transaction. It is sealed now, unless that can wait for ``protect``."""
        with self._seal:
            if not (self._sql.seals_midway and self._database.hides_connection()):
                self._seal_now()
            yield

    @contextmanager
    def following(self, draft: Draft) -> Iterator[None]:
        """Wrap the transaction's handlers, and watch their statements once they can run any."""
        with ExitStack() as stack:
            self._follow = lambda: stack.enter_context(self._watching(draft))
            # Only PostgreSQL, which seals late, shows by itself that a statement has failed.
            if self._is_sealed:
                self.protect()
            try:
                yield
            finally:
                self._follow = None

    def protect(self) -> None:
        """Seal the transaction and start watching it, before a handler is given the connection."""
        if follow := self._follow:
            self._follow = None
            if not self._is_sealed:
                self._seal_now()
            self._sql.flush()
            follow()

    def _seal_now(self) -> None:
        self._is_sealed = True
        self._seal.enter_context(self._sql.sealed(nested=self._is_nested))

    @contextmanager
    def _watching(self, draft: Draft) -> Iterator[None]:
        """Undo the effects of each savepoint that is rolled back."""

        def cut(length: int) -> None:
            if length < self._floor:
                self._overreached = True
            else:
                draft.undo(length)

        def begun(statement: str) -> None:
            check_sql_is_allowed()
            if self._sql.would_escape(statement):
                raise TransactionEnded
            if self._floor and self._sql.may_commit(statement):
                # It would commit the writes of the batch's earlier messages too.
                raise RunAlone
            self._unfinished += 1

        def ran(statement: str) -> None:
            self._unfinished -= 1
            self._has_written = self._has_written or may_write(statement)
            savepoints.seen(statement)

        savepoints = Savepoints(draft.effects, cut)
        with self._database.watching(self._sql.connection, begun, ran):
            yield

    def session(self) -> HandlerSession:
        self.protect()
        return HandlerSession(self._sql.connection)

    @contextmanager
    def savepoint(self, session: Any) -> Iterator[None]:
        """Roll the block back alone if it raises, or if it breaks a deferred constraint.

        If a constraint was broken already, the block cannot be judged, and the commit decides.
        """
        session.flush()
        before = self._find_violation()
        try:
            with self._database.savepoint(session):
                yield
                session.flush()
                if before is None and (violation := self._find_violation()):
                    raise self._database.as_apps_error(violation)
        except BaseException:
            self._violation, self._has_written = before, False
            raise

    def check(self) -> None:
        """Raise if a handler spoiled the transaction, so that no later handler takes the blame."""
        self._sql.flush()
        if self._connection.invalidated:
            state = "failed"
        else:
            state = "ended" if self._was_left() else self._sql.state()
        if state == "ended":
            raise TransactionEnded
        self._database.check_usable()
        if state == "failed":
            raise SagasError(_SWALLOWED)

    def explain(self, error: Exception) -> Exception:
        """The error, or a clearer one if it came of ending the transaction."""
        if isinstance(error, Unrecoverable):
            return error
        refused = any(map(self._sql.is_refusal, causes(error)))
        is_up = fault_of(error) is None and not self._connection.invalidated
        if refused or (is_up and (self._was_left() or self._has_ended())):
            ended = TransactionEnded()
            ended.__cause__ = error
            return ended
        return error

    def has_failed_statement(self) -> bool:
        """Whether an error may have come from this connection, rather than from some other."""
        with suppress(Exception):
            return self._unfinished > 0 or self._sql.state() == "failed"
        return True

    def is_lost(self) -> bool:
        """Whether the server has gone, however a handler reported or hid that."""
        connection = self._connection
        try:
            if not (connection.invalidated or connection.closed):
                connection.exec_driver_sql("SELECT 1")
        except Exception as error:
            return fault_of(error, follow_context=False) == "outage"
        return connection.invalidated

    def _find_violation(self) -> Exception | None:
        if self._has_written and self._sql.state() == "open":
            self._unfinished += 1
            self._violation, self._has_written = self._sql.deferred_violation(), False
            self._unfinished -= 1
        return self._violation

    def _has_ended(self) -> bool:
        with suppress(Exception):
            return self._sql.has_ended()
        return False

    def _was_left(self) -> bool:
        """Whether a handler has ended the transaction, as far as SQLAlchemy or Django shows."""
        current = self._connection.get_transaction()
        if self._overreached or current is not self._transaction or self._database.was_closed():
            return True
        return current is not None and not current.is_active
