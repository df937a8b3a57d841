"""Taking turns between a workflow's coroutine and the parts of its ``gather`` and ``first``."""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from celery_sagas.api.flow import Restart, Wait, discard
from celery_sagas.programs.variables import Variables


class Withdrawn(BaseException):
    """Raised in the other parts of a ``first`` or a failed ``gather``."""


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


@dataclass(eq=False, slots=True)
class Pending:
    wait: Wait[Any]
    strand: Strand
    number: int
    # Of its call or its timeout; and that timeout's name.
    id: str | None
    name: str | None = None


@dataclass(eq=False, slots=True)
class _Join:
    owner: Strand
    is_first: bool
    unfinished: int
    strands: list[Strand] = field(default_factory=list)
    # The result or error that its owner gets, once the withdrawn parts have cleaned up.
    outcome: tuple[Any, BaseException | None] | None = None


class Strands:
    """``withdraw`` is told of each pending wait that is no longer wanted."""

    def __init__(self, withdraw: Callable[[Pending], None]) -> None:
        # Those that can go on, each with the value or the error that its await gives.
        self.ready: deque[tuple[Strand, Any, BaseException | None]] = deque()
        self._unfinished: dict[Strand, None] = {}
        self._withdraw = withdraw

    def __iter__(self) -> Iterator[Strand]:
        return iter(self._unfinished)

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._unfinished[strand := Strand(coroutine, Variables())] = None
        self.ready.append((strand, None, None))

    def fork(self, owner: Strand, parts: Sequence[Awaitable[Any]], *, is_first: bool) -> None:
        if not parts:
            self.ready.appendleft((owner, (), None))
            return
        owner.on = join = _Join(owner, is_first, len(parts))
        join.strands = [Strand(_awaiting(e), owner.variables.copy(), join, part=e) for e in parts]
        self._unfinished |= dict.fromkeys(join.strands)
        self.ready.extendleft((each, None, None) for each in reversed(join.strands))

    def finish(self, strand: Strand, result: Any, error: BaseException | None) -> None:
        del self._unfinished[strand]
        if (join := strand.join) is None:
            return
        strand.result, join.unfinished = result, join.unfinished - 1
        if join.outcome is None and (error is not None or join.is_first):
            self._settle(join, result, error)
        elif join.outcome is None and not join.unfinished:
            self._settle(join, tuple(each.result for each in join.strands), None)
        elif join.outcome is not None:
            # As in a finally block, an error in the clean-up replaces what was on its way.
            is_clean = error is None or isinstance(error, Withdrawn)
            self._settle(join, *(join.outcome if is_clean else (None, error)))

    def close(self) -> None:
        """Leave no circle of references: the collector seldom looks at what has been cached."""
        for strand in reversed(self._unfinished):
            with suppress(Exception, Restart):
                _discard(strand)
            strand.on = strand.join = None
        self._unfinished, self._withdraw = {}, lambda _: None
        self.ready.clear()

    def _settle(self, join: _Join, result: Any, error: BaseException | None) -> None:
        was_open, join.outcome = join.outcome is None, (result, error)
        for strand in join.strands if was_open else ():
            if strand in self._unfinished:
                self._stop(strand, join)
        if not join.unfinished:
            join.owner.on = None
            self.ready.append((join.owner, result, error))

    def _stop(self, strand: Strand, join: _Join) -> None:
        if isinstance(strand.on, _Join):
            self._settle(strand.on, None, Withdrawn())
            return
        if strand.on is None:
            self.ready = deque(each for each in self.ready if each[0] is not strand)
        else:
            self._withdraw(strand.on)
            strand.on = None
        if strand.part is None:
            self.ready.append((strand, None, Withdrawn()))
        else:
            _discard(strand)
            del self._unfinished[strand]
            join.unfinished -= 1


async def _awaiting(part: Awaitable[Any]) -> Any:
    return await part


def _discard(strand: Strand) -> None:
    discard(strand.part)
    strand.variables.run(strand.coroutine.close)
