"""What a woken worker does: claim ready rows and handle them, for a short while."""

import gc
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial

from celery_sagas.api.ids import new_id
from celery_sagas.engine import crash
from celery_sagas.engine.recovery import summary
from celery_sagas.engine.rows import Lessee, MessageRow, StoredMessage, TaskRow
from celery_sagas.engine.writes import LEASE
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.tasks.inline import InlineRows
from celery_sagas.tasks.publishing import relay
from celery_sagas.worker.claim import Claim, Shared
from celery_sagas.worker.pace import BusySagas, Floor, Pace
from celery_sagas.worker.upkeep import Upkeep

logger = logging.getLogger("celery_sagas")

# How long a wake-up works before it gives its pool slot back to the app's own tasks.
_TURN_SECONDS = 0.5
# During a backlog, lanes that have waited for _PATIENCE get this long between two of its batches.
_FAIR_SECONDS = 0.16
_PATIENCE = timedelta(seconds=0.05)
# How many times a claim may also take the older rows that its own rows must follow.
_PULLS = 2
# The batch size during a backlog, unless sagas_batch_size is set. A larger one would gain little.
_BACKLOG_BATCH = 250
# A lane that is served out of turn gains nothing if its rows must wait for older rows of another
# lane. If most of a claim must, and more than this many rows, the lane is skipped for some rounds.
_TOLERATED_FOLLOWERS, _SKIPPED_ROUNDS = 10, 8
# More objects than a full batch of small messages keeps.
_YOUNG_OBJECTS = 50_000


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A batch's objects all live until its commit. Collecting garbage meanwhile frees none of them,
    but counts them as old, which brings on a walk of the whole process every few batches.
    """
    young, *older = gc.get_threshold()
    if raises := 0 < young < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        if raises:
            gc.set_threshold(young, *older)


@contextmanager
def until_outage() -> Iterator[None]:
    """End the block quietly if the database is away. The dispatcher wakes us again."""
    try:
        yield
    except Exception as error:
        if fault_of(error) is None:
            raise
        logger.warning("Messages wait for the database: %s", summary(error))


class Loop:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.pace = Pace()
        self._shared = Shared(runtime, BusySagas(runtime.stopwatch))
        self._floor = Floor(runtime.stopwatch)
        # Each lane's pace, for when it is claimed out of turn. The longest unserved comes first.
        self._lanes: OrderedDict[int, Pace] = OrderedDict()
        self._skipped: dict[int, int] = {}
        self._has_backlog = self._spent = self._looks_for_inline_calls = False
        # Whether inline calls may be waiting. ``PoolProcess`` clears this when it leases them.
        self.has_inline_calls = False

    def work(self, outbox: bool = False) -> None:
        """One wake-up's turn. It ends early if there are inline calls to run."""
        deadline = self.runtime.stopwatch() + _TURN_SECONDS
        with until_outage():
            if outbox:
                self._looks_for_inline_calls = self.runtime.runs_inline
                self._floor.drop()
                self._relay()
            while self.step():
                if self._spent or self.has_inline_calls or self.runtime.stopwatch() > deadline:
                    self.runtime.publisher.wake()
                    return

    def step(self) -> bool:
        """Handle the oldest rows, then other lanes' share. Returns whether more is likely."""
        runtime, floor, token = self.runtime, self._floor, new_id()
        self._shared.take_back_deaths()
        size, self._spent = self.pace.claim_size(self._largest_claim()), False
        with runtime.connect_for_queue() as store:
            answer = floor.look(store.sql)
            lanes = Upkeep(store.sql).waiting_lanes(_PATIENCE) if self._has_backlog else ()
            looks, self._looks_for_inline_calls = self._looks_for_inline_calls, False
            inline_calls = InlineRows(store.sql).any_ready() if looks else ()
            rows = store.messages.claim(token, self._lease(self.pace), size, floor.at)
        self.has_inline_calls |= any(inline_calls)
        oldest = min((row.available_at for row in rows if row.available_at), default=None)
        floor.found(oldest, answer)
        self._has_backlog = full = len(rows) == size
        if not rows:
            return False
        if full:
            runtime.publisher.wake()
        more = self.handle(Claim(self._shared, self.pace, token, pulls=_PULLS), rows)
        if full:
            served = {row.lane for row in rows}
            self._serve_waiting_lanes({lane: first for lane, first in lanes if lane not in served})
        return full or more

    def handle_claimed(self, token: str, *rows: StoredMessage) -> None:
        """Handle at once rows that the caller has claimed, and nothing else."""
        claim = Claim(self._shared, self.pace, token)
        if self.handle(claim, list(rows)) or claim.held.has_inline_calls:
            self.runtime.publisher.wake(claim.held.has_inline_calls)

    def handle_unstored(
        self,
        outcomes: list[MessageRow],
        store: Callable[[str], list[StoredMessage]],
        lessee: Lessee | None,
    ) -> list[TaskRow]:
        """Handle the outcomes of inline calls. Returns the next calls that the lessee now holds.

        If they must have rows after all, ``store`` is given the token to claim those under.
        """
        claim = Claim(self._shared, self.pace, token := new_id())
        with until_outage():
            with _collecting_seldom():
                claim.run_unstored(outcomes, partial(store, token), lessee)
            if self._follow_up(claim):
                self.runtime.publisher.wake()
        return claim.held.leased

    def handle(self, claim: Claim, rows: list[StoredMessage]) -> bool:
        """Run a claim's rows through their handlers. Returns whether that left more to do."""
        crash.reach("claimed", rows)
        with _collecting_seldom():
            claim.run(rows)
        return self._follow_up(claim)

    def _follow_up(self, claim: Claim) -> bool:
        held, self._spent = claim.held, self._spent or claim.spent
        self.has_inline_calls |= held.has_inline_calls
        if held.freed or held.handed_back:
            self._floor.drop()
        if held.handed_back:
            self.runtime.publisher.wake()
        if held.filled_outbox:
            self._relay()
        return held.made_ready or held.handed_back

    def _serve_waiting_lanes(self, waiting: dict[int, datetime]) -> None:
        runtime, deadline = self.runtime, self.runtime.stopwatch() + _FAIR_SECONDS
        skipped = self._skipped.copy().items()
        self._skipped = {lane: turns - 1 for lane, turns in skipped if turns and lane in waiting}
        wanted = waiting.keys() - self._skipped.keys()
        known = [lane for lane in list(self._lanes) if lane in wanted]
        for lane in [*wanted.difference(known), *known]:
            if self._spent or runtime.stopwatch() > deadline:
                return
            pace, token = self._lanes.pop(lane, None) or Pace(), new_id()
            self._lanes[lane], size = pace, pace.claim_size(self._largest_claim())
            with runtime.connect_for_queue() as store:
                rows = store.messages.claim(token, self._lease(pace), size, waiting[lane], lane)
            if rows:
                claim = Claim(self._shared, pace, token, pulls=_PULLS, in_turn=False)
                self.handle(claim, rows)
                if len(rows) == size and claim.followers > max(_TOLERATED_FOLLOWERS, size / 2):
                    self._skipped[lane] = _SKIPPED_ROUNDS

    def _largest_claim(self) -> int:
        settings = self.runtime.settings
        adapts = self._has_backlog and "batch_size" not in settings.model_fields_set
        return _BACKLOG_BATCH if adapts else settings.batch_size

    def _lease(self, pace: Pace) -> timedelta:
        # A test's clock does not run on while the machine is slow.
        return LEASE if self.runtime.clock else pace.lease()

    def _relay(self) -> None:
        if relay(self.runtime):
            self.runtime.publisher.wake(outbox=True)
