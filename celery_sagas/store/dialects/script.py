"""Sending many PostgreSQL statements in one round trip, as text with values that the driver quoted.

It needs no pipeline mode, so it works through PgBouncer, with psycopg2 and on Django's connections.
Where it is safe, ``plans`` puts prepared statements in place of the text.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import sqlalchemy as sa

from celery_sagas.store.dialects.plans import Plans
from celery_sagas.store.dialects.templates import Line, Quote

# libpq's status of a connection that is in no transaction.
_IDLE = 0


def _quoting(driver: Any, dbapi: Any) -> Quote:
    """Return the driver's own way to write a value as SQL on this connection."""
    if dbapi.__name__ == "psycopg2":
        mogrify, encoding = driver.cursor().mogrify, dbapi.extensions.encodings[driver.encoding]
        return lambda value: "NULL" if value is None else mogrify("%s", (value,)).decode(encoding)
    transformer = import_module("psycopg.adapt").Transformer(driver)
    literal, encoding = transformer.as_literal, transformer.encoding
    return lambda value: "NULL" if value is None else literal(value).decode(encoding)


def _begin_for(driver: Any) -> str | None:
    """Return the statement that psycopg would now send first, in a round trip of its own."""
    has_options = driver.read_only is not None or driver.deferrable is not None
    if driver.autocommit or driver.pgconn.transaction_status != _IDLE or has_options:
        return None
    level = driver.isolation_level
    return f"BEGIN ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else "BEGIN"


@contextmanager
def _without_own_begin(driver: Any) -> Iterator[None]:
    """The public setter would refuse to go back, once the script has begun a transaction."""
    driver._autocommit = True
    try:
        yield
    finally:
        driver._autocommit = False


class Answer:
    """The rows of a statement, which looking at them causes to be sent."""

    def __init__(self, script: "Script", line: Line) -> None:
        self._script = script
        self._line = line

    def __iter__(self) -> Iterator[Sequence[Any]]:
        line = self._line
        if line.rows is None:
            self._script.send()
        assert line.rows is not None and line.template
        return iter(line.template.read(line.rows))


class Script:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._waiting: list[Line] = []
        # psycopg2 keeps only the last result of a script, and does not see its BEGIN or COMMIT.
        self._keeps_all = connection.dialect.driver != "psycopg2"
        self.reuses_plans = False

    def add(self, line: Line) -> None:
        self._waiting.append(line)

    def ask(self, line: Line) -> Answer:
        line.is_asked = True
        self._waiting.append(line)
        if not self._keeps_all:
            self.send()
        return Answer(self, line)

    def send(self, *, and_commit: bool = False) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        connection, errors = self._connection, self._connection.dialect.loaded_dbapi.Error
        driver: Any = connection.connection.dbapi_connection
        # SQLAlchemy's "commit" event precedes the commit: its listeners may write or refuse.
        commits = and_commit and self._keeps_all and not connection.dispatch.commit
        try:
            self._run(getattr(driver, "own_driver", driver), waiting, commits)
        except errors as error:
            if lost := bool(driver.closed):
                connection.invalidate(error)
            # Without the statement, as it holds users' data.
            raise sa.exc.DBAPIError.instance(
                None, None, error, errors, connection_invalidated=lost
            ) from error
        except BaseException as error:
            # Interrupted in mid-conversation, as by a time limit.
            connection.invalidate(error)
            raise

    def _run(self, driver: Any, waiting: list[Line], commits: bool) -> None:
        notes, key = (
            self._connection.info,
            (Script, driver.info.parameter_status("client_encoding")),
        )
        if (quote := notes.get(key)) is None:
            quote = notes[key] = _quoting(driver, self._connection.dialect.loaded_dbapi)
        for line in waiting:
            line.fill(quote)
        execute = partial(self._execute, driver, commits)
        if self.reuses_plans and (plans := Plans.of(driver)):
            try:
                plans.run(waiting, execute, commits=commits or driver.autocommit)
                return
            except Exception as error:
                if not plans.forget_after(error):
                    raise
                if not driver.autocommit:
                    # Its transaction is lost, and is tried again as after any outage.
                    driver.close()
                    raise
        execute(waiting)

    def _execute(
        self, driver: Any, commits: bool, lines: list[Line], texts: list[str] | None = None
    ) -> None:
        texts = [*(texts or [line.text for line in lines]), *["COMMIT"] * commits]
        with driver.cursor() as cursor:
            if not self._keeps_all:
                cursor.execute(";\n".join(texts))
            elif begin := _begin_for(driver):
                lines = [Line(begin), *lines]
                with _without_own_begin(driver):
                    cursor.execute(";\n".join([begin, *texts]), prepare=False)
            else:
                cursor.execute(";\n".join(texts), prepare=False)
            asked = [place for place, line in enumerate(lines) if line.is_asked]
            for place in range(asked[-1] + 1) if asked else ():
                if place and self._keeps_all:
                    cursor.nextset()
                if lines[place].is_asked:
                    lines[place].rows = cursor.fetchall()
