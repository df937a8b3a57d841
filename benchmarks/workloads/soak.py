"""An hour of workflows at a steady rate, with its first five minutes set against its last five."""

import time

import sqlalchemy as sa

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders import tables
from benchmarks.contenders.soak import errand
from benchmarks.workloads.comparison import lateness_ms, moment, percentile

RATE, SECONDS, WINDOWS = 10, 3600, 12
"""Workflows a second, for how long, and into how many equal parts that time is cut."""
_TIMEOUT_SECONDS = 10
_SIZES = sa.text(
    "SELECT substr(relname, length('celery_sagas_') + 1), pg_total_relation_size(relid)"
    " FROM pg_stat_user_tables WHERE starts_with(relname, 'celery_sagas_')"
)
_VACUUMS = sa.text("SELECT sum(autovacuum_count) FROM pg_stat_user_tables")


def steady_load(bench: Bench) -> dict:
    """Times count from when a start was planned, so a sender that is held up hides no delay."""
    bench.warm_up()
    each = bench.sized(RATE * SECONDS // WINDOWS)
    windows = [bench.numbers(each) for _ in range(WINDOWS)]
    numbers = [number for window in windows for number in window]
    before, sizes, cpu, began = _sizes(bench), [], bench.cpu(), time.time()
    starts = {number: began + index / RATE for index, number in enumerate(numbers)}
    due = {number: at + _TIMEOUT_SECONDS for number, at in starts.items()}
    for window in windows:
        for number in window:
            time.sleep(max(0, starts[number] - time.time()))
            errand.delay(number, moment(due[number]))
        bench.check_workers(lambda: "the soak to end")
        sizes.append(_sizes(bench))
    used = bench.cpu_since(cpu, "soak", len(numbers))
    bench.finish("overdue", numbers, finished=len(numbers))
    for kind in ("begun", "step", "done"):
        if missing := set(numbers) - marks.times(kind).keys():
            raise WorkNotDone(f"{len(missing)} workflows ended without their {kind!r} task.")
    figures = {
        "completed": len(numbers),
        "tasks_repeated": sum(map(marks.count, ("begun", "step", "done"))) - 3 * len(numbers),
        "growth_kb": (sizes[-1]["all_mb"] - before["all_mb"]) * 1000 / len(numbers),
        "all_mb_by_window": [size["all_mb"] for size in sizes],
        "autovacuums": _autovacuums(),
    }
    for name, index in (("first", 0), ("last", -1)):
        window = sizes[index] | _delays("calls", "done", starts, windows[index])
        window |= _delays("late", "overdue", due, windows[index])
        figures |= {f"{name}_{figure}": value for figure, value in window.items()}
    return figures | used


def _delays(name: str, kind: str, planned: dict[str, float], numbers: list[str]) -> dict:
    delays = lateness_ms(kind, {number: planned[number] for number in numbers})
    return {f"{name}_p{percent}_ms": percentile(delays, percent) for percent in (50, 99)}


def _sizes(bench: Bench) -> dict[str, float]:
    """Each table with its indexes, their total, and the worker's memory."""
    with tables.engine.connect() as connection:
        sizes = {f"{table}_mb": size / 1e6 for table, size in connection.execute(_SIZES)}
    return sizes | {"all_mb": sum(sizes.values()), "memory_mb": bench.memory_mb()}


def _autovacuums() -> int:
    with tables.engine.connect() as connection:
        return int(connection.scalar(_VACUUMS))
