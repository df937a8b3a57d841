"""Seeing a set of claimed rows through, splitting the batch whenever something goes wrong."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from celery_sagas.api.errors import NewerState, SagasError
from celery_sagas.core.rows import Address, StoredMessage
from celery_sagas.engine import recovery
from celery_sagas.engine.batch import Batch
from celery_sagas.engine.experience import Experience
from celery_sagas.engine.mail import Mail
from celery_sagas.engine.plan import Plan, make_plan
from celery_sagas.engine.runtime import Runtime, logger
from celery_sagas.engine.unit import Unit
from celery_sagas.store.faults import fault_of

_T = TypeVar("_T")
Group = list[StoredMessage]

_MOST_DEATHS = 3
# Far more than a run of real outages would hit on one message.
_MOST_DISCONNECTS = 10
# Well inside the lease, so that rows are handed back before anyone takes us for dead.
_HOLD_SECONDS = 0.3
_BOOKKEEPING_LOCK_WAIT = 1.0


class Claim:
    def __init__(self, runtime: Runtime, experience: Experience, token: str) -> None:
        self._runtime = runtime
        self._experience = experience
        self._token = token
        # When the first row was finished or put off. Nothing is handed back before that.
        self._first_progress: float | None = None
        self.made_ready = False
        self.filled_outbox = False
        self.handed_back = False

    def run(self, rows: Sequence[StoredMessage]) -> None:
        """Raises only if the database is unavailable; the rows' leases then run out."""
        groups = deque(_groups(sorted(rows, key=lambda row: (row.ordered_at, row.seq))))
        while groups:
            if self._first_progress and time.monotonic() - self._first_progress > _HOLD_SECONDS:
                self._hand_back([row for group in groups for row in group])
                return
            group = groups.popleft()
            rest = self._run_suspect(group[0]) if _is_suspect(group[0]) else self._run(group)
            groups.extendleft(reversed([each for each in rest if each]))

    def _run(self, group: Group) -> list[Group]:
        """Try the rows in one transaction. Returns the groups that remain to be run."""
        plans, again = self._plan(group)
        busy = {plan.row.seq: plan for plan in plans if self._experience.is_busy(plan.refs)}
        self._step_back(list(busy.values()))
        # These cost no handler time, so claims grow until they are past a busy saga's backlog.
        self._experience.learn(len(busy), 0)
        plans = [plan for plan in plans if plan.row.seq not in busy]
        if not plans:
            return again
        batch = Batch(self._runtime, self._token, plans)
        try:
            mail = batch.run()
        except Exception as error:
            return self._recover(batch, error) + again
        finally:
            self._experience.learn(batch.handled, batch.seconds)
            self._experience.learn_overhead(batch.overhead)
        self.handed_back |= batch.handed_back
        self._committed(mail)
        return again

    def _plan(self, group: Group) -> tuple[list[Plan], list[Group]]:
        plans, again = [], []
        for row in group:
            try:
                plans.append(make_plan(self._runtime.registry, row))
            except Exception as error:
                again.append(self._charge(row, None, error))
        return plans, again

    def _recover(self, batch: Batch, error: Exception) -> list[Group]:
        rows, culprit = [plan.row for plan in batch.plans], batch.culprit
        fault = fault_of(error)
        if fault == "conflict" and not batch.locked_sagas:
            return self._around_busy_sagas(batch.plans)
        if culprit is None and len(rows) > 1:
            # An outage will show again at the first single row, and end the claim there.
            return [[row] for row in rows]
        if culprit is None and fault == "outage" and not batch.handled:
            self._hand_back(rows)
            raise error
        plan = culprit or batch.plans[0]
        position = rows.index(plan.row)
        before, after = rows[:position], rows[position + 1 :]
        # A handler that outlasts the idle limit may run no SQL, and so not be the one to notice.
        if batch.lost_connection or (culprit is None and fault == "outage"):
            return [before, self._disconnected(plan, batch.last_seconds, error), after]
        if fault == "conflict" and len(rows) > 1:
            self._experience.collided(len(rows))
            return [[row] for row in rows]
        if fault == "conflict" or isinstance(error, NewerState):
            self._put_off(plan, error)
            return [before, after]
        return [before, self._charge(plan.row, plan.refs, error), after]

    def _around_busy_sagas(self, plans: Sequence[Plan]) -> list[Group]:
        """Step back from locked sagas. Going on one row at a time would starve the other rows."""
        by_sagas: dict[tuple[Address, ...], Group] = {}
        for plan in plans:
            by_sagas.setdefault(tuple(plan.refs), []).append(plan.row)
        refs = {ref for plan in plans for ref in plan.refs}
        if len(by_sagas) > 1:
            refs = self._runtime.transact_in_worker(
                lambda store: store.sagas.locked_by_others(refs)
            )
            if not refs:
                return list(by_sagas.values())
        self._experience.found_busy(refs)
        free = {plan.row.seq: plan.row for plan in plans if refs and refs.isdisjoint(plan.refs)}
        self._step_back([plan for plan in plans if plan.row.seq not in free])
        return [list(free.values())]

    def _put_off(self, plan: Plan, error: Exception) -> None:
        if isinstance(error, NewerState) and not plan.row.deferrals:
            logger.warning("%s", error, extra=recovery.log_fields(plan.row, plan.refs))
        self._step_back([plan])

    def _disconnected(self, plan: Plan, seconds: float, error: Exception) -> Group:
        """An outage spends no attempt, unless it is the handler that keeps causing it."""
        row, idle = plan.row, self._runtime.settings.idle_timeout
        # Once may be a frozen worker or a stalled network.
        if row.disconnects >= (1 if seconds >= idle else _MOST_DISCONNECTS):
            blame = SagasError(
                f"The handler lost its database connection after {seconds:.1f} s, and not by "
                f"chance. It may idle for {idle:g} s (sagas_idle_timeout): move slow work to a "
                "task with ctx.call."
            )
            blame.__cause__ = error
            return self._charge(row, plan.refs, blame)

        def count(unit: Unit, _: Group) -> None:
            unit.store.messages.update([row.seq], disconnects=row.disconnects + 1)
            recovery.step_back(unit, [plan])

        self._with_rows([row], count)
        return []

    def _run_suspect(self, row: StoredMessage) -> list[Group]:
        """Run alone a row whose earlier claimant vanished, counting a death in advance."""

        def prepare(unit: Unit, _: Group) -> bool:
            if row.deaths >= _MOST_DEATHS:
                row.attempts += row.deaths
                recovery.park(
                    unit,
                    row,
                    f"The worker process died {row.deaths} times while handling this message "
                    "alone. Look for a crash, exhausted memory or a hard time limit.",
                )
                return False
            unit.store.messages.count_death(row.seq, 1)
            unit.store.messages.update([row.seq], leased_until=unit.now + recovery.LEASE)
            return True

        # One at a time, so that in a thread pool a killer has no innocent company.
        with self._experience.running_alone:
            if not self._with_rows([row], prepare):
                return []
            try:
                rest = self._run([row])
            except Exception:
                self._experience.survived.append(row.seq)
                raise
        self._experience.survived.append(row.seq)
        self._experience.take_back_deaths(self._runtime)
        return rest

    def _charge(self, row: StoredMessage, refs: list[Address] | None, error: Exception) -> Group:
        again = self._with_rows([row], lambda unit, _: recovery.charge(unit, row, refs, error))
        self._runtime.listener.attempt_failed(row, error)
        return [row] if again else []

    def _step_back(self, plans: list[Plan]) -> None:
        def step_back(unit: Unit, mine: Group) -> None:
            seqs = {row.seq for row in mine}
            recovery.step_back(unit, [plan for plan in plans if plan.row.seq in seqs])

        self._with_rows([plan.row for plan in plans], step_back)

    def _hand_back(self, rows: Group) -> None:
        self._with_rows(
            rows, lambda unit, mine: unit.store.messages.hand_back([r.seq for r in mine])
        )
        self.handed_back = True

    def _with_rows(self, rows: Group, work: Callable[[Unit, Group], _T]) -> _T | None:
        """Do some bookkeeping, in its own transaction, on those rows that are still ours."""
        if not rows:
            return None
        runtime = self._runtime
        with (
            runtime.transaction() as store,
            store.bounded(_BOOKKEEPING_LOCK_WAIT, runtime.settings.idle_timeout),
        ):
            mine = store.messages.lock_mine(self._token, [row.seq for row in rows])
            unit = Unit(runtime, store)
            result = work(unit, [row for row in rows if row.seq in mine]) if mine else None
            unit.write()
        self._committed(unit.mail)
        return result

    def _committed(self, mail: Mail) -> None:
        self._first_progress = self._first_progress or time.monotonic()
        self.made_ready |= mail.made_ready
        self.filled_outbox |= mail.filled_outbox
        mail.committed(wake=False)


def _is_suspect(row: StoredMessage) -> bool:
    return row.claims > 1


def _groups(rows: Sequence[StoredMessage]) -> list[Group]:
    groups: list[Group] = []
    for row in rows:
        if groups and not (_is_suspect(row) or _is_suspect(groups[-1][0])):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups
