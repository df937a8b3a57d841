"""One transaction that handles some claimed messages."""

import time
from collections.abc import Sequence

from celery_sagas.core import crash
from celery_sagas.engine import precedence, recovery
from celery_sagas.engine.delivery import deliver
from celery_sagas.engine.mail import Mail
from celery_sagas.engine.plan import Plan
from celery_sagas.engine.runtime import Runtime
from celery_sagas.engine.unit import Unit

# Sagas are locked in one order and cannot deadlock, so this only needs to outlast another batch.
_SAGA_LOCK_WAIT = 0.25
# Batches do deadlock on users' rows, and PostgreSQL takes a second to notice.
_BATCH_LOCK_WAIT = 0.05
_SINGLE_LOCK_WAIT = 1.5
# Twice the time that claims are sized for. What is left then goes to other processes.
_LONG_BATCH = 0.16
# Opening takes about a fifth of a transaction's round trips, and waits for no saga's lock.
_OPENINGS = 5
_MOST_OVERHEAD = 1.0


class Batch:
    """After ``run`` raises, the attributes say how far it got."""

    def __init__(self, runtime: Runtime, token: str, plans: Sequence[Plan]) -> None:
        self._runtime = runtime
        self._token = token
        self.plans = plans
        self.locked_sagas = False
        # The message whose handling raised, and whether the connection had gone by then.
        self.culprit: Plan | None = None
        self.lost_connection = False
        self.last_seconds = 0.0
        # How many messages were given to handlers, and the time that those took.
        self.handled = 0
        self.seconds = 0.0
        self.handed_back = False
        # An estimate of the time that the transaction takes apart from its handlers.
        self.overhead = 0.0

    def run(self) -> Mail:
        runtime, began = self._runtime, time.monotonic()
        with (
            runtime.transaction() as store,
            store.bounded(_SAGA_LOCK_WAIT, runtime.settings.idle_timeout),
        ):
            mine = store.messages.lock_mine(self._token, [plan.row.seq for plan in self.plans])
            self.overhead = min((time.monotonic() - began) * _OPENINGS, _MOST_OVERHEAD)
            plans = [plan for plan in self.plans if plan.row.seq in mine]
            unit = Unit(runtime, store)
            if any(plan.row.deferrals for plan in plans):
                # A look without the lock, or waiting timeouts would keep it from the very
                # messages that they wait for. What this unit reads may be stale, so it is dropped.
                plans = _step_back_blocked(unit, plans, Unit(runtime, store))
            unit.lock(ref for plan in plans for ref in plan.refs)
            self.locked_sagas = True
            unblocked = _step_back_blocked(unit, plans, unit)
            store.change_lock_wait(_BATCH_LOCK_WAIT if len(self.plans) > 1 else _SINGLE_LOCK_WAIT)
            self._handle(unit, unblocked)
            unit.write()
            crash.reach("before_commit", [plan.row for plan in plans])
        crash.reach("committed", [plan.row for plan in plans])
        unit.forget()
        return unit.mail

    def _handle(self, unit: Unit, plans: list[Plan]) -> None:
        # Read now, so that no handler's ctx.now depends on when it first asks.
        unit.moment  # noqa: B018
        finished = []
        for position, plan in enumerate(plans):
            if self.seconds > max(_LONG_BATCH, 2 * self.overhead):
                unit.store.messages.hand_back([each.row.seq for each in plans[position:]])
                self.handed_back = True
                break
            if (problem := self._deliver(unit, plan)) is None:
                finished.append(plan.row)
            else:
                plan.row.attempts += 1
                recovery.park(unit, plan.row, problem)
        unit.store.messages.delete(finished)
        # Stepping back shuffles a saga's timeouts, which fire only in order. Unless each one
        # that gets through calls up the next, a long line of them moves one step per back-off.
        contended = {row.key for row in finished if row.deferrals and row.key is not None}
        most = self._runtime.settings.batch_size
        unit.mail.made_ready |= unit.store.messages.hasten(contended, unit.now, most)

    def _deliver(self, unit: Unit, plan: Plan) -> str | None:
        began = time.monotonic()
        try:
            return deliver(unit, plan)
        except Exception:
            self.culprit = plan
            self.lost_connection = unit.store.is_lost()
            raise
        finally:
            self.last_seconds = time.monotonic() - began
            self.seconds += self.last_seconds
            self.handled += 1


def _step_back_blocked(unit: Unit, plans: list[Plan], reader: Unit) -> list[Plan]:
    """Returns the plans that overtake nothing."""
    reader.read_timeouts(
        [plan.row.meta["timeout_id"] for plan in plans if plan.row.kind == "timeout"]
    )
    blocked = precedence.blocked(reader, plans)
    recovery.step_back(unit, [plan for plan in plans if plan.row.seq in blocked])
    return [plan for plan in plans if plan.row.seq not in blocked]
