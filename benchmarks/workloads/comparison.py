"""Workloads that every contender can run."""

import multiprocessing
import random
import time
from datetime import datetime, timezone

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone, in_a_month
from benchmarks.contenders import tables


def percentile(values: list[float], percent: int) -> float:
    """Nearest rank."""
    return sorted(values)[-(-len(values) * percent // 100) - 1]


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, timezone.utc)


def invoice_numbers(bench: Bench) -> list[str]:
    return bench.numbers(bench.sized(bench.trial.options.get("invoices", 2000)))


def drain(bench: Bench) -> dict:
    """Start the worker on a backlog; the clock starts with its first handler."""
    bench.stop_workers()
    numbers = invoice_numbers(bench)
    messages = 2 * len(numbers)
    cpu, began = bench.cpu(), time.time()
    bench.send_invoices(numbers)
    sent = {"send": messages / (time.time() - began), **bench.cpu_since(cpu, "send", messages)}
    bench.start_workers()
    bench.wait_for_marks("issued", 1)
    cpu = bench.cpu()
    ended = bench.finish("paid", numbers, finished=len(numbers), handled=messages)
    rate = messages / (ended - min(marks.times("issued").values()))
    return {**sent, "drain": rate, **bench.cpu_since(cpu, "drain", messages)}


def end_to_end(bench: Bench) -> dict:
    bench.warm_up()
    numbers = invoice_numbers(bench)
    messages = 2 * len(numbers)
    cpu, began = bench.cpu(), time.time()
    bench.send_invoices(numbers)
    ended = bench.finish("paid", numbers, finished=len(numbers), handled=messages)
    rate = messages / (ended - began)
    return {"end_to_end": rate, **bench.cpu_since(cpu, "end_to_end", messages)}


def lateness_ms(kind: str, due: dict[str, float]) -> list[float]:
    marked = marks.times(kind)
    late = [(marked[number] - at) * 1000 for number, at in due.items()]
    # DBOS keeps deadlines in whole milliseconds.
    if min(late) < -1:
        raise WorkNotDone(f"A timeout fired {-min(late):.0f} ms early.")
    return late


def burst(bench: Bench) -> dict:
    """Timeouts due at one instant. Follows end_to_end, whose rate says how long set-up takes."""
    numbers = invoice_numbers(bench)
    lead = 0.5 + 2.2 * len(numbers) / bench.figures["end_to_end"]
    while True:
        due = time.time() + lead
        for number in numbers:
            bench.contender.issue(number, moment(due))
        in_time = bench.wait_for_marks("issued", len(numbers)) < due - 0.2
        time.sleep(max(0, due - 0.05 - time.time()))
        cpu = bench.cpu()
        ended = bench.finish("overdue", numbers, finished=len(numbers))
        lateness_ms("overdue", dict.fromkeys(numbers, due))
        if in_time:
            rate = len(numbers) / (ended - due)
            return {"burst": rate, **bench.cpu_since(cpu, "burst", len(numbers))}
        marks.clear()
        numbers, lead = invoice_numbers(bench), 2 * lead


def lateness(bench: Bench) -> dict:
    """100 timeouts spread over 2.5 s, each of which leads to an alert row."""
    bench.warm_up()
    numbers = bench.numbers(bench.sized(100))
    first = time.time() + 0.5 + len(numbers) / 200
    due = {number: first + index / 40 for index, number in enumerate(numbers)}
    for number in numbers:
        bench.contender.issue(number, moment(due[number]), alert=True)
    bench.finish("alert", numbers, finished=len(numbers), rows=len(numbers))
    late = lateness_ms("overdue", due)
    return {
        "late_p50_ms": percentile(late, 50),
        "late_p99_ms": percentile(late, 99),
        "alert_p95_ms": percentile(lateness_ms("alert", due), 95),
    }


def hot_key(bench: Bench) -> dict:
    bench.warm_up()
    numbers = bench.numbers(bench.sized(bench.trial.options.get("orders", 500)))
    cpu, began = bench.cpu(), time.time()
    for number in numbers:
        bench.contender.order("hot", number)
    ended = bench.finish("ordered", numbers, waiting=len(numbers))
    return {
        "hot_key": len(numbers) / (ended - began),
        **bench.cpu_since(cpu, "hot_key", len(numbers)),
    }


def parked(bench: Bench) -> dict:
    """Worker memory with 1,000 and then 10,000 invoices waiting."""
    bench.warm_up()
    figures = {}
    for name, more in (("parked_1k_mb", 1000), ("parked_10k_mb", 9000)):
        marks.clear()
        numbers = bench.numbers(bench.sized(more))
        for number in numbers:
            bench.contender.issue(number, in_a_month())
        bench.finish("issued", numbers, waiting=len(numbers), handled=len(numbers))
        figures[name] = bench.memory_mb()
    return figures


def _send_slowly(bench: Bench, schedule: dict[str, float]) -> None:
    tables.engine.dispose(close=False)
    for number, at in schedule.items():
        time.sleep(max(0, at - time.time()))
        bench.contender.issue(number, in_a_month())


def slow_senders(bench: Bench) -> dict:
    """Ten processes send 100 messages a second between them, so batches stay tiny."""
    bench.warm_up()
    numbers = bench.numbers(bench.sized(200))
    first, chance = time.time() + 0.3, random.Random(0)
    times = sorted(first + chance.uniform(0, len(numbers) / 100) for _ in numbers)
    plan = list(zip(numbers, times, strict=True))
    fork = multiprocessing.get_context("fork")
    senders = [
        fork.Process(target=_send_slowly, args=(bench, dict(plan[n::10]))) for n in range(10)
    ]
    cpu = bench.cpu()
    for sender in senders:
        sender.start()
    bench.finish("issued", numbers, waiting=len(numbers), handled=len(numbers))
    used = bench.cpu_since(cpu, "trickle", len(numbers))
    for sender in senders:
        sender.join()
    delays = lateness_ms("issued", dict(plan))
    return {
        "trickle_p50_ms": percentile(delays, 50),
        "trickle_p95_ms": percentile(delays, 95),
        **used,
    }
