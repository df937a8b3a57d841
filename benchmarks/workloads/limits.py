"""Calls under a limit: how fast a big fan-out goes, how full the limit is, and who waits."""

import statistics
import time
from itertools import accumulate

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders import tables
from benchmarks.contenders.calls import PLACES
from benchmarks.contenders.calls import fan_out as call_each

_SMALL_SHARE = 5


def fan_out(bench: Bench) -> dict:
    """Calls a second, from the saga's first handler to its end."""
    bench.warm_up()
    _fan_out(bench, "warm_up", 50)
    return _fan_out(bench, "fan_few", 200) | _fan_out(bench, "fan_many", 2000)


def _fan_out(bench: Bench, name: str, count: int) -> dict:
    marks.clear()
    numbers, cpu = bench.numbers(bench.sized(count)), bench.cpu()
    call_each(numbers, "wide")
    ended = bench.finish("done", numbers, finished=1)
    rate = len(numbers) / (ended - marks.times("begun")[numbers[0]])
    return {name: rate, **bench.cpu_since(cpu, name, len(numbers))}


def saturated(bench: Bench) -> dict:
    """Tasks of 0.25 s, with processes to spare. A place is used only while a task's code runs."""
    bench.warm_up()
    _fan_out(bench, "warm_up", 50)
    marks.clear()
    numbers, leases = bench.numbers(max(4 * PLACES, bench.sized(60))), []

    def sample() -> bool:
        leases.append(tables.count("celery_sagas_tasks WHERE held_until > now()"))
        return marks.count("done") >= len(numbers)

    cpu = bench.cpu()
    call_each(numbers, "narrow", 0.25)
    bench.wait(sample, lambda: "the limited tasks")
    bench.finish("done", numbers, finished=1)
    used = bench.cpu_since(cpu, "saturated", len(numbers))
    if not max(leases):
        raise WorkNotDone("The tasks ran, but no lease was seen.")
    starts, ends = marks.times("step"), marks.times("done")
    # After the last start, nothing is waiting to fill a place.
    first, last = min(starts.values()), max(starts.values())
    busy = sum(min(ends[number], last) - starts[number] for number in numbers)
    changes = sorted([(at, 1) for at in starts.values()] + [(at, -1) for at in ends.values()])
    # Leases are sampled, which could miss a moment. The tasks' own marks miss none.
    most = max(*leases, *accumulate(change for _, change in changes))
    return {
        "places_used_percent": 100 * busy / (PLACES * (last - first)),
        "over_limit": max(0, most - PLACES),
        **used,
    }


def shares(bench: Bench) -> dict:
    """Five calls of 0.1 s, behind 1,000. It leaves those unfinished."""
    bench.warm_up()
    crowd = bench.numbers(max(200, bench.sized(1000)))
    marks.clear()
    call_each(crowd, "narrow", 0.1)
    bench.wait_for_marks("done", PLACES)
    beside = [_small_share(bench) for _ in range(3)]
    bench.stop_workers()
    if not all(passed for _, passed in beside):
        raise WorkNotDone("The big share stood still while a small one ran.")
    return {
        "share_beside_ms": statistics.median(ms for ms, _ in beside),
        "share_passed_by": statistics.median(passed for _, passed in beside),
    }


def _small_share(bench: Bench) -> tuple[float, int]:
    """How long until its last task started, and how many other tasks started meanwhile."""
    numbers, sent = bench.numbers(_SMALL_SHARE), time.time()
    call_each(numbers, "narrow", 0.1)
    bench.wait(lambda: marks.times("done").keys() >= set(numbers), lambda: "the small share")
    bench.finish("done", numbers, finished=1)
    starts = marks.times("step")
    last = max(starts.pop(number) for number in numbers)
    return (last - sent) * 1000, sum(sent < at < last for at in starts.values())
