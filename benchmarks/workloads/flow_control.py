"""What a place costs among many shares, how true a rate is, and how soon a back-off holds."""

import itertools
import statistics
import time
from bisect import bisect_right

import sqlalchemy as sa

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders import flow_control, tables
from benchmarks.contenders.flow_control import BACK_OFF, RATE

_FEW, _PLACES_GIVEN = 100, 21
_PLACED = sa.text("SELECT id FROM celery_sagas_tasks WHERE state = 'publishing'")


def many_shares(bench: Bench) -> dict:
    """The statements and the time to give out one place, with 100 shares waiting and 10,000."""
    counted, figures = flow_control.through(bench.proxy.url), {}
    for name, more in (("few", _FEW + _PLACES_GIVEN), ("many", max(_FEW, bench.sized(10_000)))):
        numbers = bench.numbers(more)
        flow_control.enqueue("crowded", numbers, numbers)
        while flow_control.give_places("crowded").again:
            pass
        statements, times = [], []
        for _ in range(_PLACES_GIVEN):
            start = len(bench.proxy.trips)
            _give_one_place(counted)
            statements.append(sum(len(trip.statements) for trip in bench.proxy.trips[start:]))
            times.append(_give_one_place(flow_control.sagas))
        figures[f"place_statements_{name}"] = statistics.median(statements)
        figures[f"place_{name}_ms"] = statistics.median(times) * 1000
    counted.close()
    return figures


def _give_one_place(endpoint: object) -> float:
    """End the task that has the place, and return the seconds taken to give it to the next."""
    with tables.engine.connect() as connection:
        flow_control.end_tasks(list(connection.scalars(_PLACED)))
    began = time.perf_counter()
    if (placed := flow_control.give_places("crowded", endpoint).placed) != 1:
        raise WorkNotDone(f"One place was free, and {placed} were given.")
    return time.perf_counter() - began


def true_rate(bench: Bench) -> dict:
    """Starts are counted by the tasks' own first lines."""
    bench.warm_up()
    numbers = bench.numbers(max(2 * RATE, bench.sized(6 * RATE)))
    flow_control.enqueue("metered", numbers, itertools.cycle(range(10)))
    bench.wait_for_marks("done", len(numbers))
    starts = sorted(marks.times("step").values())
    busiest = max(bisect_right(starts, at + 1) - place for place, at in enumerate(starts))
    return {
        "over_rate": max(0, busiest - RATE),
        "rate_used_percent": 100 * (len(starts) - 1) / (starts[-1] - starts[0]) / RATE,
    }


def back_off(bench: Bench) -> dict:
    """The fifth of a share's tasks backs off, when the others are already in the broker."""
    bench.warm_up()
    numbers = bench.numbers(max(60, bench.sized(200)))
    options = {"seconds": 0.1, "refused": numbers[4]}
    flow_control.enqueue("refusing", numbers, itertools.repeat("acme"), **options)
    ends = []

    def is_stored() -> bool:
        shares = flow_control.sagas.limits.get("refusing").shares
        ends.extend(each.backed_off_until.timestamp() for each in shares if each.backed_off_until)
        return bool(ends)

    bench.wait(is_stored, lambda: "the back-off")
    bench.wait_for_marks("done", len(numbers))
    starts, stored = marks.times("step").values(), ends[0] - BACK_OFF
    if max(starts) < ends[0]:
        raise WorkNotDone("Every task had started before the back-off ended.")
    return {"started_in_back_off": sum(stored + 1 < at < ends[0] for at in starts)}
