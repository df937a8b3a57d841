"""Workloads that count the worker's round trips to PostgreSQL. The sender bypasses the proxy."""

import re
import statistics
import time
from collections.abc import Callable

import sqlalchemy as sa

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone, in_a_month
from benchmarks.proxy import Trip

_QUIET = 0.05
# A prepared statement is named after its table.
_OPTIONAL_TABLES = re.compile(r"celery_sagas_(\w{8}_)?(lookups|receipts)")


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
        "statements": sum(_statements(each, "") for each in (starting, completing)),
        "optional_statements": sum(
            _statements(each, _OPTIONAL_TABLES) for each in (starting, completing)
        ),
    }


def _statements(rounds: list[list[Trip]], pattern: str | re.Pattern) -> int:
    """How many statements of a typical round match."""
    return statistics.median_low(
        sum(bool(re.search(pattern, sql)) for trip in trips for sql in trip.statements)
        for trips in rounds
    )


def _rounds(bench: Bench, work: Callable[[], None]) -> list[list[Trip]]:
    rounds = []
    for _ in range(7):
        marks.clear()
        start = _when_quiet(bench)
        work()
        rounds.append(bench.proxy.trips[start : _when_quiet(bench)])
    return rounds


def lone_ask(bench: Bench) -> dict:
    """A message that does use the optional tables, to show that the proxy would see it."""
    bench.warm_up()
    rounds = _rounds(bench, lambda: bench.contender.ask(*bench.numbers(1)))
    if not (seen := _statements(rounds, _OPTIONAL_TABLES)):
        raise WorkNotDone("An ask was answered, but no statement on its table passed the proxy.")
    return {"optional_statements_of_ask": seen}


def ordinary_tasks(bench: Bench) -> dict:
    """Queries for 50 tasks that no saga called, beside those for one that a saga did call."""
    bench.warm_up()
    borrowed = []

    def note_borrowing(*_: object) -> None:
        borrowed.append(1)

    def ordinary() -> None:
        numbers = bench.numbers(bench.sized(50))
        # The sender bypasses the proxy, but it would need a connection to make a query.
        sa.event.listen(sa.Pool, "checkout", note_borrowing)
        for number in numbers:
            bench.contender.work.delay(number, 0)
        sa.event.remove(sa.Pool, "checkout", note_borrowing)
        bench.finish("done", numbers)

    def called() -> None:
        numbers = bench.numbers(1)
        bench.contender.fan_out(numbers, limit=None)
        bench.finish("done", numbers, finished=1)

    queries = _statements(_rounds(bench, ordinary), "") + len(borrowed)
    if not (of_call := _statements(_rounds(bench, called), "")):
        raise WorkNotDone("A saga called a task, but no statement passed the proxy.")
    return {"ordinary_task_queries": queries, "called_task_queries": of_call}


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
