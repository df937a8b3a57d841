"""Driving a workflow's coroutine by hand, one turn at a time, live or from its record.

A turn is ``{"at": time, "in": input, "did": entries}``. An input is one of
``["start", letter, letters]``, ``["message", letter]``, ``["outcome", number, succeeded, body]``,
``["due", timeout id]``, ``["cancelled", timeout id]`` and ``["rejected", place in the mailbox]``.
An entry is ``[kind, label, data]``, for each await, withdrawal and ``changed``. A letter is
``[type, body, where a reply goes]``.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from datetime import datetime
from random import Random
from typing import Any, NoReturn, Protocol

from celery_sagas.api.errors import Unrecoverable
from celery_sagas.api.flow import Abort, Flow, Restart, SleepCancelled, Wait
from celery_sagas.api.message import Message
from celery_sagas.api.workflow import Workflow
from celery_sagas.programs import kept, sandbox
from celery_sagas.programs.strands import Pending, Strand, Strands, Withdrawn

MOST_AWAITS = 50_000
# Code that catches everything in a loop would never finish being closed.
_MOST_UNWINDINGS = 100
Turn = dict[str, Any]


class RecordMismatch(Unrecoverable):
    """The code asks for something else than an instance's record has."""


class World(Protocol):
    """Where a live turn has its effects. What is returned goes in the record."""

    def call(self, wait: Wait[Any], number: int) -> str: ...

    def set_timeout(self, wait: Wait[Any], name: str | None) -> str: ...

    def step(self, wait: Wait[Any]) -> tuple[Any, Exception | None]: ...

    def withdraw(self, kind: str, id: str) -> None: ...

    def emit(self, method: str, arguments: Any, options: Any, reply_to: Any) -> None: ...


