"""Workloads for celery-sagas alone. Their workers are warm and their backlogs sent in bulk."""

import random
import statistics
import time
from datetime import datetime, timezone

import sqlalchemy as sa

from benchmarks import copies, marks
from benchmarks.bench import Bench, WorkNotDone, in_a_month
from benchmarks.contenders import tables
from benchmarks.contenders.processes import InvoiceIssued, InvoicePaid, OrderPlaced, has_rows


def invoices(numbers: list[str]) -> list[InvoiceIssued]:
    due = in_a_month()
    return [InvoiceIssued(number=number, due=due) for number in numbers]


def payments(numbers: list[str]) -> list[InvoicePaid]:
    return [InvoicePaid(number=number) for number in numbers]


def backlog(bench: Bench) -> dict:
    bench.warm_up()
    numbers = bench.numbers(bench.sized(bench.trial.options.get("invoices", 2000)))
    messages = 2 * len(numbers)
    bench.contender.sagas.send_many(invoices(numbers) + payments(numbers))
    cpu = bench.cpu()
    ended = bench.finish("paid", numbers, finished=len(numbers), handled=messages)
    rate = messages / (ended - min(marks.times("issued").values()))
    used = bench.cpu_since(cpu, "backlog", messages)
    return {"backlog": rate, "memory_mb": bench.memory_mb(), **used}


def journal_bodies(bench: Bench) -> dict:
    """Follows a backlog, to show that the journal kept as much as the trial asked of it."""
    is_full = bench.trial.options.get("settings", {}).get("sagas_journal") == "full"
    bodies = tables.count("celery_sagas_events WHERE body IS NOT NULL")
    if bodies < 2 * bench.expected.finished if is_full else bodies:
        raise WorkNotDone(f"{bench.expected.finished} invoices left {bodies} journal bodies.")
    return {"journal_bodies": bodies}


def fill(bench: Bench) -> dict:
    """Park one invoice, and copy its rows until the trial's "waiting" is reached."""
    wanted = bench.sized(bench.trial.options["waiting"])
    if bench.expected.waiting < wanted:
        bench.warm_up()
        original, *others = bench.numbers(wanted)
        bench.contender.issue(original, in_a_month())
        bench.finish("issued", [original], waiting=1)
        bench.stop_workers()
        copies.make(original, len(others), "sagas", "timeouts", "events")
        bench.expected = bench.contender.stored()
    if bench.expected.waiting < wanted:
        raise WorkNotDone(f"Only {bench.expected.waiting} of {wanted} sagas are waiting.")
    return {"waiting": bench.expected.waiting}


def _rows_scanned() -> int:
    # A connection reports what it has read when it closes.
    tables.engine.dispose()
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    while tables.count(others):
        time.sleep(0.05)
    query = (
        "SELECT sum(seq_tup_read) FROM pg_stat_user_tables"
        " WHERE relname ~ '^celery_sagas_(sagas|timeouts|history|journal)$'"
    )
    with tables.engine.connect() as connection:
        return int(connection.scalar(sa.text(query)))


def table_scans(bench: Bench) -> dict:
    """Rows of the big tables read without an index, while sagas start, end and time out."""
    sagas = bench.contender.sagas
    bench.stop_workers()
    sagas.close()
    before = _rows_scanned()
    paid, unpaid = bench.numbers(bench.sized(500)), bench.numbers(bench.sized(500))
    overdue = [InvoiceIssued(number=n, due=datetime.now(timezone.utc), alert=True) for n in unpaid]
    sagas.send_many(invoices(paid) + overdue + payments(paid))
    bench.start_workers()
    bench.wait_for_marks("alert", len(unpaid))
    bench.wait(lambda: not has_rows("messages"), lambda: "the last message")
    bench.stop_workers()
    sagas.close()
    scanned = _rows_scanned() - before
    bench.finish("paid", paid, finished=len(paid) + len(unpaid), rows=len(unpaid))
    return {"rows_scanned": scanned}


def big_saga(bench: Bench) -> dict:
    """Messages that each move one named timeout of a saga that holds many others."""
    bench.warm_up()
    rates: dict[str, list[float]] = {"small_saga": [], "big_saga": []}
    for name, orders, each in (("small_saga", 1, 9), ("big_saga", bench.sized(100), 999)):
        _order(bench, name, orders, added=orders * each, timeouts=each)
        _order(bench, name, 1, added=1, name="latest")
    # In turns, because a round is too short for the machine's own swings to even out.
    for _ in range(5):
        for name, measured in rates.items():
            measured.append(_order(bench, name, bench.sized(2000), added=0, name="latest"))
    return {name: statistics.median(measured) for name, measured in rates.items()}


def _order(bench: Bench, account: str, count: int, *, added: int, **fields: object) -> float:
    """Send orders that leave `added` more timeouts waiting, and return their rate."""
    numbers = bench.numbers(count)
    bench.contender.sagas.send_many(
        [OrderPlaced(account=account, number=number, **fields) for number in numbers]
    )
    ended = bench.finish("ordered", numbers, waiting=added)
    rate = count / (ended - min(marks.times("ordered").values()))
    marks.clear()
    return rate


def slow_handlers(bench: Bench) -> dict:
    """Forty 0.25 s handlers among 1,000 fast ones: half of them scattered, half in one clump."""
    bench.warm_up()
    numbers = bench.numbers(bench.sized(1040))
    messages, middle, half = invoices(numbers), len(numbers) // 2, bench.sized(20)
    clump = messages[middle : middle + half]
    scattered = random.Random(0).sample(messages[:middle] + messages[middle + half :], half)
    for message in clump + scattered:
        messages[numbers.index(message.number)] = message.model_copy(update={"pause": 0.25})
    bench.contender.sagas.send_many(messages)
    ended = bench.finish("issued", numbers, waiting=len(numbers))
    ideal = 2 * half * 0.25 / bench.trial.options["processes"]
    return {"slow_handlers_spread": (ended - min(marks.times("issued").values())) / ideal}
