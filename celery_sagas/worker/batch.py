"""One transaction that takes some routed rows through load, decide and commit."""

from collections.abc import Sequence
from functools import partial

from celery_sagas.api.errors import NewerState, Rejected, SagasError, Unrecoverable
from celery_sagas.engine import crash, recovery
from celery_sagas.engine.decide import Attempt, RunAlone, decide
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Effect, HandBack, Park
from celery_sagas.engine.recovery import Trouble
from celery_sagas.engine.route import Routed
from celery_sagas.engine.rows import Address, Lessee
from celery_sagas.messages import order
from celery_sagas.runtime import Runtime, Written, write
from celery_sagas.store.faults import fault_of
from celery_sagas.store.guard import Guard, TransactionEnded
from celery_sagas.store.store import Store
from celery_sagas.worker.programs import program_for
from celery_sagas.worker.watchdog import OutOfTime, Watch, is_late

# Sagas are locked in one order and cannot deadlock, so this only needs to outlast another batch.
_SAGA_LOCK_WAIT = 0.25
# Batches do deadlock on users' rows, and PostgreSQL takes a second to notice.
_BATCH_LOCK_WAIT = 0.05
_SINGLE_LOCK_WAIT = 1.5
# Twice the time that claims are sized for. What is left then goes to other processes.
_LONG_BATCH = 0.16
_MOST_OVERHEAD = 1.0


class Failure(Exception):
    """The transaction was rolled back. ``culprit`` is the row whose handling raised, if any."""

    def __init__(self, trouble: Trouble, error: Exception, culprit: Routed | None = None) -> None:
        self.trouble, self.error, self.culprit = trouble, error, culprit


def _parks_unstored(effect: Effect) -> bool:
    return type(effect) is Park and not effect.row.is_stored


class Batch:
    """Handles some rows in one transaction.

    The rows are either all stored, or all outcomes of inline calls that have no rows yet. The
    caller has checked the order of the first kind, and the batch checks that of the second.
    """

    def __init__(
        self,
        runtime: Runtime,
        token: str,
        watch: Watch,
        rows: Sequence[Routed],
        lessee: Lessee | None = None,
    ) -> None:
        self._lessee = lessee
        self._runtime = runtime
        self._token = token
        self._watch = watch
        self._rows = rows
        self._loaded = False
        self._failure: Failure | None = None
        # How many rows were given to handlers, the time that those took, and the last one's.
        self.handled = 0
        self.seconds = self.last_seconds = 0.0
        # An estimate of the time that the transaction takes apart from its handlers.
        self.overhead = 0.0
        self.handed_back = False

    def run(self) -> Written:
        """Returns once it has committed, or raises ``Failure``."""
        runtime, rows = self._runtime, [each.row for each in self._rows]
        try:
            nested, began = runtime.database.is_nested(), runtime.stopwatch()
            with (
                runtime.transaction() as store,
                store.sql.bounded(_SAGA_LOCK_WAIT, runtime.settings.idle_timeout),
                (guard := Guard(runtime.database, store.sql, nested=nested)).sealing(),
            ):
                wait = _BATCH_LOCK_WAIT if len(rows) > 1 else _SINGLE_LOCK_WAIT
                unstored = [each for each in self._rows if not each.row.is_stored]
                overtakes = order.may_overtake(runtime, unstored, store)
                seqs = [row.seq for row in rows if row.is_stored]
                loaded = store.load(self._token, seqs, self._rows, wait)
                if any(overtakes):
                    raise RunAlone
                # Loading takes about half of a transaction's round trips.
                self._loaded = True
                self.overhead = min(2 * (runtime.stopwatch() - began), _MOST_OVERHEAD)
                draft = Draft(runtime, store, loaded)
                for each in unstored:
                    each.row.ordered_at = draft.now
                self._decide(draft, store, guard)
                if unstored and any(_parks_unstored(effect) for effect in draft.effects):
                    raise RunAlone
                written = write(draft, store, self._lessee)
                if crash.hook:
                    store.sql.flush()
                    crash.reach("before_commit", rows)
        except RunAlone:
            raise Failure(Trouble.UNBLAMED, SagasError("It could not share a batch.")) from None
        except Exception as error:
            # What went wrong in a handler comes before whatever rolling back then raised.
            raise self._failure or Failure(self._trouble(error), error) from None
        crash.reach("committed", rows)
        return written

    def _decide(self, draft: Draft, store: Store, guard: Guard) -> None:
        mine = [each for each in self._rows if each.row.seq in draft.loaded.mine]
        # If another worker took one of our rows, a timeout or ordered row could overtake it.
        ours = [each for each in mine if len(mine) == len(self._rows) or not each.waits_for_older]
        longest = max(_LONG_BATCH, 2 * self.overhead)
        done: set[int] = set()
        stopped: set[Address] = set()
        with guard.following(draft):
            for each in ours:
                if self.seconds > longest:
                    break
                done.add(each.row.seq)
                waits = each.waits_for_older
                if waits and not (
                    stopped.isdisjoint(each.addresses) and order.is_still_first(draft, each)
                ):
                    stopped.update(each.addresses)
                    recovery.step_back(draft, each, "Older work of its saga is unfinished.")
                    continue
                self._attempt(Attempt(draft, each, guard), store, guard)
        if len(done) < len(mine):
            draft.extend(HandBack(each.row) for each in mine if each.row.seq not in done)
            self.handed_back = True

    def _attempt(self, attempt: Attempt, store: Store, guard: Guard) -> None:
        routed, watch, began = attempt.routed, self._watch, self._runtime.stopwatch()
        limits = [each.seconds for each in routed.limits if each.seconds]
        seconds = min(limits) if limits else None
        guard.begin(len(attempt.draft.effects))
        try:
            work = partial(decide, attempt, program_for)
            watch.run(work, routed.row, routed.addresses, seconds, store, attempt.now)
        except Exception as error:
            self._failure = self._blame(attempt, guard, error)
            raise
        finally:
            self.last_seconds = self._runtime.stopwatch() - began
            self.seconds += self.last_seconds
            self.handled += 1

    def _blame(self, attempt: Attempt, guard: Guard, error: Exception) -> Failure:
        error = error if isinstance(error, OutOfTime) else guard.explain(error)
        final = isinstance(error, (Unrecoverable, *self._runtime.settings.unrecoverable))
        # Asked first, since looking for the connection is itself a statement.
        conflict = not final and fault_of(error) == "conflict" and guard.has_failed_statement()
        if isinstance(error, TransactionEnded) or is_late(error):
            trouble = Trouble.FAILED
        elif isinstance(error, Rejected) and attempt.routed.message is not None:
            # It may rest on the work of earlier rows, which has just been rolled back with it.
            trouble = Trouble.SUSPECTED if self.handled else Trouble.REJECTED
        elif guard.is_lost():
            trouble = Trouble.DISCONNECTED
        elif conflict:
            trouble = Trouble.CONFLICT
        elif isinstance(error, NewerState):
            trouble = Trouble.NEWER_STATE
        else:
            trouble = Trouble.SUSPECTED if attempt.inherits else Trouble.FAILED
        return Failure(trouble, error, attempt.routed)

    def _trouble(self, error: Exception) -> Trouble:
        fault = fault_of(error)
        if fault == "conflict":
            return Trouble.CONFLICT if self._loaded else Trouble.BUSY_SAGA
        if fault == "outage" and not self.handled:
            return Trouble.OUTAGE
        # A handler that outlasts the idle limit may run no SQL, and so not be the one to notice.
        return Trouble.DISCONNECTED if fault and len(self._rows) == 1 else Trouble.UNBLAMED