class Machine:
    def __init__(self, workflow: Workflow[Any, Any], key: Any, seed: str, read: kept.Read) -> None:
        self.workflow, self.key, self.is_active = workflow, key, False
        self.now: datetime
        self.turns = self.interruptions = 0
        self.pending: dict[int, Pending] = {}
        self.mailbox: list[tuple[Message, list[Any]]] = []
        # The letter that this turn took last.
        self.last_taken: list[Any] | None = None
        # Set when the code has ended: its result, or the Abort or Restart that it raised.
        self.ending: tuple[Any, BaseException | None] | None = None
        # Set by a harness: everything that the code has shown of itself.
        self.trace: list[Any] | None = None
        self._seed, self._read, self._awaits = seed, read, 0
        self._random: Random | None = None
        self._changes: dict[str, bool] = {}
        self._strands, self._unwindings = Strands(self._withdraw), 0
        # The messages taken that can be replied to, and where a reply to the last one goes.
        self._taken: deque[tuple[Message, Any]] = deque(maxlen=100)
        self._world: World | None = None
        self._did: deque[list[Any]] = deque()
        self._fatal: Exception | None = None
        self._forgotten: str | None = None

    def play(self, given: list[Any], now: datetime, world: World) -> Turn | None:
        """Take a new input. Returns the turn to record, or None if nothing waited for it."""
        self._did = deque()
        if not self._turn(given, now, world):
            return None
        return {"at": now.isoformat(), "in": given, "did": list(self._did)}

    def replay(self, turn: Turn, *, may_end: bool = False) -> None:
        self._did = deque(turn["did"])
        if not self._turn(turn["in"], datetime.fromisoformat(turn["at"]), None):
            self._mismatch(f"an input of the kind {turn['in'][0]!r}", "does not wait for it")
        if self.ending and not may_end:
            self._mismatch(
                kept.described(self._did[0]) if self._did else "it still waiting", "ends"
            )
        if self._did:
            self._mismatch(kept.described(self._did[0]), "waits for " + "; ".join(self.waits()))

    @property
    def is_receiving(self) -> bool:
        return any(each.wait.kind == "receive" for each in self.pending.values())

    def waits(self) -> Iterator[str]:
        for each in self.pending.values():
            named = f' "{each.name}"' if each.name and each.wait.kind != "sleep" else ""
            yield f"{kept.described([each.wait.kind, each.wait.label])}{named} at {each.wait.where}"

    def close(self) -> None:
        """Drop it from memory. Whatever its ``finally`` blocks then do has no effect."""
        self.is_active = False
        # The collector may call this in the middle of a change to the current context.
        Context().run(self._unwind)

    def _unwind(self) -> None:
        with sandbox.entered(self.workflow.__name__, lambda _: None, is_replay=True):
            self._strands.close()
        self.pending = {}

    # What a flow asks of it

    @property
    def random(self) -> Random:
        if self._random is None:
            self._random = Random(f"{self._seed} {self._awaits}")
        return self._random

    def emit(self, method: str, *arguments: Any, **options: Any) -> None:
        if self.trace is not None and self.is_active:
            self.trace.append([f"flow.{method}", sandbox.plain([arguments, options])])
        if self._world is not None and self.is_active:
            to = options.get("to") if method == "reply" else None
            found = (back for m, back in reversed(self._taken) if to is None or m is to)
            try:
                self._world.emit(method, arguments, options, next(found, None))
            except Exception as error:
                # A replay would not raise it, so the code must not get to catch it.
                self._fail(error)

    def changed(self, name: str) -> bool:
        if name not in self._changes and self.is_active:
            entry = ["changed", name, None]
            self._changes[name] = self._world is not None or entry in self._did
            if self._world is not None:
                self._did.append(entry)
            elif self._changes[name]:
                self._did.remove(entry)
        return self._changes.get(name, False)

    def unwinds(self) -> bool:
        self._unwindings += 1
        return self._unwindings <= _MOST_UNWINDINGS

    def forget(self, wait: Wait[Any]) -> None:
        if self.is_active:
            self._forgotten = self._forgotten or f"{wait!r} at {wait.where}"

    # Turns

    def _turn(self, given: list[Any], now: datetime, world: World | None) -> bool:
        self.now, self._world, self.is_active, self.last_taken = now, world, True, None
        try:
            if not self._deliver(*given):
                return False
            self.turns += 1
            while self._strands.ready:
                self._advance(*self._strands.ready.popleft())
        finally:
            self._world, self.is_active = None, False
        while world is None and self._did and self._did[0][0] == "changed":
            self._did.popleft()
        if self._forgotten and not (self.ending and self.ending[1]):
            raise Unrecoverable(
                f"{self._forgotten} was never awaited, so it did nothing. Add await."
            )
        if self.trace is not None:
            ended = self.ending and sandbox.plain([self.ending[0], type(self.ending[1])])
            self.trace += [
                *(e for s in self._strands for e in sandbox.variables(s.coroutine)),
                ["The result", ended],
            ]
        return True

    def _deliver(self, kind: str, *rest: Any) -> bool:
        if kind == "start":
            self.mailbox = [(self._read(*letter[:2]), letter) for letter in rest[1]]
            message = self._take((self._read(*rest[0][:2]), rest[0]))
            self._strands.start(self.workflow.function(Flow(self), message))
        elif kind == "message":
            entry = self._read(*rest[0][:2]), rest[0]
            receiving = (e for e in self.pending.values() if e.wait.kind == "receive")
            if found := next(
                (e for e in receiving if isinstance(entry[0], e.wait.given["cls"])), None
            ):
                if found.id and self._world:
                    self._world.withdraw("receive", found.id)
                self._resume(found, self._take(entry))
            else:
                self.mailbox.append(entry)
        elif kind == "rejected":
            del self.mailbox[rest[0]]
        elif kind == "outcome":
            if (found := self.pending.get(rest[0])) is None or found.wait.kind != "call":
                return False
            self._resume(found, *kept.outcome(found.wait, *rest[1:]))
        elif found := next((e for e in self.pending.values() if e.id == rest[0]), None):
            self._resume(found, None, SleepCancelled(found.name) if kind == "cancelled" else None)
        else:
            return False
        return True

    def _take(self, entry: tuple[Message, list[Any]]) -> Message:
        self._taken.append((entry[0], entry[1][2]))
        self.last_taken = entry[1]
        return entry[0]

    def _resume(self, pending: Pending, value: Any, error: BaseException | None = None) -> None:
        del self.pending[pending.number]
        pending.strand.on = None
        self._strands.ready.append((pending.strand, value, error))

    def _advance(self, strand: Strand, value: Any, error: BaseException | None) -> None:
        strand.part = wait = None
        self.interruptions += error is not None
        try:
            with sandbox.entered(self.workflow.__name__, self._fail, is_replay=self._world is None):
                run, coroutine = strand.variables.run, strand.coroutine
                wait = run(coroutine.send, value) if error is None else run(coroutine.throw, error)
        except StopIteration as stop:
            self._finish(strand, stop.value, None)
        except (Exception, Restart, Withdrawn) as raised:
            if self._fatal is None and sandbox.wants_a_loop(raised):
                raise sandbox.foreign_await(self.workflow.__name__) from raised
            if self._fatal is None and (advice := sandbox.awaited_nothing(raised)):
                raise advice from raised
            self._finish(strand, None, raised)
        else:
            if not isinstance(wait, Wait) or wait.is_awaited:
                raise sandbox.foreign_await(self.workflow.__name__, wait, strand.coroutine)
            wait.is_awaited = True
        if self._fatal is not None:
            raise self._fatal
        if wait is not None:
            self._begin(strand, wait)

    def _finish(self, strand: Strand, result: Any, error: BaseException | None) -> None:
        if self._fatal is not None:
            return
        self.interruptions += strand.join is not None
        self._strands.finish(strand, result, error)
        if strand.join is None:
            if not isinstance(error, Abort | Restart | None):
                raise error
            self.ending = result, error

    def _withdraw(self, pending: Pending) -> None:
        def withdraw(world: World) -> None:
            if pending.id:
                world.withdraw(pending.wait.kind, pending.id)

        del self.pending[pending.number]
        self._entry(pending.wait, "withdrawn", withdraw)

    # Awaits

    def _begin(self, strand: Strand, wait: Wait[Any]) -> None:
        if wait.kind in ("gather", "first"):
            self._strands.fork(strand, wait.given.pop("parts"), is_first=wait.kind == "first")
            return
        self._awaits, self._random = self._awaits + 1, None
        if self._awaits > MOST_AWAITS:
            raise kept.too_long(self.workflow.__name__, f"{MOST_AWAITS:,} awaits")
        if self.trace is not None:
            self.trace.append([f"{wait!r} at {wait.where}", sandbox.plain(wait.given)])
        if wait.kind == "step":
            self._strands.ready.appendleft((strand, *strand.variables.show(self._step, wait)))
        elif wait.kind == "receive" and (early := self._early(wait)):
            self._entry(wait, wait.kind, lambda _: None)
            self._strands.ready.appendleft((strand, self._take(early), None))
        else:
            number, name = self._awaits, self._free_name(wait.given.get("name"))
            id = self._entry(wait, wait.kind, lambda world: _start(world, wait, number, name))
            strand.on = self.pending[number] = Pending(wait, strand, number, id, name)

    def _step(self, wait: Wait[Any]) -> tuple[Any, BaseException | None]:
        raised: list[Exception | None] = [None]

        def run(world: World) -> Any:
            data, raised[0] = world.step(wait)
            return data

        value, error = kept.step_result(wait, self._entry(wait, "step", run))
        return value, error if raised[0] is None else raised[0]

    def _early(self, wait: Wait[Any]) -> tuple[Message, list[Any]] | None:
        cls = wait.given["cls"]
        if not issubclass(cls, self.workflow.receives):
            raise Unrecoverable(
                f"{wait!r} at {wait.where} could never be given a message. Add {cls.__name__} to "
                f"the receives= of {self.workflow.__name__}."
            )
        at = next((n for n, (each, _) in enumerate(self.mailbox) if isinstance(each, cls)), None)
        return None if at is None else self.mailbox.pop(at)

    def _free_name(self, name: str | None) -> str | None:
        """Waits that run side by side may share a name, which their timeouts cannot."""
        if name is None:
            return None
        used = {each.name for each in self.pending.values()}
        numbered = (f"{name[:240]} {n}" for n in range(2, len(used) + 2))
        return next(each for each in (name, *numbered) if each not in used)

    def _entry(self, wait: Wait[Any], kind: str, act: Callable[[World], Any]) -> Any:
        """Do it and record it; or, in a replay, see that the record has it. Returns its data."""
        if self._world is not None:
            self._did.append([kind, wait.label, act(self._world)])
            return self._did[-1][2]
        while self._did and self._did[0][0] == "changed":
            self._did.popleft()
        if not (self._did and kept.is_same(self._did[0], kind, wait)):
            has = (
                kept.described(self._did[0]) if self._did else "nothing more before its next input"
            )
            self._mismatch(has, f"asks for {kept.described([kind, wait.label])} at {wait.where}")
        return self._did.popleft()[2]

    def _mismatch(self, recorded: str, asked: str) -> NoReturn:
        raise RecordMismatch(
            f"{self.workflow.__name__} no longer matches the record of {self.key!r}. At await "
            f"{self._awaits} the record has {recorded}, but the code {asked}. Put the old order "
            'back, or keep it for old instances with "if flow.changed(name):". Then retry.'
        )

    def _fail(self, error: Exception) -> NoReturn:
        self._fatal = self._fatal or error
        raise error


def _start(world: World, wait: Wait[Any], number: int, name: str | None) -> str | None:
    if wait.kind == "call":
        return world.call(wait, number)
    return None if wait.given["due"] is None else world.set_timeout(wait, name)
