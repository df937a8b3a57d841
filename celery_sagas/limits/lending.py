"""Finding the calls that a saga keeps waiting by holding a place, and so may lend that place to.

A saga that holds a place waits for its own calls and for those of its descendants. If one of those
waits for a limit whose places are all held by sagas, it waits for what these wait for too.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from celery_sagas.api.calls import Ceilings
from celery_sagas.limits.statements import LimitRows


class WaitingJobs(NamedTuple):
    """Waiting jobs of one share, which were called from under one holder."""

    holder: str
    share: str


class Waits:
    """Who waits for whom, read as far as it is needed. A holder is the job of a placed saga."""

    def __init__(self, rows: LimitRows) -> None:
        self._rows = rows
        self._awaited: dict[str, list[tuple[str, str]]] = {}
        self._children: defaultdict[str, list[str]] = defaultdict(list)
        self._holders: dict[str, dict[str, str]] = {}
        self._ceilings: dict[str, Ceilings] = {}

    def holders(self, limit: str) -> dict[str, str]:
        """Return the limit's holders, with their shares."""
        if limit not in self._holders:
            self._holders[limit] = self._rows.sagas(limit)
        return self._holders[limit]

    def read(self, holders: Sequence[str]) -> None:
        if new := [each for each in holders if each not in self._awaited]:
            self._awaited |= {each: [] for each in new}
            awaited, children = self._rows.below(new)
            for holder, limit, share in sorted(map(tuple, awaited)):
                self._awaited[holder].append((limit, share))
            for holder, child in children:
                self._children[holder].append(child)

    def wanted_by(self, holder: str, limit: str) -> Iterator[WaitingJobs]:
        """Yield what the holder waits for in that limit, the nearest first."""
        seen, nearest = {holder}, [holder]
        while nearest:
            self.read(nearest)
            for each in nearest:
                yield from (
                    WaitingJobs(each, s) for name, s in self._awaited[each] if name == limit
                )
            behind = {child for each in nearest for child in self._children[each]}
            for name, share in {place for each in nearest for place in self._awaited[each]}:
                behind.update(self._in_the_way(name, share))
            nearest = sorted(behind - seen)
            seen |= behind

    def _in_the_way(self, limit: str, share: str) -> list[str]:
        """Return the holders that leave a job of that share no place."""
        if not (holders := self.holders(limit)):
            return []
        if limit not in self._ceilings:
            self._ceilings[limit] = self._rows.read(limit).ceilings
        ceilings = self._ceilings[limit]
        if ceilings.concurrency and len(holders) >= ceilings.concurrency:
            return list(holders)
        mates = [id for id, theirs in holders.items() if theirs == share]
        most = ceilings.concurrency_per_share
        return mates if most and len(mates) >= most else []
