"""Fills the tables of docs/performance.md, each between its pair of comments, from the results."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import chart
from benchmarks.results import Results

Rows = Iterator[list[str]]
ABSENT = "not run"
NAMES = [name for name, _ in chart.CONTENDERS.values()]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 or value == int(value) else f"{value:.1f}"


def cell(results: Results, figure: str) -> str:
    """The median and range of a figure named like "sagas.drain"."""
    values = results.values(*figure.split("."))
    if not values:
        return ABSENT
    median = number(results.median(*figure.split(".")))
    low, high = number(min(values)), number(max(values))
    return median if low == high else f"{median} ({low} to {high})"


def ratio(results: Results, figure: str, baseline: str) -> float | None:
    ours, theirs = results.median(*figure.split(".")), results.median(*baseline.split("."))
    return ours / theirs if ours is not None and theirs else None


def times(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.{1 if value >= 3 else 2}f}"


def machine(results: Results) -> Rows:
    yield ["Part", "Detail"]
    yield from map(list, results.machine.items())


def headline(results: Results) -> Rows:
    yield ["Against no-op Celery, in one run", "Released", "This code"]
    versions = ("released", "sagas")
    for label, figure in {
        "Round trips for a lone message that starts a saga": "trips_to_start",
        "Round trips for a lone message that completes one": "trips_to_complete",
    }.items():
        yield [label, *(cell(results, f"trips_{case}.{figure}") for case in versions)]
    for label, figure in {
        "Drain": "drain",
        "Burst of due timeouts": "burst",
        "Hot key": "hot_key",
        "End to end, one sender": "end_to_end",
        "One `send`, against `delay()`": "send",
        "Due time to event handler, p95, against an ETA task (lower is better)": "alert_p95_ms",
    }.items():
        yield [label, *(times(ratio(results, f"{c}.{figure}", f"noop.{figure}")) for c in versions)]


def cpu(results: Results) -> Rows:
    yield ["Workload", "System", "Messages a second", "Python CPU, µs", "Database CPU, µs"]
    systems = {"noop": "No-op Celery", "released": "Released", "sagas": "This code"}
    for workload, label in {**chart.WORKLOADS, "send": "Send"}.items():
        # In these two the sender has finished, and its process only watches the worker.
        parts = ["worker"] if workload in ("drain", "burst") else ["worker", "sender"]
        for case, system in systems.items():
            python = _cost(results, case, [f"{workload}_{part}_us" for part in parts])
            database = _cost(results, case, [f"{workload}_database_us"])
            yield [label, system, cell(results, f"{case}.{workload}"), python, database]


def _cost(results: Results, case: str, figures: list[str]) -> str:
    """The median of the figures' sum."""
    repeats = zip(*(results.values(case, figure) for figure in figures), strict=True)
    sums = [sum(repeat) for repeat in repeats]
    return number(statistics.median(sums)) if sums else ABSENT


def rates(results: Results) -> Rows:
    yield ["Messages a second", *NAMES]
    for figure, label in {**chart.WORKLOADS, "send": "Send"}.items():
        yield [label, *(cell(results, f"{case}.{figure}") for case in chart.CONTENDERS)]


def ratios(results: Results) -> Rows:
    yield ["celery-sagas, as a multiple of", *NAMES[1:]]
    for figure, label in {**chart.WORKLOADS, "send": "Send"}.items():
        peers = [f"{case}.{figure}" for case in list(chart.CONTENDERS)[1:]]
        yield [label, *(times(ratio(results, f"sagas.{figure}", peer)) for peer in peers)]


def costs(results: Results) -> Rows:
    yield ["Lower is better", *NAMES]
    for label, figure in {
        "Lateness, p50, ms": "{}.late_p50_ms",
        "Lateness, p99, ms": "{}.late_p99_ms",
        "Due time to alert row, p95, ms": "{}.alert_p95_ms",
        "Worker CPU a drained message, µs": "{}.drain_worker_us",
        "Database CPU a drained message, µs": "{}.drain_database_us",
        "Worker memory, 1,000 parked, MB": "parked_{}.parked_1k_mb",
        "Worker memory, 10,000 parked, MB": "parked_{}.parked_10k_mb",
    }.items():
        yield [label, *(cell(results, figure.format(case)) for case in chart.CONTENDERS)]


