"""Storing a workflow's record turn by turn, and keeping its suspended coroutine in memory."""

import atexit
import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from celery_sagas.api import codec
from celery_sagas.api.errors import RecordMismatch, UnknownType, Unrecoverable
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import Workflow, WorkflowState
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import AddPage, DropPages, Remember
from celery_sagas.engine.route import decode
from celery_sagas.engine.rows import Address, PageRow
from celery_sagas.steps.record import Turn, lines_of, turn_in
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import among, delete_using, using
from celery_sagas.store.tables import pages
from celery_sagas.workflows import recorded_values, sandbox
from celery_sagas.workflows.chance import Chance
from celery_sagas.workflows.machine import MOST_AWAITS, Machine

MOST_CACHED = 1000
_LONGEST_TAIL = 2000
_LONGEST_RECORD = 64 * 1024 * 1024


class Suspended:
    """Owns one workflow's machine, and closes the machine when this object is dropped."""

    def __init__(self, registry: Registry, saga_id: str, state: WorkflowState) -> None:
        values = tuple(getattr(state, field) for field in state.__key_fields__)
        key, seed = values[0] if len(values) == 1 else values, f"{saga_id} {state.flow_run}"
        chance = Chance(seed, state.flow_renewals)
        self.machine = Machine(_code_of(state), key, chance, partial(read_message, registry))
        self.run = state.flow_run, state.flow_rewinds
        # The line of its last turn.
        self.last: str | None = None
        sandbox.watch_sql_and_tasks()

    def __del__(self) -> None:
        # Left to Python, its coroutines would be closed with nothing to stop their effects. A
        # weakref.finalize would keep it for ever once the code held an error's traceback.
        if hasattr(self, "machine"):  # It has none if its version is not registered.
            self.machine.close()

    def replay(self, lines: list[str], *, may_end: bool = False) -> None:
        if lines:
            sandbox.silence_replays()
        for line in lines:
            try:
                self.machine.replay(turn_in(line), may_end=may_end)
            except Unrecoverable as error:
                # The code that recorded the turn got past this, so this is other code.
                raise RecordMismatch(str(error)) from error
            self.last = line


class _Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: OrderedDict[str, Suspended] = OrderedDict()

    def take(self, saga_id: str) -> Suspended | None:
        with self._lock:
            return self._items.pop(saga_id, None)

    def put(self, saga_id: str, suspended: Suspended, turns: int) -> None:
        """Cache the machine, unless it has taken more turns in work that was rolled back."""
        if suspended.machine.turns == turns and suspended.last is not None:
            with self._lock:
                self._items[saga_id] = suspended
                oldest = self._items.popitem(last=False) if len(self._items) > MOST_CACHED else None
            # Its own code runs as it is closed, which must not be under the lock.
            del oldest

    def clear(self) -> None:
        self._items = OrderedDict()


cache = _Cache()
atexit.register(cache.clear)


