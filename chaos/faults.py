"""The faults. Each strikes, lasts for a while, and puts right only what it broke."""

from __future__ import annotations

import contextlib
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from celery_sagas.testing.waiting import wait_until
from chaos.ledger import Ledger
from chaos.processes import Process
from chaos.proxy import Proxy
from chaos.rig import Rig
from chaos.servers import Broker, Database

WORKERS = 3


@dataclass
class Site:
    """All that a fault can reach."""

    rig: Rig
    ledger: Ledger  # Not through the proxy.
    database: Database
    broker: Broker
    database_link: Proxy
    broker_link: Proxy
    dice: random.Random
    longest_fault: float
    workers: list[Process] = field(default_factory=list)

    def start_worker(self, index: int) -> Process:
        name = f"worker{index}"
        return Process(self.rig.folder / f"{name}.log", "chaos.rig:run_worker", self.rig, name)

    def linger(self) -> None:
        time.sleep(self.dice.uniform(0.2, 1) * self.longest_fault)


def kill_child(site: Site) -> None:
    worker = site.dice.choice(site.workers)
    child = site.dice.choice(wait_until(worker.children, "a worker to start its pool"))
    with contextlib.suppress(psutil.NoSuchProcess):
        child.kill()


def kill_child_in_handler(site: Site) -> None:
    site.rig.traps.set("kill-child")
    site.rig.traps.wait("kill-child")


def kill_child_in_task(site: Site) -> None:
    """A called task dies after its effect, or an undo before it."""
    site.rig.traps.set("kill-task")
    site.rig.traps.wait("kill-task")


def kill_child_after_inline_task(site: Site) -> None:
    """The task has ended, and nothing has been stored of that."""
    site.rig.traps.set("kill-inline")
    site.rig.traps.wait("kill-inline")


def kill_child_in_enqueued_task(site: Site) -> None:
    _kill_errands(site, ["plain-enqueued"])


def kill_child_in_later_runs(site: Site) -> None:
    """Each kind of replacement and of retry dies before its effect."""
    kinds = "replaced", "chained", "retrying", "flaky"
    _kill_errands(site, [f"{kind}-{site.dice.choice(['enqueued', 'called'])}" for kind in kinds])


def _kill_errands(site: Site, names: list[str]) -> None:
    for name in names:
        site.rig.traps.set(f"kill-{name}")
    for name in names:
        site.rig.traps.wait(f"kill-{name}")


def kill_worker(site: Site) -> None:
    _replace_workers(site, [site.dice.randrange(WORKERS)])


def kill_all_workers(site: Site) -> None:
    _replace_workers(site, list(range(WORKERS)))


def _replace_workers(site: Site, indexes: list[int]) -> None:
    for index in indexes:
        if site.workers[index].exit_code is not None:
            raise RuntimeError(f"worker{index} had exited by itself.")
        site.workers[index].kill()
    site.linger()
    for index in indexes:
        site.workers[index] = site.start_worker(index)


def freeze_worker_in_transaction(site: Site) -> None:
    site.rig.traps.set("freeze-worker")
    frozen = wait_until(lambda: [w for w in site.workers if w.is_frozen], "a worker to freeze")
    site.linger()
    site.linger()
    frozen[0].signal_group(signal.SIGCONT)


def restart_database(site: Site) -> None:
    site.database.kill()
    site.linger()
    site.database.start()


def wipe_broker(site: Site) -> None:
    site.broker.wipe()
    site.linger()
    site.broker.start()


def cut_database(site: Site) -> None:
    _cut(site, site.database_link)


def cut_broker(site: Site) -> None:
    _cut(site, site.broker_link)


def _cut(site: Site, link: Proxy) -> None:
    with link.down():
        site.linger()


def stall_database(site: Site) -> None:
    _stall(site, site.database_link)


def stall_broker(site: Site) -> None:
    _stall(site, site.broker_link)


def _stall(site: Site, link: Proxy) -> None:
    with link.stalled():
        site.linger()
        site.linger()


def lose_database_replies(site: Site) -> None:
    _lose_replies(site, site.database_link)


def lose_broker_replies(site: Site) -> None:
    _lose_replies(site, site.broker_link)


def _lose_replies(site: Site, link: Proxy) -> None:
    """A commit or a publish takes effect, and its author is told that it failed."""
    with link.stalled(replies_only=True):
        site.linger()
        link.cut()


Fault = Callable[[Site], None]

ALL: tuple[Fault, ...] = (
    kill_child,
    kill_child_in_handler,
    kill_child_in_task,
    kill_child_after_inline_task,
    kill_child_in_enqueued_task,
    kill_child_in_later_runs,
    kill_worker,
    kill_all_workers,
    freeze_worker_in_transaction,
    restart_database,
    wipe_broker,
    cut_database,
    cut_broker,
    stall_database,
    stall_broker,
    lose_database_replies,
    lose_broker_replies,
)


def schedule(dice: random.Random, kinds: tuple[Fault, ...], count: int) -> list[Fault]:
    """Shuffled rounds, so that every kind comes up equally often."""
    rounds = [dice.sample(kinds, len(kinds)) for _ in range(0, count, len(kinds))]
    return [fault for faults in rounds for fault in faults][:count]