def _pairs(results: Results, pairs: list[tuple[str, str, str, str]]) -> Rows:
    yield ["Case", "Result", "Compared with", "Its result", "Ratio"]
    for label, figure, other, baseline in pairs:
        quotient = times(ratio(results, figure, baseline))
        yield [label, cell(results, figure), other, cell(results, baseline), quotient]


def apps(results: Results) -> Rows:
    hand, plain = "By hand", ("Plain backlog", "backlog.backlog")
    trickle = [
        (f"Ten slow senders: {label}", f"session.{figure}", hand, f"session_by_hand.{figure}")
        for label, figure in (
            ("send to handler, p95, ms", "trickle_p95_ms"),
            ("worker CPU a message, µs", "trickle_worker_us"),
        )
    ]
    pairs = [
        ("Drain, a row through `ctx.session`", "session.drain", hand, "session_by_hand.drain"),
        ("Drain, a row through Django's ORM", "django.drain", hand, "django_by_hand.drain"),
        ("Drain on RabbitMQ", "rabbitmq.drain", "No-op tasks", "rabbitmq_noop.drain"),
        ("Backlog, reports on", "reports.backlog", *plain),
        ("Backlog on MariaDB", "mariadb.backlog", *plain),
        ("Backlog on SQLite", "sqlite.backlog", *plain),
        ("Backlog, shared rows", "contended.backlog", "Unbatched", "contended_unbatched.backlog"),
    ]
    return _pairs(results, pairs + trickle)


def scale(results: Results) -> Rows:
    one = ("One worker", "workers_1.backlog")
    pairs = [
        ("A million waiting", "million.backlog", "Empty database", "empty.backlog"),
        ("Its worker memory, MB", "million.memory_mb", "10,000 waiting", "ten_thousand.memory_mb"),
        ("Backlog of 40,000", "backlog_tenfold.backlog", "Backlog of 4,000", "backlog.backlog"),
        ("Saga with 100,000 timeouts", "backlog.big_saga", "With 10", "backlog.small_saga"),
        ("Two workers", "workers_2.backlog", *one),
        ("Four workers", "workers_4.backlog", *one),
    ]
    return _pairs(results, pairs)


def counts(results: Results) -> Rows:
    yield ["Measure", "Result"]
    for label, figure in {
        "Rows read by table scans, with a million waiting": "scans.rows_scanned",
        "An idle worker's queries a second": "idle.idle_queries",
        "An idle worker's share of a core, %": "idle.idle_cpu_percent",
    }.items():
        yield [label, cell(results, figure)]


def slow(results: Results) -> Rows:
    yield ["Measure", "Result"]
    spread = results.median("slow_handlers", "slow_handlers_spread")
    yield ["Time taken, as a multiple of a perfect spread over the pool", times(spread)]


def steady(results: Results) -> Rows:
    yield ["Minute", *map(str, range(1, 11))]
    series = {"Messages a second": "rates", "Worker, MB": "memory_mb", "Disk, MB": "database_mb"}
    for label, figure in series.items():
        for values in results.values("steady", figure):
            yield [label, *map(number, values)]


def ceiling(results: Results) -> Rows:
    yield ["Load", "Database CPU a message, µs", "Calculated: messages a second for each core"]
    for label, figure in {
        "Full batches, sent in bulk, with pruning and vacuum": "steady.steady_database_us",
        "Single sends, as in End to end": "sagas.end_to_end_database_us",
        "Single sends and batches of one, as with slow senders": "session.trickle_database_us",
    }.items():
        cost = results.median(*figure.split("."))
        yield [label, cell(results, figure), number(round(1e6 / cost, -2)) if cost else ABSENT]


TABLES = (machine, headline, cpu, rates, ratios, costs, apps, slow, scale, counts, steady, ceiling)


def was_run(row: list[str]) -> bool:
    return row[-2:] != [ABSENT, ABSENT]


def markdown(rows: Rows) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def filled(text: str, results: Results) -> str:
    tables = {table.__name__: table for table in TABLES}
    return re.sub(
        r"<!-- table: (\w+) -->\n.*?<!-- end -->",
        lambda at: f"<!-- table: {at[1]} -->\n\n{markdown(tables[at[1]](results))}\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


def redraw(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    (docs / "performance.svg").write_text(chart.draw(results), encoding="utf-8")
