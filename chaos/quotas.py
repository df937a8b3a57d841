"""Tasks under a limit that they back off from, and that an operator keeps changing and pausing."""

import itertools
import time
from collections.abc import Callable

from celery import Task, shared_task

from celery_sagas import BackOff, Context, Saga, Sagas, starts
from celery_sagas.endpoint import sagas_of
from chaos import app as bank
from chaos import errands
from chaos.app import Item
from chaos.checker import EVERYONE
from chaos.ledger import Entry, Ledger, until_done

LIMIT = {"concurrency": 6, "rate": "50/s", "rate_per_share": "20/s"}
# Each tenant is refused once in this many seconds, and then backs off for so long.
REFUSAL_EVERY, BACK_OFF = 8, 4

_seen: set[tuple[str, float]] = set()


class Requested(Item):
    tenant: str


class Request(Saga, key="saga"):
    saga: str

    @starts
    def requested(self, message: Requested, ctx: Context) -> None:
        item, tenant = self.saga, message.tenant
        bank.RIG.ledger.write(ctx.session, Entry("handled", item), Entry("enqueued", item))
        ctx.enqueue(request.s(item, tenant), limit="api", share=tenant)
        ctx.complete()


@shared_task(bind=True, name="chaos.quotas.request")
def request(task: Task, item: str, tenant: str) -> None:
    ledger = bank.RIG.ledger
    until_done(lambda: ledger.commit(Entry("metered", item, tenant, due=errands.free_since())))
    note_back_offs(sagas_of(task.app), ledger)
    if bank.RIG.traps.is_first(f"refusal-{tenant}-{int(time.time() / REFUSAL_EVERY)}"):
        raise BackOff(BACK_OFF)
    until_done(lambda: ledger.commit(Entry("ran", item, note=task.request.id)))


def note_back_offs(sagas: Sagas, ledger: Ledger) -> None:
    """Tell the ledger of the back-offs that this process has not seen stored before."""
    for share in until_done(lambda: sagas.limits.get("api")).shares:
        until = share.backed_off_until and share.backed_off_until.timestamp()
        if until and (share.share, until) not in _seen:
            _seen.add((share.share, until))
            _note_hold(ledger, "back-off", share.share, time.time(), until)


def _note_hold(ledger: Ledger, what: str, share: str, since: float, until: float) -> None:
    until_done(lambda: ledger.commit(Entry("held", what, share, due=until, note=str(since))))


class Operator:
    """Makes one change at each turn, and tells the ledger of the holds that it has seen stored."""

    def __init__(self, sagas: Sagas, ledger: Ledger) -> None:
        self._sagas, self._limits, self._ledger = sagas, sagas.limits, ledger
        self._paused_at: float | None = None
        changes = [self._pause, None, self.resume, None, self._tighten, None, self._reset, None]
        self._changes = itertools.cycle(changes)

    def take_turn(self) -> None:
        change: Callable[[], None] | None = next(self._changes)
        if change:
            change()
        note_back_offs(self._sagas, self._ledger)

    def resume(self) -> None:
        if self._paused_at is not None:
            _note_hold(self._ledger, "pause", EVERYONE, self._paused_at, time.time())
        until_done(lambda: self._limits.resume("api"))
        self._paused_at = None

    def _pause(self) -> None:
        until_done(lambda: self._limits.pause("api"))
        self._paused_at = time.time()

    def _tighten(self) -> None:
        until_done(lambda: self._limits.set("api", concurrency_per_share=1, rate=None))

    def _reset(self) -> None:
        until_done(lambda: self._limits.reset("api"))
