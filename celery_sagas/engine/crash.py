"""Named points between the steps of handling, where fault tests stop a worker."""

from collections.abc import Callable
from typing import Literal, get_args

Point = Literal[
    # Handling messages, timeouts, satellite requests and call outcomes.
    "claimed",
    "before_commit",
    "committed",
    # Giving timeouts their message rows.
    "before_staging_commit",
    "staged",
    # Publishing the outbox: tasks, undos, reports and messages for other endpoints.
    "outbox_claimed",
    "published",
    # Running a called task under its lease.
    "leased",
    "ran",
    # Taking in an envelope, a call's outcome or a satellite request.
    "received",
    "stored",
    "before_acknowledge",
]
POINTS: tuple[Point, ...] = get_args(Point)

# Given the point's name and the rows in hand. It is None outside tests.
hook: Callable[[Point, object], None] | None = None


def reach(point: Point, rows: object = ()) -> None:
    if hook is not None:
        hook(point, rows)
