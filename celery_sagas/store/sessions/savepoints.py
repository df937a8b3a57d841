"""Keeping a list in step with a transaction's savepoints, by whatever means they are made."""

import re
from collections.abc import Callable, Sized
from typing import Any

import sqlalchemy as sa

_STATEMENT = re.compile(
    r"\s*(?:/\*.*?\*/\s*)*(SAVEPOINT|RELEASE|ROLLBACK(?=\s+(?:WORK\s+|TRANSACTION\s+)?TO\s))"
    r"""(?:\s+(?:WORK|TRANSACTION|TO|SAVEPOINT)\b)*\s*["`]?([^\s"`;]+)""",
    re.IGNORECASE | re.DOTALL,
)


class Savepoints:
    """A savepoint remembers the list's length, and rolling back to it calls ``cut`` with that."""

    def __init__(self, items: Sized, cut: Callable[[int], None]) -> None:
        self._items = items
        self._cut = cut
        self._open: list[tuple[str, int]] = []

    def clear(self) -> None:
        self._open.clear()

    def seen(self, statement: object) -> None:
        found = _STATEMENT.match(statement) if isinstance(statement, str) else None
        if found is None:
            return
        verb, name = found[1].upper(), found[2].lower()
        if verb == "SAVEPOINT":
            self._open.append((name, len(self._items)))
            return
        while self._open and self._open[-1][0] != name:
            self._open.pop()
        if verb == "ROLLBACK":
            # One that we never saw begin is older than all of the list.
            self._cut(self._open[-1][1] if self._open else 0)
        elif self._open:
            self._open.pop()


def watch(connection: sa.Connection, seen: Callable[[str], None]) -> Callable[..., None]:
    """Pass on each statement that has run. Returns the listener."""

    def listener(_: sa.Connection, cursor: Any, statement: str, *rest: Any) -> None:
        seen(statement)

    sa.event.listen(connection, "after_cursor_execute", listener)
    return listener
