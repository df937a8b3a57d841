"""Keeping the plans of the engine's statements, where a connection leads straight to PostgreSQL.

For a lone message, the server spends longer parsing and planning than working. A pooler would take
the next transaction to a server that lacks our prepared statements. But a pooler gives itself
away: it tells the driver a process number of its own.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from celery_sagas.store.dialects.templates import Line, Template
from celery_sagas.store.tables import PREFIX

# A plan is made before its values are known, and perhaps while its table is empty.
_BY_INDEX = {
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
_SET = Template(
    sa.text("SELECT " + ", ".join(f"set_config('{name}', :{name}, true)" for name in _BY_INDEX)),
    tuple(_BY_INDEX),
    None,
)
_WHO = "SELECT pg_backend_pid()" + "".join(f", current_setting('{n}', true)" for n in _BY_INDEX)
# The tables may have grown since.
_PLAN_SECONDS = 10.0
# A longer script is for a backlog. It can afford fresh plans, and its tables are changing fast.
_MOST_TEXT = 30_000
_UNKNOWN_STATEMENT = "26000"

# Takes the lines and, if not their own, the texts to send for them.
Send = Callable[..., None]


class Plans:
    """What one psycopg connection has prepared."""

    _known: ClassVar[WeakKeyDictionary[Any, "Plans"]] = WeakKeyDictionary()
    # Set once something else has dropped our statements, as it would do again.
    _are_dropped: ClassVar[bool] = False

    def __init__(self, server_pid: int) -> None:
        self._server_pid = server_pid
        self._is_direct: bool | None = None
        self._by_index = self._as_usual = _SET.line(_BY_INDEX)
        self._names: dict[Template | None, str] = {}
        self._planned_at = time.monotonic()

    @classmethod
    def of(cls, driver: Any) -> "Plans | None":
        # When psycopg prepares statements itself, it drops everyone's at each rollback.
        if cls._are_dropped or getattr(driver, "prepare_threshold", 0) is not None:
            return None
        return cls._known.get(driver) or cls._known.setdefault(driver, cls(driver.info.backend_pid))

    @classmethod
    def explain(cls, error: Exception) -> bool:
        """Whether the error came of a dropped statement. If so, none is prepared from now on."""
        if dropped := getattr(error, "sqlstate", None) == _UNKNOWN_STATEMENT:
            cls._are_dropped = True
        return dropped

    def run(self, lines: list[Line], send: Send, *, commits: bool) -> None:
        """Send the lines as one script. Unless it ``commits``, handlers' statements may follow."""
        if self._is_direct is None:
            send([who := Line(_WHO, is_asked=True), *lines])
            [(pid, *usual)] = who.rows or []
            self._is_direct = pid == self._server_pid and None not in usual
            self._as_usual = _SET.line(dict(zip(_BY_INDEX, usual, strict=True)))
        elif self._is_direct:
            if any(line.template and line.template.searches for line in lines):
                lines = [self._by_index, *lines] + [self._as_usual] * (not commits)
            self._run_prepared(lines, send)
        else:
            send(lines)

    def _run_prepared(self, lines: list[Line], send: Send) -> None:
        names, new = self._names, {}
        if sum(len(line.text) for line in lines) > _MOST_TEXT:
            send(lines)
            return
        texts = []
        if time.monotonic() > self._planned_at + _PLAN_SECONDS:
            self._planned_at, lines = time.monotonic(), [Line("DISCARD PLANS"), *lines]
        for line in lines:
            name = names.get(line.template)
            if name is None and line.template and line.template.has_one_plan:
                new[line.template] = f"{PREFIX}{line.template.table}_{secrets.token_hex(4)}"
            values = f"({', '.join(line.values)})" if name and line.values else ""
            texts.append(f"EXECUTE {name}{values}" if name else line.text)
        # Last, since a rollback would not undo them.
        send(lines, texts + [f"PREPARE {name} AS {each.numbered}" for each, name in new.items()])
        names.update(new.items())
