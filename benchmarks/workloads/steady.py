"""Ten minutes at full speed, with a retention short enough that pruning keeps pace."""

import time
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders import tables
from benchmarks.contenders.processes import InvoiceIssued, has_rows
from benchmarks.workloads.scale import invoices, payments

MINUTES = 10
MOST_UNHANDLED = 2000


class Load:
    """Keeps a backlog in front of the workers. One invoice in ten goes overdue after 10 s."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.unpaid: list[str] = []
        self.sent = self.overdue = 0

    def handled(self) -> int:
        return marks.count("issued") + marks.count("paid")

    def run_until(self, end: float) -> None:
        while time.time() < end:
            if self.sent - self.handled() > MOST_UNHANDLED:
                time.sleep(0.02)
                continue
            soon = datetime.now(timezone.utc) + timedelta(seconds=10 * self.bench.trial.scale)
            late = [InvoiceIssued(number=number, due=soon) for number in self.bench.numbers(30)]
            numbers = self.bench.numbers(270)
            self.send([*payments(self.unpaid), *late, *invoices(numbers)])
            self.unpaid, self.overdue = numbers, self.overdue + len(late)

    def send(self, messages: list) -> None:
        self.bench.contender.sagas.send_many(messages)
        self.sent += len(messages)

    def finish(self) -> None:
        # Pruning removes the completed sagas, so the proof is the marks and the empty tables.
        self.send(payments(self.unpaid))
        self.bench.wait(
            lambda: not has_rows("messages") and not has_rows("timeouts"),
            lambda: "the last timeout",
        )
        issued, paid, overdue = (set(marks.times(kind)) for kind in ("issued", "paid", "overdue"))
        if len(issued) + len(paid) != self.sent or len(overdue) != self.overdue or overdue & paid:
            raise WorkNotDone(
                f"Of {self.sent} messages and {self.overdue} unpaid invoices, the handlers saw "
                f"{len(issued) + len(paid)} and {len(overdue)}; {len(overdue & paid)} were paid."
            )


def _scalar(query: str) -> float:
    with tables.engine.connect() as connection:
        return float(connection.scalar(sa.text(query)))


def load(bench: Bench) -> dict:
    if not _scalar("SELECT current_setting('autovacuum')::boolean::integer"):
        raise WorkNotDone("This workload needs a PostgreSQL that has autovacuum on.")
    bench.warm_up()
    work = Load(bench)
    figures: dict = {"rates": [], "memory_mb": [], "database_mb": []}
    cpu = bench.cpu()
    for _ in range(MINUTES):
        began, before = time.time(), work.handled() + marks.count("overdue")
        work.run_until(began + 60 * bench.trial.scale)
        handled = work.handled() + marks.count("overdue") - before
        figures["rates"].append(handled / (time.time() - began))
        figures["memory_mb"].append(bench.memory_mb())
        figures["database_mb"].append(_scalar("SELECT pg_database_size(current_database())") / 1e6)
    figures.update(bench.cpu_since(cpu, "steady", work.handled() + marks.count("overdue")))
    work.finish()
    figures["autovacuums"] = _scalar("SELECT sum(autovacuum_count) FROM pg_stat_user_tables")
    figures["rows_pruned"] = _scalar(
        "SELECT sum(n_tup_del) FROM pg_stat_user_tables WHERE relname ~ '_(sagas|history)$'"
    )
    return figures