class Record:
    """The record of one locked workflow. Its changes go in the state, and in the draft."""

    def __init__(self, draft: Draft, address: Address, state: WorkflowState) -> None:
        self._draft, self._address, self._state = draft, address, state
        self._id = draft.sagas[address].id

    def resumed(self) -> Suspended:
        """A machine that has taken every recorded turn: the cached one, caught up, or a new one."""
        state, found = self._state, self._draft.remembered.get(self._id) or cache.take(self._id)
        run = state.flow_run, state.flow_rewinds
        if found and found.machine.workflow is _code_of(state) and found.run == run:
            taken = found.machine.turns
            lines = self.lines(taken - 1) if taken <= state.flow_turns else []
            if lines and lines[0] == found.last:
                found.last = None
                found.replay(lines[1:])
                found.last = lines[-1]
                return found
        fresh = self.blank()
        fresh.replay(self.lines(0))
        return fresh

    def blank(self) -> Suspended:
        fresh = Suspended(self._draft.setup.registry, self._id, self._state)
        fresh.machine.trace = [] if self._draft.setup.rehearses else None
        return fresh

    def lines(self, first: int) -> list[str]:
        return lines_of(self._draft.pages, self._id, self._state, first)

    def append(self, turn: Turn, *, is_last: bool = False) -> str:
        """Add a turn. The last one may pass the limit, since a full record must be able to end."""
        state, line = self._state, codec.as_text(codec.plain_json(turn))
        if not is_last:
            self.check_room(len(line))
        if len(state.flow_tail) + len(line) > _LONGEST_TAIL:
            self._turn_page()
        state.flow_tail += line + "\n"
        state.flow_turns, state.flow_size = state.flow_turns + 1, state.flow_size + len(line)
        if len(line) > _LONGEST_TAIL:
            self._turn_page()
        return line

    def check_room(self, size: int) -> None:
        state = self._state
        if state.flow_turns >= 2 * MOST_AWAITS or state.flow_size + size > _LONGEST_RECORD:
            raise recorded_values.too_long(
                type(state).__name__, f"{2 * MOST_AWAITS:,} inputs or 64 MiB"
            )

    def cache_after_commit(self, suspended: Suspended) -> None:
        put = partial(cache.put, self._id, suspended, suspended.machine.turns)
        self._draft.add(Remember(self._id, suspended, put))

    def replace(self, turns: list[Turn]) -> None:
        state = self._state
        if self._draft.sagas[self._address].meta.has_pages:
            self._draft.add(DropPages(self._id))
        state.flow_turns, state.flow_size, state.flow_tail = 0, 0, ""
        for turn in turns:
            self.append(turn)

    def _turn_page(self) -> None:
        state, meta = self._state, self._draft.sagas[self._address].meta
        if state.flow_tail:
            first = state.flow_turns - state.flow_tail.count("\n")
            self._draft.add(AddPage(PageRow(self._id, first, codec.as_bytes(state.flow_tail))))
            state.flow_tail = ""
            if not meta.has_pages:
                self._draft.set_meta(self._address, replace(meta, has_pages=True))


def _code_of(state: WorkflowState) -> Workflow[..., Any]:
    if (code := state.__workflows__.get(state.flow_version)) is None:
        raise RecordMismatch(
            f"This instance of {state.__stored_names__[0]} is on version {state.flow_version}, "
            "which is not registered here. Keep each version registered until its instances have "
            "ended."
        )
    return code


def read_message(registry: Registry, name: str, body: str) -> Message:
    if (cls := registry.message_class(name)) is None:
        raise UnknownType(
            f'A workflow\'s record holds a "{name}", which this worker does not know. Keep it in '
            f'receives=; if the class was renamed, give it aliases=["{name}"].'
        )
    return decode(cls, codec.as_bytes(body))


_p = pages.c
_OWN, _TURN = _p.saga_id == sa.bindparam("saga"), sa.bindparam("turn", type_=sa.Integer)
_HOLDING = sa.select(sa.func.max(_p.first)).where(_OWN, _p.first <= _TURN).correlate(None)
_FROM = using(sa.select(*columns_of(pages, PageRow)), pages).order_by(_p.first)
_FROM = _FROM.where(_OWN, _p.first >= _HOLDING.scalar_subquery())
_OF_SAGAS = using(sa.select(*columns_of(pages, PageRow)), pages).where(among(_p.saga_id, "ids"))
_OF_SAGAS = _OF_SAGAS.order_by(_p.saga_id, _p.first)
_DELETE = delete_using(pages).where(among(_p.saga_id, "ids"))


class PageRows(Part):
    def read(self, saga_id: str, first: int) -> list[PageRow]:
        return rows_as(PageRow, self._sql.ask(_FROM, saga=saga_id, turn=first))

    def of_sagas(self, ids: list[str]) -> list[PageRow]:
        return rows_as(PageRow, self._sql.ask(_OF_SAGAS, ids=ids)) if ids else []

    def write(self, dropped: Collection[str], rows: Sequence[PageRow]) -> None:
        if dropped:
            self._sql.do(_DELETE, ids=list(dropped))
        self._sql.insert(pages, rows)
