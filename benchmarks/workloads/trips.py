"""Workloads that count the worker's round trips to PostgreSQL. The sender bypasses the proxy."""

import statistics
import time

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone, in_a_month
from benchmarks.proxy import Trip

_QUIET = 0.05


def lone_message(bench: Bench) -> dict:
    """Messages that each find the worker idle: one starts a saga, and the next completes it.

    The case turns polling off, so a message's trips are all those since it was sent. The median
    leaves out the few messages that met a new connection or a periodic job.
    """
    bench.warm_up()
    starting, completing = [], []
    for number in bench.numbers(max(7, bench.sized(15))):
        marks.clear()
        start = _when_quiet(bench)
        bench.contender.issue(number, in_a_month())
        bench.finish("issued", [number], waiting=1)
        middle = _when_quiet(bench)
        bench.contender.pay(number)
        bench.finish("paid", [number], waiting=-1, finished=1)
        end = _when_quiet(bench)
        starting.append(bench.proxy.trips[start:middle])
        completing.append(bench.proxy.trips[middle:end])
    return {
        "trips_to_start": statistics.median_low(map(_until_commit, starting)),
        "trips_to_complete": statistics.median_low(map(_until_commit, completing)),
        "trips_after_commit": statistics.median_low(
            len(trips) - _until_commit(trips) for trips in starting + completing
        ),
    }


def _when_quiet(bench: Bench) -> int:
    """The number of trips so far, once the worker has stopped making them."""

    def is_quiet() -> bool:
        before = len(bench.proxy.trips)
        time.sleep(_QUIET)
        return len(bench.proxy.trips) == before

    bench.wait(is_quiet, lambda: "the worker to leave the database alone")
    return len(bench.proxy.trips)


def _until_commit(trips: list[Trip]) -> int:
    commits = [count for count, trip in enumerate(trips, 1) if trip.committed]
    if not commits:
        raise WorkNotDone("A message was handled, but no COMMIT passed the proxy.")
    return commits[-1]


def idle(bench: Bench) -> dict:
    bench.warm_up()
    time.sleep(1)
    queries, cpu, began = len(bench.proxy.trips), bench.cpu(), time.time()
    time.sleep(bench.sized(10))
    seconds = time.time() - began
    return {
        "idle_queries": (len(bench.proxy.trips) - queries) / seconds,
        "idle_cpu_percent": (bench.cpu()["worker"] - cpu["worker"]) / seconds * 100,
    }
