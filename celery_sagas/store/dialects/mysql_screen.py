"""Keeping a MySQL transaction whole from the client's side, which needs no privilege and no XA.

The screen stands in the driver's own connection, so it sees whatever is sent, by any cursor.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from celery_sagas.store.dialects.drivers import replacing
from celery_sagas.store.dialects.syntax import REFUSAL, Syntax

_SENDERS = "query", "cmd_query"
_ENDERS = "commit", "rollback", "begin", "autocommit"
_DEADLOCK, _NO_SUCH_SAVEPOINT = 1213, 1305
# The number with which the server refuses a commit in an XA transaction.
NOT_IN_THIS_STATE = 1399
_BEFORE_CALL = "celery_sagas_call"
# What they run is on the server, out of our sight.
_OPAQUE = re.compile(r"(CALL|EXECUTE)\b", re.IGNORECASE)
# The statements that leave a transaction open. Most others commit it before they run.
_ALLOWED = re.compile(
    r"""\( | $ | (
        SELECT | INSERT | UPDATE | DELETE | REPLACE | WITH | TABLE | VALUES | DO | HANDLER
        | LOAD \s+ (DATA|XML) | SAVEPOINT | RELEASE | ROLLBACK \s+ (WORK\s+)? TO
        | SET (?! \s+ (PASSWORD | DEFAULT\s+ROLE | STATEMENT)\b | .* \b autocommit \s* :?=)
        | (CREATE (\s+OR\s+REPLACE)? | DROP) \s+ TEMPORARY | PREPARE | (DEALLOCATE|DROP) \s+ PREPARE
        | SHOW | EXPLAIN | DESCRIBE | DESC | CHECKSUM | USE | KILL | SIGNAL | GET | CALL | EXECUTE
    )\b""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


class Screen:
    def __init__(self, driver: Any, dbapi: Any, syntax: Syntax) -> None:
        self._driver = driver
        self._dbapi = dbapi
        self._syntax = syntax
        # The error with which the server rolled the whole transaction back.
        self.deadlock: Exception | None = None
        self._has_called = self._has_ended = False

    def installed(self) -> AbstractContextManager[None]:
        driver = self._driver
        methods = {
            name: partial(self._send, method) if name in _SENDERS else self._refuse
            for name in (*_SENDERS, *_ENDERS)
            if callable(method := getattr(driver, name, None))
        }
        return replacing(driver, methods)

    def cannot_see_into(self, statement: object) -> bool:
        return any(map(_OPAQUE.match, self._syntax.statements(statement)))

    def has_ended(self) -> bool:
        """Find out whether a procedure has ended the transaction, by the savepoint before it."""
        if self._has_called and not self.deadlock:
            self._has_called = False
            try:
                self._run(f"RELEASE SAVEPOINT {_BEFORE_CALL}")
            except self._dbapi.Error as error:
                if error.args[0] != _NO_SUCH_SAVEPOINT:
                    raise
                self._has_ended = True
        return self._has_ended

    def _send(self, send: Callable[..., Any], text: object, *args: Any, **kwargs: Any) -> Any:
        if self.deadlock:
            raise self.deadlock
        statements = self._syntax.statements(text)
        if self.has_ended() or not all(map(_ALLOWED.match, statements)):
            self._refuse()
        if any(map(_OPAQUE.match, statements)):
            self._run(f"SAVEPOINT {_BEFORE_CALL}")
            self._has_called = True
        try:
            return send(text, *args, **kwargs)
        except self._dbapi.Error as error:
            if error.args[:1] == (_DEADLOCK,):
                self.deadlock = error
            raise

    def _run(self, statement: str) -> None:
        with self._driver.cursor() as cursor:
            cursor.execute(statement)

    def _refuse(self, *_: object) -> None:
        raise self._dbapi.ProgrammingError(NOT_IN_THIS_STATE, REFUSAL)
