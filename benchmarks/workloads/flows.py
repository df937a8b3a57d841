"""What a workflow costs as its record grows, and as more of them wait."""

import statistics
import time
from collections import Counter, defaultdict

from benchmarks import copies, marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders.processes import has_rows
from benchmarks.contenders.workflows import Open, Tick, Ticks, sagas
from benchmarks.workloads.scale import invoices, payments

_ROUNDS = 10


def late_steps(bench: Bench) -> dict:
    """Milliseconds to answer a message, in five workflows near step 10 and five near step 1,000.

    The two groups take turns. Then the worker is replaced, so that each must be replayed.
    """
    bench.warm_up()
    sizes = {"step_10": 10, "step_1000": max(10, bench.sized(1000))}
    groups = {name: bench.numbers(bench.sized(5)) for name in sizes}
    counts = {n: sizes[name] - _ROUNDS // 2 for name in sizes for n in groups[name]}
    for number, count in counts.items():
        sagas.send_many([Open(number=number), *[Tick(number=number)] * count])
    bench.wait(lambda: not has_rows("messages"), lambda: "the workflows to take their first steps")

    def step(number: str) -> float:
        began, counts[number] = time.perf_counter(), counts[number] + 1
        if (count := sagas.ask(Tick(number=number, wants_count=True), Ticks).count) != counts[
            number
        ]:
            raise WorkNotDone(f"A workflow at step {counts[number]} counted {count}.")
        return (time.perf_counter() - began) * 1000

    times, used = defaultdict(list), Counter()

    def take_turn(name: str, numbers: list[str], rounds: int) -> None:
        cpu = bench.cpu()
        times[name] += map(step, numbers)
        used.update(bench.cpu_since(cpu, name, rounds * len(numbers)))

    for _ in range(_ROUNDS):
        for name, numbers in groups.items():
            take_turn(name, numbers, _ROUNDS)
    bench.stop_workers()
    bench.warm_up()
    for name, numbers in groups.items():
        take_turn(f"cold_{name}", numbers, 1)
    return {name: statistics.median(each) for name, each in times.items()} | used


def among_waiting(bench: Bench) -> dict:
    """Start 2,000 workflows and wake 2,000 from all over the table, so as many wait as before."""
    bench.warm_up()
    woken = copies.some_keys("invoice", bench.sized(2000))
    fresh = bench.numbers(len(woken))
    sagas.send_many(invoices(fresh) + payments(woken))
    cpu = bench.cpu()
    bench.wait_for_marks("paid", len(woken))
    # Counting a million rows takes long enough to distort the rate, so the proof comes after.
    ended = bench.wait(lambda: not has_rows("messages"), lambda: "the last message")
    used = bench.cpu_since(cpu, "backlog", 2 * len(woken))
    bench.finish("paid", woken, finished=len(woken))
    rate = 2 * len(woken) / (ended - min(marks.times("issued").values()))
    return {"backlog": rate, "memory_mb": bench.memory_mb(), **used}
