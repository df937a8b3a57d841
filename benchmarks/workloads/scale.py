"""Workloads for celery-sagas alone. Their workers are warm and their backlogs sent in bulk."""

import random
import statistics
import time
from datetime import datetime, timezone

import sqlalchemy as sa

from benchmarks import marks
from benchmarks.bench import Bench, in_a_month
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


def fill(bench: Bench) -> dict:
    """Park 10,000 invoices, and copy their rows in SQL until the trial's "waiting" is reached."""
    wanted = bench.sized(bench.trial.options["waiting"])
    if bench.expected.waiting < wanted:
        bench.warm_up()
        numbers = bench.numbers(bench.sized(10_000))
        bench.contender.sagas.send_many(invoices(numbers))
        bench.finish("issued", numbers, waiting=len(numbers))
        bench.stop_workers()
        _copy_waiting_sagas(copies=wanted // len(numbers) - 1)
        bench.expected = bench.contender.stored()
    return {"waiting": bench.expected.waiting}


def _copy_waiting_sagas(copies: int) -> None:
    # A copy's id is a version 8 UUID that ends in the copy's number, so it can equal no other.
    changed = dict.fromkeys(
        ("id", "saga_id", "timeout_id", "trigger_id"),
        "overlay(overlay(t.{0} placing '8' from 15) placing lpad(to_hex(n), 4, '0') from 33)",
    ) | {"key": "t.{0} || '-' || n", "due_at": "t.{0} + n * interval '1 minute'"}
    live = "(SELECT id FROM celery_sagas_sagas WHERE status = 'live')"
    with tables.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for name, saga_id in (("history", "saga_id"), ("timeouts", "saga_id"), ("sagas", "id")):
            table = f"celery_sagas_{name}"
            columns = [c["name"] for c in sa.inspect(connection).get_columns(table)]
            columns = [column for column in columns if column != "seq"]
            values = ", ".join(changed.get(column, "t.{0}").format(column) for column in columns)
            connection.exec_driver_sql(
                f"INSERT INTO {table} ({', '.join(columns)}) SELECT {values}"
                f" FROM {table} t, generate_series(1, {copies}) n WHERE t.{saga_id} IN {live}"
            )
            connection.exec_driver_sql(f"VACUUM ANALYZE {table}")
        connection.exec_driver_sql("CHECKPOINT")


def _rows_scanned() -> int:
    # A connection reports what it has read when it closes.
    tables.engine.dispose()
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    while tables.count(others):
        time.sleep(0.05)
    query = (
        "SELECT sum(seq_tup_read) FROM pg_stat_user_tables"
        " WHERE relname ~ '^celery_sagas_(sagas|timeouts|history)$'"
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
    bench.finish("paid", paid, finished=len(paid) + len(unpaid), alerts=len(unpaid))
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
