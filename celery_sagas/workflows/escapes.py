"""Where each exception in a workflow came from, and whether clean-up has run since."""

from collections.abc import Iterator
from dataclasses import dataclass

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


class Origins:
    def __init__(self) -> None:
        self._known: dict[int, Origin] = {}
        # Those that steps or the code raised in this turn. Another attempt might not meet them.
        self.fresh: list[Origin] = []

    def note(self, origin: Origin) -> None:
        if self._known.setdefault(id(origin.error), origin) is origin and origin.pending is None:
            self.fresh.append(origin)

    def of(self, error: BaseException) -> Origin:
        return self._known[id(error)]

    def errors(self) -> list[Exception]:
        """Return every error that the code has met so far."""
        return [origin.error for origin in self._known.values()]


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, and those that were being handled when it was raised."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__
