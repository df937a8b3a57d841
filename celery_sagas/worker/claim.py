"""Seeing a set of claimed rows through: routing them, and applying the recovery table."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from celery_sagas.api.errors import SagasError
from celery_sagas.engine import recovery
from celery_sagas.engine.recovery import RECOVERY, Trouble
from celery_sagas.engine.route import Routed, route
from celery_sagas.engine.rows import Address, Lessee, MessageRow, StoredMessage
from celery_sagas.lookups import indexing
from celery_sagas.messages import order
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of
from celery_sagas.worker.batch import Batch, Failure
from celery_sagas.worker.holding import Holding
from celery_sagas.worker.pace import BusySagas, Pace
from celery_sagas.worker.watchdog import Watch, is_late

# Rows to run in one transaction.
Group = list[StoredMessage]

# Well inside the lease, so that rows are handed back before anyone takes us for dead.
_HOLD_SECONDS = 0.3


@dataclass
class Shared:
    """What the claims of one process have in common."""

    runtime: Runtime
    busy: BusySagas
    # Suspects run one at a time: in a thread pool, a crash would count against all of them.
    running_alone: threading.Lock = field(default_factory=threading.Lock)
    # Rows that were charged a death in advance, by a run that this process survived.
    survived: list[int] = field(default_factory=list)

    def take_back_deaths(self) -> None:
        """Undo the deaths that were counted in advance. In an outage, the next call does it."""
        with suppress(IndexError):
            while self._take_back(self.survived.pop()):
                pass

    def _take_back(self, seq: int) -> bool:
        try:
            self.runtime.transact_in_worker(lambda store: store.messages.take_back_death([seq]))
        except Exception:
            self.survived.append(seq)
            return False
        return True


class Claim:
    def __init__(
        self, shared: Shared, pace: Pace, token: str, *, pulls: int = 0, in_turn: bool = True
    ) -> None:
        """``pulls`` is how many times it may claim older rows that its own must follow."""
        self._shared = shared
        self._runtime = shared.runtime
        self._pace = pace
        self._pulls = pulls
        self._most_pulled = shared.runtime.settings.batch_size
        self._in_turn = in_turn
        self.held = Holding(shared.runtime, token)
        self._watch = Watch(shared.runtime, token, self.held.give_up)
        # Set when the wake-up that runs this should end, and leave the rest to a new one.
        self.spent = False
        # How many of its messages each had to pull an older row forward.
        self.followers = 0

    def run(self, rows: Group) -> None:
        """Handle the rows. Raises only in an outage, and the rows' leases then run out."""
        self._most_pulled = max(self._most_pulled, len(rows))
        with self._watch.watched():
            self._run_groups(_groups(self.held.without_running(rows)))

    def run_unstored(
        self, outcomes: list[MessageRow], store: Callable[[], Group], lessee: Lessee | None
    ) -> None:
        """Handle the outcomes of inline calls in the transaction that ends their jobs.

        If that fails, ``store`` gives them rows under this claim, and they go on like any others.
        """
        runtime = self._runtime
        unstored = (StoredMessage.unstored(row, n) for n, row in enumerate(outcomes, 1))
        rows = [route(runtime.registry, row) for row in unstored]
        if self._shared.busy.among(rows):
            return self.run(store())

        @cache
        def stored() -> dict[str | None, StoredMessage]:
            found = {row.call_id: row for row in store()}
            for each in rows if found else ():
                each.row = found[each.row.call_id]
                self.held.routed[each.row.seq] = each
            return found

        def give_up(row: StoredMessage, problem: str) -> None:
            self.held.give_up(stored().get(row.call_id, row), problem)

        self._watch = Watch(runtime, self.held.token, give_up)
        batch = Batch(runtime, self.held.token, self._watch, rows, lessee)
        with self._watch.watched():
            if (failure := self._try(batch)) is None:
                return None
            if stored() and failure.culprit:
                return self._run_groups(self._recover(rows, failure, batch.last_seconds))
            return self._run_groups(_groups(list(stored().values())))

    def _run_groups(self, first: list[Group]) -> None:
        groups = deque(filter(None, first))
        while groups:
            if self.spent or self.held.since_progress() > _HOLD_SECONDS:
                self.held.hand_back([row for group in groups for row in group])
                return
            group = groups.popleft()
            suspect = any(row.claims > 1 for row in group)
            rest = self._run_suspects(group) if suspect else self._run(group)
            groups.extendleft(reversed([each for each in rest if each]))

    def _run(self, group: Group) -> list[Group]:
        """Try the rows in one transaction. Returns the groups that remain to be run."""
        rows, again = self._route(group)
        busy = self._shared.busy.among(rows)
        self.held.step_back(busy, "Its saga is locked.")
        # These cost no handler time, so claims grow until they are past a busy saga's backlog.
        self._pace.learn(len(busy), 0)
        rows = _without(rows, {each.row.seq for each in busy})
        try:
            indexing.resolve(self._runtime, rows)
            verdict = order.check(self._runtime, rows, in_turn=self._in_turn)
        except Exception as error:
            trouble = Trouble.OUTAGE if fault_of(error) else Trouble.UNBLAMED
            return self._recover(rows, Failure(trouble, error), 0) + again
        if pulled := self._pull(verdict):
            return _groups([*pulled, *(each.row for each in rows)]) + again
        return self._run_batch(self._in_order(rows, verdict)) + again

    def _route(self, group: Group) -> tuple[list[Routed], list[Group]]:
        rows, again = [], []
        for row in group:
            try:
                rows.append(self._watch.run(partial(route, self._runtime.registry, row), row))
            except Exception as error:
                again.append(self._charge(row, None, error))
        self.held.routed |= {each.row.seq: each for each in rows}
        return rows, again

    def _pull(self, verdict: order.Verdict) -> Group:
        if not (verdict.ahead and self._pulls):
            return []
        self._pulls -= 1
        seqs = [seq for _, seq in sorted(verdict.ahead)[: self._most_pulled]]
        self.followers = max(self.followers, min(len(verdict.early), len(seqs)))
        return self.held.without_running(self.held.claim_too(seqs, self._pace.lease()))

    def _in_order(self, rows: list[Routed], verdict: order.Verdict) -> list[Routed]:
        blocked = [each for each in rows if each.row.seq in verdict.blocked]
        self.held.step_back(blocked, "Older work of its saga is unfinished.")
        early = verdict.early - verdict.blocked
        self.held.hand_back([each.row for each in rows if each.row.seq in early])
        return _without(rows, verdict.blocked | early)

    def _run_batch(self, rows: list[Routed]) -> list[Group]:
        if not rows:
            return []
        batch = Batch(self._runtime, self.held.token, self._watch, rows)
        failure = self._try(batch)
        return self._recover(rows, failure, batch.last_seconds) if failure else []

    def _try(self, batch: Batch) -> Failure | None:
        try:
            written = batch.run()
        except Failure as failure:
            # The next try gets a wake-up of its own, and so the whole of the app's soft limit.
            self.spent |= failure.culprit is not None and batch.last_seconds > _HOLD_SECONDS
            return failure
        finally:
            self._pace.learn(batch.handled, batch.seconds)
            self._pace.learn_overhead(batch.overhead)
        self.held.handed_back |= batch.handed_back
        self.held.committed(written)
        return None

    def _recover(self, batch: list[Routed], failure: Failure, seconds: float) -> list[Group]:
        rows, error, culprit = (
            [each.row for each in batch],
            failure.error,
            failure.culprit or batch[0],
        )
        rule, place = RECOVERY[failure.trouble], rows.index(culprit.row)
        again: Group = []
        match rule.in_a_batch if len(rows) > 1 else rule.alone:
            case "hand back":
                self.held.hand_back(rows)
                raise error
            case "go around":
                return self._around_busy_sagas(batch)
            case "one by one":
                if failure.trouble is Trouble.CONFLICT:
                    self._pace.collided(len(rows))
                return [[row] for row in rows]
            case "alone":
                again = [culprit.row]
            case "step back":
                self.held.step_back([culprit], str(error), logging.WARNING)
            case "count conflict":
                again = self._count_conflict(culprit, error)
            case "count disconnect":
                again = self._count_disconnect(culprit, error, seconds)
            case "reject":
                if rest := recovery.without_rejecter(culprit, error):
                    again = [rest]
                else:
                    self.held.reject(culprit, error)
            case "charge":
                again = self._charge(culprit.row, culprit, error)
        return [rows[:place], again, rows[place + 1 :]]

    def _around_busy_sagas(self, batch: list[Routed]) -> list[Group]:
        """Step back from locked sagas. Going on one row at a time would starve the other rows."""
        by_sagas: dict[tuple[Address, ...], Group] = {}
        for each in batch:
            by_sagas.setdefault(tuple(each.addresses), []).append(each.row)
        busy = {address for addresses in by_sagas for address in addresses}
        if len(by_sagas) > 1:
            busy = self._runtime.transact_in_worker(
                lambda store: store.sagas.locked_by_others(busy)
            )
            if not busy:
                return list(by_sagas.values())
        self._shared.busy.add(busy)
        free = {each.row.seq for each in batch if busy and busy.isdisjoint(each.addresses)}
        self.held.step_back(_without(batch, free), "Its saga is locked.")
        return [[each.row for each in batch if each.row.seq in free]]

    def _count_conflict(self, culprit: Routed, error: Exception) -> Group:
        row = culprit.row
        if row.conflicts >= recovery.MOST_CONFLICTS:
            return self._charge(row, culprit, error)
        why = f"It lost a lock conflict. {recovery.summary(error)}"
        self.held.step_back([culprit], why, logging.WARNING, conflicts=row.conflicts + 1)
        return []

    def _count_disconnect(self, culprit: Routed, error: Exception, seconds: float) -> Group:
        """An outage spends no attempt, unless it is the handler that keeps causing it."""
        row, idle = culprit.row, self._runtime.settings.idle_timeout
        # Once may be a frozen worker or a stalled network.
        if row.disconnects < (1 if seconds >= idle else recovery.MOST_DISCONNECTS):
            why = f"It lost its database connection. {recovery.summary(error)}"
            self.held.step_back([culprit], why, logging.WARNING, disconnects=row.disconnects + 1)
            return []
        blame = SagasError(
            f"The handler lost its database connection after {seconds:.1f} s, and not by "
            f"chance. It may idle for {idle:g} s (sagas_idle_timeout): move slow work to a "
            "task with ctx.call."
        )
        blame.__cause__ = error
        return self._charge(row, culprit, blame)

    def _charge(self, row: StoredMessage, routed: Routed | None, error: Exception) -> Group:
        late = is_late(error)
        self.spent |= late
        again = self.held.charge(row, routed, error, late=late)
        self._runtime.listener.attempt_failed(row, error)
        return [again] if again else []

    def _run_suspects(self, group: Group) -> list[Group]:
        """Run rows whose earlier claimant vanished. A lone one is charged a death in advance."""
        counted: set[int] = set()
        with self._shared.running_alone:
            try:
                deaths = 0 if len(group) > 1 else self.held.count_death(group[0], counted.add)
                rest = [] if deaths is None else self._run_or_park(group, deaths)
            except Exception:
                self._shared.survived.extend(counted)
                raise
        self._shared.survived.extend(counted)
        self._shared.take_back_deaths()
        return rest

    def _run_or_park(self, group: Group, deaths: int) -> list[Group]:
        if deaths < recovery.MOST_DEATHS:
            return self._run(group)
        [row] = group
        with suppress(Exception):
            routing = partial(route, self._runtime.registry, row)
            self.held.routed[row.seq] = self._watch.run(routing, row)
        self.held.park_killer(row, deaths)
        return []


def _without(rows: list[Routed], seqs: set[int]) -> list[Routed]:
    return [each for each in rows if each.row.seq not in seqs] if seqs else rows


def _groups(rows: Group) -> list[Group]:
    """Split rows into transactions, oldest first. After two lost claims, a row runs alone."""
    groups: list[Group] = []
    for row in sorted(rows, key=lambda row: (row.ordered_at, row.seq)):
        if groups and max(row.claims, groups[-1][0].claims) <= 2:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups
