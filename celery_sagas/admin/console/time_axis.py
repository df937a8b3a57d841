"""Where a workflow's steps lie on the time axis of its page."""

from collections.abc import Sequence
from datetime import datetime

from celery_sagas.steps.models import Step

# In percent of the axis, so that a step of no length can be seen.
_NARROWEST = 0.6


class TimeAxis:
    """It runs from the first step's call to the last one's end, or to now if one is unfinished."""

    def __init__(self, steps: Sequence[Step], now: datetime) -> None:
        self.start = min(each.called_at for each in steps)
        self._end = max(each.ended_at or now for each in steps)
        self.seconds = max((self._end - self.start).total_seconds(), 0.0)

    def bars(self, step: Step) -> list[tuple[str, float, float]]:
        """Return the style, left edge and width of the step's wait in the queue and of its run."""
        end = step.ended_at or self._end
        started = end if step.status == "queued" else step.started_at or step.called_at
        style = "waiting" if step.kind in ("sleep", "receive") else "running"
        style = step.status if step.status in ("failed", "withdrawn") else style
        spans = [("queued", step.called_at, started)] * (started > step.called_at)
        spans += [(style, started, end)] * (step.status != "queued")
        return [(style, *self._placed(left, right)) for style, left, right in spans]

    def _placed(self, *moments: datetime) -> tuple[float, float]:
        left, right = (
            100 * (e - self.start).total_seconds() / (self.seconds or 1) for e in moments
        )
        width = max(right - left, _NARROWEST)
        return round(min(left, 100 - width), 2), round(width, 2)
