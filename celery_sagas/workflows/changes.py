"""What ``flow.changed`` answers in one instance."""

import sys
from collections.abc import Callable
from types import FrameType

from celery_sagas.workflows.strands import Strand

# The whole stack of calling lines.
CallStack = tuple[tuple[str, int], ...]


def place_in(strand: Strand) -> CallStack:
    """Where the strand is now, whether it is running or suspended."""
    frames = strand.frames()
    if getattr(strand.coroutine, "cr_running", False):
        running: list[FrameType] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not frames[-1]:
            running.append(frame)
            frame = frame.f_back
        frames += reversed(running)
    return tuple((each.f_code.co_filename, each.f_lineno) for each in frames)


class Changes:
    def __init__(self) -> None:
        # For each change: the place that first asked, and that place's latest answer.
        self._places: dict[str, CallStack] = {}
        self.answers: dict[str, bool] = {}
        # Those that have been answered with False, now or in an earlier round.
        self.declined: set[str] = set()

    def answer(self, name: str, strand: Strand, ask: Callable[[], bool]) -> bool:
        """Only the first place asks afresh, so that a pair of uses agrees within each part."""
        if strand.changes.get(name):
            return True
        place = place_in(strand)
        if self._places.setdefault(name, place) == place:
            self.answers[name] = strand.changes[name] = self.answers.get(name) or ask()
            self.declined.update(() if self.answers[name] else [name])
        return strand.changes.get(name, self.answers[name])
