"""What following a task costs, for each task and behind a long queue."""

import time
from collections.abc import Callable

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders import following

_TASKS = 400
# The worker looks for lost tasks about twice in a lease.
_LEASES_WATCHED = 5

Send = Callable[[str], None]


def no_ops(bench: Bench) -> dict:
    """The same task and app, with `delay()` and with `enqueue`. It leaves a backlog."""
    ways, figures = (following.delay, following.enqueue), {}
    bench.start_workers()
    for send in ways:
        _run(bench, send, "warm_up", 100)
    for send in ways:
        figures |= _run(bench, send, f"run_{send.__name__}", _TASKS)
    bench.stop_workers()
    for send in ways:
        figures |= _only_send(bench, send, f"send_{send.__name__}")
    return figures


def _run(bench: Bench, send: Send, name: str, count: int) -> dict:
    marks.clear()
    numbers = bench.numbers(bench.sized(count))
    rows = following.rows("done") + (len(numbers) if send is following.enqueue else 0)
    cpu, began = bench.cpu(), time.time()
    for number in numbers:
        send(number)
    rate = len(numbers) / (_finish(bench, numbers, rows) - began)
    return {name: rate, **bench.cpu_since(cpu, name, len(numbers))}


def _only_send(bench: Bench, send: Send, name: str) -> dict:
    def waiting() -> int:
        return following.queued() + following.rows("publishing")

    numbers, before = bench.numbers(bench.sized(_TASKS)), waiting()
    cpu, began = bench.cpu(), time.time()
    for number in numbers:
        send(number)
    figures = {name: len(numbers) / (time.time() - began)}
    figures |= bench.cpu_since(cpu, name, len(numbers))
    if (added := waiting() - before) != len(numbers):
        raise WorkNotDone(f"{len(numbers)} tasks were sent, but {added} are waiting.")
    return figures


def _finish(bench: Bench, numbers: list[str], rows: int) -> float:
    """Wait until every task has run, and this many rows say so. Returns when that was."""
    bench.wait_for_marks("done", len(numbers))
    ended = bench.wait(lambda: following.rows("done") == rows, lambda: f"{rows} finished rows")
    if missing := set(numbers) - marks.times("done").keys():
        raise WorkNotDone(f"{len(missing)} tasks never ran.")
    return ended


def long_queue(bench: Bench) -> dict:
    """An idle worker's statements behind 10 tasks and 2,000, and the copies among those tasks.

    The case shortens the lease, so the tasks are overdue many times over before they run.
    """
    bench.start_workers("--queues", following.sagas.settings.endpoint)
    few, more = bench.numbers(10), bench.numbers(bench.sized(1990))
    figures = {"idle_behind_few": _idle_behind(bench, few)}
    figures["idle_behind_many"] = _idle_behind(bench, more)
    # The worker that runs the tasks is not counted, and the proxy would only slow it down.
    bench.proxy = None
    bench.start_workers()
    numbers = few + more
    _finish(bench, numbers, len(numbers))
    bench.wait(lambda: not following.queued(), lambda: "the queue to empty")
    return figures | {"copies": marks.count("received") - len(numbers)}


def _idle_behind(bench: Bench, numbers: list[str]) -> float:
    """Add these tasks to the queue, and return the worker's statements a second."""
    following.enqueue_together(numbers)
    bench.wait(lambda: not following.rows("publishing"), lambda: "the tasks to be published")
    trips, lease = bench.proxy.trips, following.sagas.settings.call_lease
    # By then the worker has begun to search, and every task is old enough to be looked for.
    time.sleep(3 * lease)
    start, began = len(trips), time.time()
    time.sleep(_LEASES_WATCHED * lease)
    statements = [sql for trip in trips[start:] for sql in trip.statements]
    if not any("published_at" in sql for sql in statements):
        raise WorkNotDone("No search for lost tasks passed the proxy.")
    return len(statements) / (time.time() - began)
