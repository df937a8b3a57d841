"""Taking turns between a workflow's coroutine and the parts of its ``gather`` and ``first``."""

from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar, Token, copy_context
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol, TypeVar

from celery_sagas.api.flow import Cancelled, Restart, Wait, discard
from celery_sagas.api.message import Message
from celery_sagas.workflows import sandbox
from celery_sagas.workflows.clean_up import is_clean_up
from celery_sagas.workflows.recorded_values import Taken

_T = TypeVar("_T")


class Variables:
    """The context variables of one strand, which are kept apart from the worker's."""

    __slots__ = ("_lent", "_own")

    def __init__(self, own: Context | None = None) -> None:
        self._own = Context() if own is None else own
        # The worker's values that were lent to the code, with the tokens that take them back.
        self._lent: dict[ContextVar[Any], tuple[Any, Token[Any]]] = {}

    def copy(self) -> "Variables":
        return Variables(self._own.copy())

    def run(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run the workflow's code. Where it has set nothing, it sees the worker's values."""
        return self._own.run(self._lending, copy_context(), function, arguments)

    def show(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run a step in the worker's context, with what the workflow's code has set."""
        tokens = [variable.set(value) for variable, value in self._own.items()]
        try:
            return function(*arguments)
        finally:
            for token in tokens:
                token.var.reset(token)

    def _lending(self, workers: Context, function: Callable[..., _T], arguments: Any) -> _T:
        for variable, value in workers.items():
            if variable not in self._own:
                self._lent[variable] = value, variable.set(value)
        try:
            return function(*arguments)
        finally:
            for variable, (value, token) in list(self._lent.items()):
                if self._own[variable] is value:
                    variable.reset(token)
                    del self._lent[variable]


@dataclass(eq=False, slots=True)
class Strand:
    """The workflow's coroutine, or one part of a ``gather`` or ``first``."""

    coroutine: Coroutine[Any, Any, Any]
    variables: Variables
    join: "_Join | None" = None
    on: "Pending | _Join | None" = None
    # The part, until it has begun.
    part: Any = None
    result: Any = None
    # What it holds that the user's code has not been given yet.
    gains: "list[Gain]" = field(default_factory=list)
    # Whether it is one of the flow's own awaits. If so, only its owner is the user's code.
    is_bare: bool = False
    # The message that it took last, and its latest answer to each ``flow.changed``.
    taken: Taken | None = None
    changes: dict[str, bool] = field(default_factory=dict)
    # The exception whose ``except`` or ``finally`` block it is waiting in.
    handling: BaseException | None = None
    # An abort has let some clean-up finish, and this one is still to be given ``Cancelled``.
    is_doomed: bool = False
    # It lost while in clean-up, after so many acts, and is still to be given ``Cancelled``.
    lost_at: int | None = None

    def frames(self) -> list[FrameType]:
        """Those of its owners and its own, outermost first, while they are suspended."""
        return [*self._owners_frames(), *sandbox.frames(self.coroutine)]

    def is_overdue(self, own_frames: Callable[[Any], Iterable[FrameType]]) -> bool:
        """Whether it has left the clean-up that was spared, and so must be given ``Cancelled``.

        A race may be part of its owner's clean-up, so only a loser's own clean-up counts.
        """
        if (self.lost_at is None and not self.is_doomed) or is_clean_up(own_frames(self.coroutine)):
            return False
        return self.lost_at is not None or not is_clean_up(self._owners_frames())

    def note_cancelled(self) -> None:
        self.is_doomed, self.lost_at = False, None

    def _owners_frames(self) -> list[FrameType]:
        return self.join.owner.frames() if self.join else []


@dataclass(eq=False, slots=True)
class Pending:
    wait: Wait[Any]
    strand: Strand
    number: int
    # Of its call or its timeout.
    id: str | None = None
    # Its timeout's name, and how many waits of the same name came before it.
    name: str | None = None
    namesakes: int = 0
    # Set if its call has failed, but may have had its effect.
    is_unknown: bool = False


# A message that was taken, or a call that succeeded.
Gain = Taken | Pending


@dataclass(eq=False, slots=True)
class _Join:
    owner: Strand
    is_first: bool
    unfinished: int
    strands: list[Strand] = field(default_factory=list)
    # The result or error that its owner gets, once the withdrawn parts have cleaned up.
    outcome: tuple[Any, BaseException | None] | None = None
    # The parts whose results are in that outcome.
    winners: Sequence[Strand] = ()


class Driver(Protocol):
    def withdraw(self, pending: Pending) -> None:
        """The wait is no longer wanted."""

    def spare(self, strand: Strand) -> bool:
        """Let a part that has lost finish its clean-up, if it is in any. Returns whether it is."""

    def hand_over(self, gain: Gain) -> None:
        """The user's code is given it."""

    def drop(self, gain: Gain) -> None:
        """The user's code will never be given it."""


class Strands:
    def __init__(self, driver: Driver) -> None:
        # Those that can go on, each with the value or the error that its await gives.
        self.ready: deque[tuple[Strand, Any, BaseException | None]] = deque()
        self._unfinished: dict[Strand, None] = {}
        self._driver = driver

    def __iter__(self) -> Iterator[Strand]:
        return iter(self._unfinished)

    def start(self, coroutine: Coroutine[Any, Any, Any], taken: Taken) -> None:
        self._unfinished[strand := Strand(coroutine, Variables(), taken=taken)] = None
        self.ready.append((strand, None, None))

    def fork(self, owner: Strand, parts: Sequence[Awaitable[Any]], *, is_first: bool) -> None:
        if not parts:
            self.ready.appendleft((owner, (), None))
            return
        owner.on = join = _Join(owner, is_first, len(parts))
        for part in parts:
            strand = Strand(_awaiting(part), owner.variables.copy(), join, part=part)
            strand.is_bare = isinstance(part, Wait)
            strand.taken, strand.changes = owner.taken, dict(owner.changes)
            join.strands.append(strand)
        self._unfinished |= dict.fromkeys(join.strands)
        self.ready.extendleft((each, None, None) for each in reversed(join.strands))

    def next(self) -> tuple[Strand, Any, BaseException | None] | None:
        """The next one to go on. If it is the user's code, it is given what it has gained."""
        while self.ready:
            strand = (found := self.ready.popleft())[0]
            if strand in self._unfinished:
                if not strand.is_bare:
                    gains, strand.gains = strand.gains, []
                    for gain in gains:
                        self._driver.hand_over(gain)
                return found
        return None

    def finish(self, strand: Strand, result: Any, error: BaseException | None) -> None:
        del self._unfinished[strand]
        if (join := strand.join) is None:
            return
        strand.result, join.unfinished = result, join.unfinished - 1
        if join.outcome is None and (error is not None or join.is_first):
            join.winners = [strand]
            self._settle(join, result, error)
        elif join.outcome is None and not join.unfinished:
            join.winners = join.strands
            self._settle(join, tuple(each.result for each in join.strands), None)
        elif join.outcome is not None:
            # As in a finally block, an error in the clean-up replaces what was on its way.
            is_clean = error is None or isinstance(error, Cancelled)
            self._settle(join, *(join.outcome if is_clean else (None, error)))

    def cancel(self, spared: Collection[int]) -> None:
        """Raise ``Cancelled`` at every await but those with these numbers, the innermost first."""
        for strand in list(self._unfinished):
            strand.is_doomed = bool(spared)
            if isinstance(strand.on, _Join):
                if not (spared and is_clean_up(strand.frames())):
                    strand.on.outcome = None, Cancelled()
            elif not (strand.on and strand.on.number in spared):
                self._interrupt(strand)

    def errors(self) -> Iterator[BaseException]:
        """The exceptions that are on their way, held up by an await in some clean-up."""
        for strand in self._unfinished:
            if strand.handling is not None:
                yield strand.handling
            if isinstance(strand.on, _Join) and strand.on.outcome and strand.on.outcome[1]:
                yield strand.on.outcome[1]

    def close(self) -> None:
        """Leave no circle of references: the collector seldom looks at what has been cached."""
        for strand in reversed(self._unfinished):
            with suppress(Exception, Restart, Cancelled):
                _discard(strand)
            for part in strand.on.strands if isinstance(strand.on, _Join) else ():
                part.join, part.gains = None, []
            strand.on = strand.join = strand.handling = None
            strand.gains = []
        self._unfinished = {}
        self.ready.clear()
        vars(self).pop("_driver", None)

    def _settle(self, join: _Join, result: Any, error: BaseException | None) -> None:
        was_open, join.outcome = join.outcome is None, (result, error)
        for strand in join.strands if was_open else ():
            if strand in self._unfinished:
                self._stop(strand, join)
        if not join.unfinished:
            self._pass_up(join, set(join.winners) if error is None else set())
            join.owner.on = None
            self.ready.append((join.owner, result, error))

    def _pass_up(self, join: _Join, winners: set[Strand]) -> None:
        owner, before = join.owner, join.owner.taken
        for strand in join.strands:
            if strand in winners:
                owner.gains += strand.gains
            else:
                self._drop_gains(strand)
        taken = (each.taken for each in winners if each.taken and each.taken is not before)
        owner.taken = max(taken, key=lambda each: each.order, default=before)

    def _stop(self, strand: Strand, join: _Join) -> None:
        if strand.part is None and self._driver.spare(strand):
            return
        if isinstance(strand.on, _Join):
            if strand.on.outcome is None:
                self._settle(strand.on, None, Cancelled())
            else:
                strand.on.outcome = None, Cancelled()
        elif strand.part is None:
            self._interrupt(strand)
        else:
            # It has not begun, and is passed over when its turn comes.
            _discard(strand)
            del self._unfinished[strand]
            join.unfinished -= 1

    def _interrupt(self, strand: Strand) -> None:
        if isinstance(strand.on, Pending):
            self._driver.withdraw(strand.on)
            strand.on = None
        else:
            self.ready = deque(each for each in self.ready if each[0] is not strand)
            self._drop_gains(strand)
        self.ready.append((strand, None, Cancelled()))

    def _drop_gains(self, strand: Strand) -> None:
        gains, strand.gains = strand.gains, []
        for gain in gains:
            self._driver.drop(gain)


async def _awaiting(part: Awaitable[Any]) -> Any:
    return await part


def _discard(strand: Strand) -> None:
    discard(strand.part)
    strand.variables.run(strand.coroutine.close)


class Pendings:
    """The awaits that have begun and not ended, by number, by id and by the message awaited."""

    def __init__(self) -> None:
        self.by_number: dict[int, Pending] = {}
        self.by_id: dict[str, Pending] = {}
        self.receiving: dict[type[Message], dict[int, Pending]] = {}
        self._names: set[str] = set()
        # For each name, how many of its numbered forms are known to be in use.
        self._in_use: dict[str, int] = {}

    def __iter__(self) -> Iterator[Pending]:
        return iter(self.by_number.values())

    def add(self, pending: Pending) -> None:
        """Waits that run side by side may share a name, so their timeouts are numbered."""
        self.by_number[pending.number], given = pending, pending.wait.given
        if pending.wait.kind == "receive":
            self.receiving.setdefault(given["cls"], {})[pending.number] = pending
        if (name := given.get("name")) is not None:
            count = self._in_use.get(name, 0)
            while (numbered := f"{name[:240]} {count + 1}" if count else name) in self._names:
                count += 1
            pending.name, pending.namesakes, self._in_use[name] = numbered, count, count + 1
            self._names.add(numbered)

    def identify(self, pending: Pending, id: str | None) -> None:
        self.by_id.pop(pending.id or "", None)
        pending.id = id
        if id is not None:
            self.by_id[id] = pending

    def remove(self, pending: Pending) -> None:
        del self.by_number[pending.number]
        self.by_id.pop(pending.id or "", None)
        given = pending.wait.given
        if pending.wait.kind == "receive":
            del self.receiving[given["cls"]][pending.number]
            if not self.receiving[given["cls"]]:
                del self.receiving[given["cls"]]
        if pending.name is not None:
            self._names.remove(pending.name)
            self._in_use[given["name"]] = min(self._in_use[given["name"]], pending.namesakes)

    def receiver_of(self, message: Message) -> Pending | None:
        """The oldest ``receive`` that would take the message."""
        waiting = (each for cls, each in self.receiving.items() if isinstance(message, cls))
        oldest = [next(iter(each.values())) for each in waiting]
        return min(oldest, key=lambda each: each.number, default=None)
