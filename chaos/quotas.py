"""Tasks under a limit that they back off from, and that an operator keeps changing and pausing."""

import itertools
import time
from collections.abc import Callable

from celery import Task, shared_task

from celery_sagas import BackOff, Context, Saga, Sagas, starts
from chaos import app as bank
from chaos import errands
from chaos.app import Item
from chaos.checker import EVERYONE
from chaos.ledger import Entry, Ledger, until_done

LIMIT = {"concurrency": 6, "rate": "50/s", "rate_per_share": "20/s"}
BACK_OFF = 1.0


class Requested(Item):
    tenant: str
    is_refused: bool


class Request(Saga, key="saga"):
    saga: str

    @starts
    def requested(self, message: Requested, ctx: Context) -> None:
        item, tenant = self.saga, message.tenant
        bank.RIG.ledger.write(ctx.session, Entry("handled", item), Entry("enqueued", item))
        ctx.enqueue(request.s(item, tenant, message.is_refused), limit="api", share=tenant)
        ctx.complete()


@shared_task(bind=True, name="chaos.quotas.request")
def request(task: Task, item: str, tenant: str, is_refused: bool) -> None:
    ledger = bank.RIG.ledger
    until_done(lambda: ledger.commit(Entry("metered", item, tenant, due=errands.free_since())))
    if is_refused and bank.RIG.traps.is_first(f"{item}-refusal"):
        raise BackOff(BACK_OFF)
    until_done(lambda: ledger.commit(Entry("ran", item, note=task.request.id)))


class Operator:
    """Makes one change at each turn, and tells the ledger of the holds that it has seen stored."""

    def __init__(self, sagas: Sagas, ledger: Ledger) -> None:
        self._limits, self._ledger = sagas.limits, ledger
        self._paused_at: float | None = None
        self._seen: set[tuple[str, float]] = set()
        changes = [self._pause, None, self.resume, None, self._tighten, None, self._reset, None]
        self._changes = itertools.cycle(changes)

    def take_turn(self) -> None:
        change: Callable[[], None] | None = next(self._changes)
        if change:
            change()
        for share in until_done(lambda: self._limits.get("api")).shares:
            until = share.backed_off_until and share.backed_off_until.timestamp()
            if until and (share.share, until) not in self._seen:
                self._seen.add((share.share, until))
                self._note("back-off", share.share, time.time(), until)

    def resume(self) -> None:
        if self._paused_at is not None:
            self._note("pause", EVERYONE, self._paused_at, time.time())
        until_done(lambda: self._limits.resume("api"))
        self._paused_at = None

    def _pause(self) -> None:
        until_done(lambda: self._limits.pause("api"))
        self._paused_at = time.time()

    def _tighten(self) -> None:
        until_done(lambda: self._limits.set("api", concurrency_per_share=1, rate=None))

    def _reset(self) -> None:
        until_done(lambda: self._limits.reset("api"))

    def _note(self, what: str, share: str, since: float, until: float) -> None:
        entry = Entry("held", what, share, due=until, note=str(since))
        until_done(lambda: self._ledger.commit(entry))
