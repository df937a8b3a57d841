"""Bugs to patch into a run's own processes, to show that the checker catches them.

Each is confined to one part of the application, so that all can share a run.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

from celery_sagas.api.ids import new_id
from celery_sagas.api.times import EARLIEST
from celery_sagas.calls.undos import SagaUndos
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Publish
from celery_sagas.engine.rows import SagaRow, TaskRow
from celery_sagas.limits.state import Throttle
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.messages import order
from celery_sagas.store.messages import Messages
from celery_sagas.store.sagas import SagaRows
from celery_sagas.tasks import admission, jobs
from celery_sagas.tasks.statements import TaskRows
from celery_sagas.tasks.unique_keys import UniqueKeys
from celery_sagas.testing.waiting import wait_until
from celery_sagas.workflows import copies, recorded_values
from celery_sagas.workflows.machine import Machine
from chaos import app as bank
from chaos import faults, shop
from chaos.campaign import Plan
from chaos.checker import check
from chaos.load import Mix


class Bug(NamedTuple):
    plant: Callable[[], None]
    # The kind of finding that it must cause, and a pattern for that finding's text.
    kind: str
    text: str


BUGS: dict[str, Bug] = {}


def causes(kind: str, text: str) -> Callable[[Callable[[], None]], None]:
    return lambda plant: BUGS.update({plant.__name__: Bug(plant, kind, text)})


@causes("doubled", "deposit-.* was handled")
def no_deduplication() -> None:
    Messages.unseen = lambda self, times: set(times)


@causes("uncommitted", "task .* ran")
def publish_before_commit() -> None:
    add = Draft.add

    def publish_at_once(self, effect):
        if isinstance(effect, Publish) and effect.row.type == "chaos.mail":
            self.setup.publisher.publish(effect.row)
        else:
            add(self, effect)

    Draft.add = publish_at_once


@causes("overlapping", "saga account-")
def no_saga_lock() -> None:
    """Each read loses its race: it gives the account as this process read it the time before."""
    lock, last_read = SagaRows.lock, {}

    def read_accounts(self, refs):
        accounts = {ref for ref in refs if ref.saga_type == "Account"}
        found = {(row.saga_type, row.key): row for row in self.read(accounts)}
        stale = found | {ref: last_read[ref] for ref in found if ref in last_read}
        last_read.update(deepcopy(found))
        unlocked = [stale.get(ref) or SagaRow(*ref, new_id()) for ref in accounts]
        return [*unlocked, *lock(self, set(refs) - accounts)]

    SagaRows.lock = read_accounts


@causes("waiting", "never ended")
def lost_calls_stay_lost() -> None:
    _forget_lost(lambda job: job.call_id is not None)


@causes("lost", "task plain-enqueued")
def enqueued_tasks_die_with_their_workers() -> None:
    _forget_lost(lambda job: job.call_id is None)


def _forget_lost(is_chosen: Callable[[TaskRow], bool]) -> None:
    recover = jobs.Job.recover
    jobs.Job.recover = lambda self, lost: (
        self.set(*lost, held_until=None) if is_chosen(self.root) else recover(self, lost)
    )


@causes("lost", "task replaced-enqueued")
def replacing_ends_a_task() -> None:
    _end_at_requeue("chaos.errands.replaced")


@causes("lost", "task retrying-enqueued")
def retrying_ends_a_task() -> None:
    _end_at_requeue("chaos.errands.retrying")


def _end_at_requeue(task: str) -> None:
    requeue = jobs.Job.requeue

    def end_or_requeue(self, *arguments, **values):
        requeue(self, *arguments, **values)
        if self.root.type == task and self.root.call_id is None:
            self.end("done")

    jobs.Job.requeue = end_or_requeue


@causes("lost", "task flaky-enqueued")
def no_retry_policy() -> None:
    try_again = jobs.Job._try_again
    jobs.Job._try_again = lambda self, *given: bool(self.root.call_id) and try_again(self, *given)


@causes("after cancel", "after its cancel")
def cancels_do_not_reach_tasks() -> None:
    cancel = TaskRows.cancel

    def spare_errands(self, ids):
        cancel(self, [job.id for job in self.get(ids) if not job.type.startswith("chaos.errands")])

    TaskRows.cancel = spare_errands


@causes("over limit", "live leases")
def no_limit() -> None:
    """The first limited task stays until others have joined it, which might else take long."""
    admission._Round._is_full = lambda self: False
    admission._Round._room_in = lambda self, share: 99
    did = shop._did

    def may_leave():
        counted = bank.RIG.ledger.read("counted")
        return check(counted).findings["over limit"] or bank.RIG.traps.is_set("stop-load")

    def linger(saga, what, *more):
        did(saga, what, *more)
        if what == "reserve" and bank.RIG.traps.is_first("lingering"):
            wait_until(may_leave, timeout=600, interval=0.5)

    shop._did = linger


@causes("while held", "during a back-off")
def back_offs_hold_nothing() -> None:
    Throttle.next_start = lambda self, rate: EARLIEST
    Throttle.next_place = lambda self, rate, leeway: EARLIEST
    Throttle.matters_until = lambda self, rate: self.backed_off_until or EARLIEST


@causes("not unique", "unique-document")
def unique_keys_are_forgotten() -> None:
    UniqueKeys.lock = lambda self, key: []


@causes("not undone", "reserve")
def no_undo() -> None:
    advance_undos = SagaUndos.advance_undos

    def forget_successes(self):
        for call in self.having("succeeded"):
            self.delete(call)
        return advance_undos(self)

    SagaUndos.advance_undos = forget_successes


@causes("out of order", "line-")
def no_order() -> None:
    judge = order._judge
    order._judge = lambda row, *rest: None if row.row.type == "Line" else judge(row, *rest)


@causes("stranded", "scan-")
def held_scans_stay_held() -> None:
    """Half of the shipments are never found, so their scans are held whenever they come."""
    replace = LookupRows.replace

    def is_indexed(address):
        return address.saga_type != "Shipment" or int(address.key[-1]) < 5

    LookupRows.replace = lambda self, wanted: replace(
        self, {address: values for address, values in wanted.items() if is_indexed(address)}
    )


@causes("overtaking", "overtook message scan-")
def timeouts_ignore_lookups() -> None:
    order._Search.addresses_of = lambda self, subject: subject.addresses


@causes("doubled", "checkout-.* was stepped")
def steps_run_twice() -> None:
    step = Machine._step

    def step_twice(self, strand, wait):
        if self._world and wait.label == "draw_ticket":
            self._world.step(wait, copies.isolated(wait, strand.frames()))
        return step(self, strand, wait)

    Machine._step = step_twice


@causes("wrong result", "checkout-")
def results_are_forgotten() -> None:
    outcome = recorded_values.outcome
    recorded_values.outcome = lambda *arguments: (None, outcome(*arguments)[1])


def plant(*names: str) -> None:
    for name in names:
        BUGS[name].plant()


def plan(names: list[str], seed: int = 1) -> Plan:
    """A short run, with only the faults that the bugs need.

    The sender waits for messages to be handled, but not for tasks. At a higher rate they pile up on
    a busy machine, each finding comes later, and the whole pile must run before the verdict.
    """
    return Plan(
        Mix(seed, 90, group_size=10, rate=10, longest_term=0.5, hot_share=0.5, longest_backlog=30),
        faults=2,
        kinds=(faults.kill_child_in_task, faults.kill_child_in_enqueued_task),
        patience=2,
        bugs=tuple(names),
        seeks=tuple(BUGS[name][1:] for name in names),
    )
