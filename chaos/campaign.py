"""One run: steady load on three workers, a seeded series of faults, then the verdict."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path

from celery_sagas import Sagas
from celery_sagas.engine.rows import ENDED
from celery_sagas.store import tables
from celery_sagas.testing.waiting import WaitTimeout, wait_until
from chaos import faults
from chaos.checker import UNFINISHED, Verdict, check, never_inline, wrongly_parked
from chaos.faults import ALL, WORKERS, Fault, Site
from chaos.ledger import Ledger
from chaos.load import Mix
from chaos.processes import Process
from chaos.proxy import Proxy
from chaos.rig import Rig
from chaos.servers import Broker, Database

# A bug causes these only when it loses a race, so the load goes on until they show.
_RACES = (
    *("doubled", "uncommitted", "overlapping", "overtaking"),
    *("over limit", "out of order", "after cancel", "not unique", "while held"),
)
_LONGEST_SEARCH = 60
_UNKNOWN_OUTCOME = 'had its effect (if_unknown="park")'


@dataclass(frozen=True)
class Plan:
    mix: Mix = field(default_factory=Mix)
    faults: int = 3 * len(ALL)
    kinds: tuple[Fault, ...] = ALL
    longest_fault: float = 2.5
    patience: float = 60  # Seconds without a new effect before what is missing counts as lost.
    bugs: tuple[str, ...] = ()  # Names in chaos.planted.
    # The findings that these must cause, as kinds and patterns. The run waits longer for them.
    seeks: tuple[tuple[str, str], ...] = ()


def run(
    plan: Plan,
    database: Database,
    broker: Broker,
    folder: Path,
    say: Callable[[str], object] = print,
) -> Verdict:
    """The processes' logs are left in `folder`."""
    database.use_new_database()
    with Proxy(database) as database_link, Proxy(broker) as broker_link:
        rig = Rig("chaos.shop:build", folder, database_link.url, broker_link.url)
        if plan.bugs:
            rig = replace(rig, patch="chaos.planted:plant", patch_arguments=plan.bugs)
        site = Site(
            rig,
            Ledger(database.url()),
            database,
            broker,
            database_link,
            broker_link,
            random.Random(plan.mix.seed),
            plan.longest_fault,
        )
        try:
            return _run(plan, site, say)
        except BaseException:
            # The next campaign on this broker would run the tasks that are left, and report them.
            broker.wipe()
            raise


def _run(plan: Plan, site: Site, say: Callable[[str], object]) -> Verdict:
    sagas = replace(site.rig, patch=None, database_url=site.database.url()).build()
    sagas.migrate()
    site.ledger.create()
    with contextlib.ExitStack() as stack:
        stack.callback(sagas.close)
        stack.callback(site.ledger.engine.dispose)
        stack.callback(lambda: [worker.kill() for worker in site.workers])
        site.workers.extend(map(site.start_worker, range(WORKERS)))
        load = Process(site.rig.folder / "load.log", "chaos.load:run", site.rig, plan.mix)
        stack.callback(load.kill)
        _strike_all(plan, site, say)
        _seek(plan, site.ledger)
        site.rig.traps.set("stop-load")
        _wait(site, lambda: load.exit_code is not None, "the sender to finish")
        if load.exit_code:
            raise RuntimeError(f"The sender failed:\n{load.log.read_text()[-3000:]}")
        verdict = _settle(plan, site.ledger, sagas)
        if not verdict.is_clean:
            _write_unfinished(site.ledger, site.rig.folder / "unfinished.log")
        return verdict


def _write_unfinished(ledger: Ledger, path: Path) -> None:
    """The database goes with the run, so keep the rows that may explain a finding."""
    open_jobs = tables.tasks.select().where(tables.tasks.c.state.not_in(ENDED))
    others = tables.workers, tables.calls, tables.messages
    with path.open("w") as file:
        print(datetime.now(timezone.utc), file=file)
        for query in open_jobs, *(table.select() for table in others):
            for row in ledger.rows(query):
                print(query.get_final_froms()[0], row._asdict(), file=file)


def _strike_all(plan: Plan, site: Site, say: Callable[[str], object]) -> None:
    started = time.monotonic()
    for number, fault in enumerate(faults.schedule(site.dice, plan.kinds, plan.faults), 1):
        _wait_for_work(site, workers=1)
        handled = _wait_for_count(site, plan.mix.deposits * (number - 1) // plan.faults)
        elapsed = time.monotonic() - started
        say(f"{elapsed:6.1f} s {handled:8,} handled  fault {number}: {fault.__name__}")
        fault(site)
    _wait_for_work(site, workers=WORKERS)


def _wait_for_count(site: Site, least: int) -> int:
    """Faults are spread over the messages, however fast the machine is."""
    _wait(site, lambda: site.ledger.deposits_handled() >= least, f"{least} deposits to be handled")
    return site.ledger.deposits_handled()


def _wait(site: Site, condition: Callable[[], bool], what: str) -> None:
    wait_until(condition, what, timeout=120, interval=0.2, progress=site.ledger.position)


def _seek(plan: Plan, ledger: Ledger) -> None:
    def all_show() -> bool:
        verdict = check(ledger.read())
        return all(verdict.shows(*each) for each in plan.seeks if each[0] in _RACES)

    if plan.seeks:
        # The verdict then says which did not.
        with contextlib.suppress(WaitTimeout):
            wait_until(all_show, timeout=_LONGEST_SEARCH, interval=0.5)


def _wait_for_work(site: Site, workers: int) -> None:
    """Nobody steps in: the deployment must get back to work by itself."""

    def are_working() -> bool:
        for worker in site.workers:
            if worker.exit_code is not None:
                raise RuntimeError(f"A worker exited by itself:\n{worker.log.read_text()[-3000:]}")
        return len(site.ledger.workers_since(position)) >= workers

    position = site.ledger.position()
    what = f"{workers} of the workers to handle something"
    wait_until(are_working, what, interval=0.2, timeout=120)


def _settle(plan: Plan, ledger: Ledger, sagas: Sagas) -> Verdict:
    """Wait until nothing is missing, or nothing has happened for too long."""
    position, last_effect = None, time.monotonic()
    while True:
        time.sleep(0.5)
        if position != (position := ledger.position()):
            last_effect = time.monotonic()
            continue
        doomed = ledger.read("doomed")
        failed = sagas.failed.list(limit=len(doomed) + 100)
        if undos := [each for each in failed if _UNKNOWN_OUTCOME in each.error]:
            # By default an operator decides whether to undo a task that died as it was cancelled.
            for each in undos:
                sagas.failed.retry(each.id)
            last_effect = time.monotonic()
            continue
        verdict = check(ledger.read())
        parked = [(each.body, each.error) for each in failed]
        verdict.findings["parked"] = [*wrongly_parked(doomed, parked)]
        verdict.findings["never inline"] = [*never_inline(verdict)]
        missing = any(verdict.findings[kind] for kind in UNFINISHED)
        found = all(verdict.shows(*each) for each in plan.seeks)
        patience = plan.patience if found else _LONGEST_SEARCH
        if not missing or time.monotonic() - last_effect > patience:
            return verdict
