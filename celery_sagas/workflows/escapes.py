"""Where each exception in a workflow came from, and whether clean-up has run since."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from opcode import opmap

from celery_sagas.api.errors import Rejected
from celery_sagas.api.flow import Abort
from celery_sagas.steps.record import Cut
from celery_sagas.workflows.recorded_values import Taken
from celery_sagas.workflows.strands import Pending


@dataclass(eq=False, slots=True)
class Origin:
    error: Exception
    # Where to go on from, for the await or the code that raised it to run again.
    cut: Cut
    # How many awaits had begun and how much had been sent, all told, when it was raised.
    acts: int
    # Set if the record's input raised it, at this await.
    pending: Pending | None = None
    # For a step that has just run: its own exception, which has the traceback.
    original: Exception | None = None
    # The message that the part which raised it had taken in the same turn.
    taken: Taken | None = None
    # Whether a call, a sleep or a step raised it, or raised the error that it wraps.
    is_of_await: bool = True


class Origins:
    def __init__(self) -> None:
        self._known: dict[int, Origin] = {}
        # Those that steps or the code raised in this turn. Another attempt might not meet them.
        self.fresh: list[Origin] = []

    def note(self, origin: Origin) -> None:
        if self._known.setdefault(id(origin.error), origin) is origin and origin.pending is None:
            self.fresh.append(origin)

    def note_raised(self, error: Exception, cut: Cut, acts: int, taken: Taken | None) -> None:
        """Note an error of the code. One that wraps an await's error comes from that await."""
        if id(error) in self._known:
            return
        if not isinstance(error, Abort | Rejected) and (inner := self._wrapped_by(error, acts)):
            taken = taken if inner in self.fresh else None
            self.note(replace(inner, error=error, original=None, taken=taken))
        else:
            self.note(Origin(error, cut, acts, taken=taken, is_of_await=False))

    def _wrapped_by(self, error: BaseException, acts: int) -> Origin | None:
        """Find the await's error among the causes and contexts.

        A bug in an ``except`` block has a context too. If the block has done anything, such as
        call a fallback, a retry must go on from the bug and not repeat that.
        """
        seen, links = set(), [(error, True)]
        while links:
            each, is_meant = links.pop()
            if origin := self._known.get(id(each)):
                if origin.is_of_await and (is_meant or origin.acts == acts):
                    return origin
            elif id(each) not in seen:
                seen.add(id(each))
                if each.__context__ is not None:
                    links.append((each.__context__, is_meant and _is_raised_by_hand(each)))
                if each.__cause__ is not None:
                    links.append((each.__cause__, is_meant))
        return None

    def of(self, error: BaseException) -> Origin:
        return self._known[id(error)]

    def errors(self) -> list[Exception]:
        """Return every error that the code has met so far."""
        return [origin.error for origin in self._known.values()]


def _is_raised_by_hand(error: BaseException) -> bool:
    """Whether a ``raise`` statement in one of the workflow's own coroutines raised it."""
    if (last := error.__traceback__) is None:
        return False
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    return bool(is_async) and code.co_code[last.tb_lasti] == opmap["RAISE_VARARGS"]


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, and those that were being handled when it was raised."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__
