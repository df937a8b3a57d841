"""The generators behind ``flow.random``, which give new values once a rewind has undone work.

A provider that has refunded a charge would take the same idempotency key for a repeat, and skip
the new charge. A value from before a step that is kept cannot be new, so the record says which
calls were given one, and the rewind is refused.
"""

import re
from collections.abc import Sequence
from random import Random
from typing import NamedTuple
from uuid import UUID
from weakref import WeakKeyDictionary

from celery_sagas.workflows.digests import canonical

# A lookahead, since a longer key may have hex digits on either side.
_UUID = re.compile("(?=([0-9a-f]{12}4[0-9a-f]{19}))")


class Point(NamedTuple):
    """How far the code has got. The awaits come first, since only they outlast a rewind."""

    awaits: int
    turn: int = 0
    # How many of that turn's entries have been passed, and how much was sent since the last.
    entries: int = 0
    sent: int = 0


# The four numbers of the point from which values are new, and then the number of that rewind.
Renewal = tuple[int, int, int, int, int]


class Chance:
    def __init__(self, seed: str, renewals: Sequence[Renewal]) -> None:
        self._seed, self._rewind = seed, 0
        self.ahead = sorted(renewals)
        self._current: Random | None = None
        # The code may keep a generator across awaits. Each has the number of awaits before it.
        self._given: WeakKeyDictionary[Random, int] | None = None
        if renewals:
            self._given = WeakKeyDictionary()
        # For each UUID, in hex: the number of the first await after it was drawn.
        self._uuids: dict[str, int] = {}

    def generator(self, awaits: int) -> Random:
        if self._current is None:
            self._current = Random(self._seed_after(awaits))
            if self._given is not None:
                self._given[self._current] = awaits
        return self._current

    def uuid(self, awaits: int, *, is_replayed: bool) -> UUID:
        drawn = UUID(int=self.generator(awaits).getrandbits(128), version=4)
        if is_replayed:
            self._uuids[drawn.hex] = awaits + 1
        return drawn

    def await_after_key_in(self, target: object) -> int | None:
        """Return the first await after the oldest UUID in a call's arguments or headers."""
        if not self._uuids:
            return None
        text = canonical(target, with_options=True).replace("-", "").lower()
        return min(filter(None, map(self._uuids.get, _UUID.findall(text))), default=None)

    def drop_generator(self) -> None:
        self._current = None

    def reach(self, point: Point) -> None:
        """Seed every generator anew at each renewal up to that point."""
        while self.ahead and self.ahead[0][:4] <= point:
            self._rewind = max(self._rewind, self.ahead.pop(0)[4])
            for generator, awaits in (self._given or {}).items():
                generator.seed(self._seed_after(awaits))

    def has_drawn_since_last_renewal(self) -> bool:
        return not self.ahead and any(
            generator.getstate() != Random(self._seed_after(awaits)).getstate()
            for generator, awaits in (self._given or {}).items()
        )

    def _seed_after(self, awaits: int) -> str:
        return f"{self._seed} {awaits}" + (f" {self._rewind}" if self._rewind else "")


def after_cut(renewals: Sequence[Renewal], cut: Point, void: Sequence[int]) -> list[Renewal]:
    """Return the renewals for a record that is cut there, and loses the ``void`` turns.

    One that is past the cut stays with its await, so that no rewind brings an old value back.
    """
    moved: list[Renewal] = []
    for awaits, turn, entries, sent, rewind in renewals:
        point = Point(awaits, turn - sum(each < turn for each in void), entries, sent)
        moved.append((*(point if point <= cut else max(cut, Point(awaits))), rewind))
    return moved
