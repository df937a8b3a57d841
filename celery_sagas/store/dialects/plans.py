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
# The application's own values wait in a setting of ours, since handlers' statements may follow.
_KEPT = "'celery_sagas.planner'"
_THEIRS = ", ".join(f"current_setting('{name}')" for name in _BY_INDEX)
_OURS = [f"set_config('{name}', '{value}', true)" for name, value in _BY_INDEX.items()]


def _selecting(*values: str) -> Line:
    template = Template(sa.text(f"SELECT {', '.join(values)}"), (), None)
    return Line(template.text, template)


_SET = _selecting(*_OURS)
_KEEP_AND_SET = _selecting(f"set_config({_KEPT}, concat_ws(' ', {_THEIRS}), true)", *_OURS)
_RESTORE = _selecting(
    *(
        f"set_config('{name}', split_part(current_setting({_KEPT}), ' ', {place}), true)"
        for place, name in enumerate(_BY_INDEX, 1)
    )
)
_WHO = "SELECT pg_backend_pid() WHERE current_setting('plan_cache_mode', true) IS NOT NULL"
# The tables may have grown since.
_PLAN_SECONDS = 10.0
# A longer search is for a backlog. It can afford a fresh plan, and its table is changing fast.
_MOST_TEXT = 10_000
_UNKNOWN_STATEMENT = "26000"
# Where the server refuses a statement whose columns have changed type since it was prepared.
_REVALIDATION = "RevalidateCachedQuery"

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
        self._names: dict[Template, str] = {}
        self._planned_at = time.monotonic()

    @classmethod
    def of(cls, driver: Any) -> "Plans | None":
        # When psycopg prepares statements itself, it drops everyone's at each rollback.
        if cls._are_dropped or getattr(driver, "prepare_threshold", 0) is not None:
            return None
        return cls._known.get(driver) or cls._known.setdefault(driver, cls(driver.info.backend_pid))

    def forget_after(self, error: Exception) -> bool:
        """Stop using our statements if the error came of one, and say whether it did."""
        details: Any = getattr(error, "diag", None)
        if details and details.sqlstate == _UNKNOWN_STATEMENT:
            Plans._are_dropped = True
        elif not (details and details.source_function == _REVALIDATION):
            return False
        self._names.clear()
        return True

    def run(self, lines: list[Line], send: Send, *, commits: bool) -> None:
        """Send the lines as one script. Unless it ``commits``, handlers' statements may follow."""
        if self._is_direct is None:
            send([who := Line(_WHO, is_asked=True), *lines])
            self._is_direct = who.rows == [(self._server_pid,)]
        elif self._is_direct:
            if any(line.template and line.template.searches for line in lines):
                lines = [_SET, *lines] if commits else [_KEEP_AND_SET, *lines, _RESTORE]
            self._run_prepared(lines, send)
        else:
            send(lines)

    def _run_prepared(self, lines: list[Line], send: Send) -> None:
        names = self._names
        new: dict[Template, str] = {}
        texts, preparing = [], []
        if time.monotonic() > self._planned_at + _PLAN_SECONDS:
            self._planned_at, lines = time.monotonic(), [Line("DISCARD PLANS"), *lines]
        for line in lines:
            template = line.template
            if template and template.searches and len(line.text) > _MOST_TEXT:
                template = None
            if template and (name := names.get(template)):
                texts.append(f"EXECUTE {name}{template.arguments(line)}")
                continue
            texts.append(line.text)
            if template and template.has_one_plan and template not in new:
                new[template] = name = f"{PREFIX}{secrets.token_hex(4)}_{template.table}"
                preparing.append(f"PREPARE {name} AS {template.numbered(line)}")
        # Last, since a rollback would not undo them.
        send(lines, texts + preparing)
        names.update(new)
