"""What a workload works with: a contender, its workers, and proof that the work was done.

Run as a module, in the contender's own interpreter, it performs the current trial.
"""

import importlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

from benchmarks import marks, usage
from benchmarks.contenders import Stored, tables
from benchmarks.proxy import CountingProxy
from benchmarks.trial import Trial, current

PATIENCE = 120
"""Seconds to wait for any one thing before the trial fails."""


class WorkNotDone(Exception):
    pass


def in_a_month() -> datetime:
    return datetime.now(timezone.utc) + timedelta(days=30)


class Bench:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.contender = importlib.import_module(f"benchmarks.contenders.{trial.contender}")
        self.figures: dict = {}
        self.workers: list[subprocess.Popen] = []
        self.proxy = CountingProxy(trial.database_url) if trial.options.get("proxy") else None
        tables.create()
        self.contender.prepare()
        self.expected = self.contender.stored()
        self._database_pid = usage.postgresql_pid(tables.engine)
        # Starting from the clock keeps numbers new in a database that an earlier trial used.
        self._next_number = time.time_ns() // 1000

    def sized(self, count: int) -> int:
        return max(2, round(count * self.trial.scale))

    def numbers(self, count: int) -> list[str]:
        self._next_number += count
        return [str(n) for n in range(self._next_number - count, self._next_number)]

    def start_workers(self, *options: str) -> None:
        trial = replace(self.trial, database_url=self.proxy.url) if self.proxy else self.trial
        for _ in range(trial.options.get("workers", 1)):
            command = [*self.contender.worker_command(len(self.workers)), *options]
            worker = subprocess.Popen(command, env=trial.environment(), start_new_session=True)
            self.workers.append(worker)

    def warm_up(self) -> None:
        """Have workers running, connected and idle."""
        if not self.workers:
            self.start_workers()
            numbers = self.numbers(self.sized(100))
            self.send_invoices(numbers)
            self.finish("paid", numbers, finished=len(numbers), handled=2 * len(numbers))
        marks.clear()

    def stop_workers(self) -> None:
        for worker in self.workers:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        self.workers.clear()

    def send_invoices(self, numbers: list[str]) -> None:
        due, issue = in_a_month(), self.contender.issue
        if not self.workers:
            issue = getattr(self.contender, "issue_into_backlog", issue)
        for number in numbers:
            issue(number, due)
        for number in numbers:
            self.contender.pay(number)

    def wait(
        self, condition: Callable[[], object], what: Callable[[], str], patience=PATIENCE
    ) -> float:
        """Returns the time at which the check that succeeded began."""
        started = time.time()
        deadline = started + patience
        while (began := time.time()) < deadline:
            if condition():
                return began
            self.check_workers(what)
            # Checking takes CPU from the contender, so do it only often enough for 1% accuracy.
            time.sleep(max(0.003, (began - started) / 100))
        raise WorkNotDone(f"Gave up waiting for {what()}.")

    def check_workers(self, what: Callable[[], str]) -> None:
        if any(worker.poll() is not None for worker in self.workers):
            raise WorkNotDone(f"A worker exited while waiting for {what()}.")

    def wait_for_marks(self, kind: str, count: int) -> float:
        return self.wait(
            lambda: marks.count(kind) >= count,
            lambda: f"{count} {kind!r} handlers, of which {marks.count(kind)} ran",
            self.trial.options.get("patience", PATIENCE),
        )

    def finish(
        self, kind: str, numbers: list[str], *, waiting=0, finished=0, handled=0, rows=0
    ) -> float:
        """Wait until each number's handler ran and the database shows it; return when that was."""
        ended = self.wait_for_marks(kind, len(numbers))
        if self.expected is not None:
            written = rows + (handled if "effect" in self.trial.options else 0)
            self.expected = Stored(
                self.expected.waiting + waiting,
                self.expected.finished + finished,
                self.expected.written + written,
            )
            ended = self.wait(
                lambda: self.contender.stored() == self.expected,
                lambda: f"{self.expected}; the database has {self.contender.stored()}",
                self.trial.options.get("commit_patience", PATIENCE),
            )
        if missing := set(numbers) - set(marks.times(kind)):
            raise WorkNotDone(f"The {kind!r} handler never ran for {len(missing)} messages.")
        return ended

    def cpu(self) -> dict[str, float]:
        used = {"worker": sum(usage.cpu_seconds(worker.pid) for worker in self.workers)}
        used["sender"] = time.process_time()
        if self._database_pid:
            used["database"] = usage.cpu_seconds(self._database_pid)
        return used

    def cpu_since(self, before: dict[str, float], name: str, messages: int) -> dict[str, float]:
        return {
            f"{name}_{part}_us": (seconds - before[part]) / messages * 1e6
            for part, seconds in self.cpu().items()
        }

    def memory_mb(self) -> float:
        return sum(usage.memory_mb(worker.pid) for worker in self.workers)


def perform(trial: Trial) -> dict:
    bench = Bench(trial)
    try:
        for workload in trial.workloads:
            module, function = workload.split(".")
            run = getattr(importlib.import_module(f"benchmarks.workloads.{module}"), function)
            marks.clear()
            bench.figures.update(run(bench))
    finally:
        bench.stop_workers()
    return bench.figures


if __name__ == "__main__":
    # Workers are in sessions of their own, so only `perform` can stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    Path(current().folder, "figures.json").write_text(json.dumps(perform(current())))
