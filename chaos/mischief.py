"""What a bad neighbour does to the transaction that it shares, and what must come of that."""

import time
from collections.abc import Callable

from sqlalchemy.orm import Session

# Longer than any run, so that only the time limit can end it.
_FOR_EVER = 86_400

Mischief = Callable[[Session], object]


def _sql(statement: str) -> Mischief:
    return lambda session: session.connection().exec_driver_sql(statement)


def _hang_in_sql(session: Session) -> None:
    sleep = "pg_sleep" if session.get_bind().dialect.name == "postgresql" else "sleep"
    _sql(f"SELECT {sleep}({_FOR_EVER})")(session)


HANGS: dict[str, Mischief] = {
    "hang-in-python": lambda session: time.sleep(_FOR_EVER),
    "hang-in-sql": _hang_in_sql,
}

ENDINGS: dict[str, Mischief] = {
    "sql-commit": _sql("COMMIT"),
    "sql-rollback": _sql("ROLLBACK"),
    # The connection is in a transaction afterwards, but in another one.
    "commit-and-chain": _sql("COMMIT AND CHAIN"),
    "driver-commit": lambda session: session.connection().connection.commit(),
    "driver-rollback": lambda session: session.connection().connection.rollback(),
}

SAVEPOINT = "savepoint"
ALL = (SAVEPOINT, *HANGS, *ENDINGS)

#: What the error of the parked message must say. A savepoint is no reason to park one.
CAUSES = dict.fromkeys(HANGS, "time limit") | dict.fromkeys(ENDINGS, "transaction")
