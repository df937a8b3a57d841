"""One run: steady load on three workers, a seeded series of faults, then the verdict."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from celery_sagas import Sagas
from celery_sagas.testing.waiting import wait_until
from chaos import faults
from chaos.checker import Verdict, check, wrongly_parked
from chaos.faults import ALL, WORKERS, Fault, Site
from chaos.ledger import Ledger
from chaos.processes import Process
from chaos.proxy import Proxy
from chaos.rig import Rig
from chaos.servers import Broker, Database


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    deposits: int = 34_000  # Each is a message and a timeout.
    faults: int = 39
    kinds: tuple[Fault, ...] = ALL
    rate: float = 400  # New messages a second, while the workers keep up.
    longest_term: float = 8  # Seconds until a timeout: some within the ETA horizon, some beyond.
    longest_fault: float = 2.5
    patience: float = 60  # Seconds without a new effect before what is missing counts as lost.
    patch: str | None = None
    mischief_every: int = 0  # One group of messages in this many has a bad neighbour.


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
        rig = Rig("chaos.app:build", folder, database_link.url, broker_link.url, patch=plan.patch)
        site = Site(
            rig,
            Ledger(database.url()),
            database,
            broker,
            database_link,
            broker_link,
            random.Random(plan.seed),
            plan.longest_fault,
        )
        return _run(plan, site, say)


def _run(plan: Plan, site: Site, say: Callable[[str], object]) -> Verdict:
    sagas = replace(site.rig, patch=None, database_url=site.database.url()).build()
    sagas.migrate()
    site.ledger.create()
    with contextlib.ExitStack() as stack:
        stack.callback(sagas.close)
        stack.callback(site.ledger.engine.dispose)
        stack.callback(lambda: [worker.kill() for worker in site.workers])
        site.workers.extend(map(site.start_worker, range(WORKERS)))
        pace = (plan.seed, plan.rate, plan.deposits, plan.longest_term, plan.mischief_every)
        load = Process(site.rig.folder / "load.log", "chaos.load:run", site.rig, *pace)
        stack.callback(load.kill)
        _strike_all(plan, site, say)
        site.rig.traps.set("stop-load")
        if load.wait(timeout=120 + 4 * plan.deposits / plan.rate):
            raise RuntimeError(f"The sender failed:\n{load.log.read_text()[-3000:]}")
        return _settle(plan, site.ledger, sagas)


def _strike_all(plan: Plan, site: Site, say: Callable[[str], object]) -> None:
    started = time.monotonic()
    for number, fault in enumerate(faults.schedule(site.dice, plan.kinds, plan.faults), 1):
        _wait_for_work(site, workers=1)
        handled = _wait_for_count(site, plan.deposits * (number - 1) // plan.faults)
        elapsed = time.monotonic() - started
        say(f"{elapsed:6.1f} s {handled:8,} handled  fault {number}: {fault.__name__}")
        faults.strike(site, fault)
    _wait_for_work(site, workers=WORKERS)


def _wait_for_count(site: Site, least: int) -> int:
    """Faults are spread over the messages, however fast the machine is."""
    wait_until(
        lambda: site.ledger.count("handled") >= least,
        f"{least} messages to be handled",
        timeout=120,
        interval=0.3,
        progress=lambda: site.ledger.count("handled"),
    )
    return site.ledger.count("handled")


def _wait_for_work(site: Site, workers: int) -> None:
    """Nobody steps in: the deployment must get back to work by itself."""
    position = site.ledger.position()
    wait_until(
        lambda: len(site.ledger.workers_since(position)) >= workers,
        f"{workers} of the workers to handle something",
        interval=0.2,
        timeout=120,
    )


def _settle(plan: Plan, ledger: Ledger, sagas: Sagas) -> Verdict:
    """Wait until nothing is missing, or nothing has happened for too long."""
    position, last_effect = None, time.monotonic()
    while True:
        time.sleep(1)
        if position != (position := ledger.position()):
            last_effect = time.monotonic()
            continue
        verdict = check(ledger.read())
        doomed = ledger.read("doomed")
        parked = [(each.body, each.error) for each in sagas.failed.list(limit=len(doomed) + 100)]
        verdict.findings["parked"] = [*wrongly_parked(doomed, parked)]
        missing = verdict.findings["lost"] + verdict.findings["parked"]
        if not missing or time.monotonic() - last_effect > plan.patience:
            return verdict
