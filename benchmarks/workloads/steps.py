"""Processes of five steps. Rates are whole processes a second."""

import time

from benchmarks import marks
from benchmarks.bench import PATIENCE, Bench, WorkNotDone
from benchmarks.contenders.counting import STEPS
from benchmarks.workloads.timing import UNTIMED, timed


def cold(bench: Bench) -> dict:
    return _drain(bench, "cold", "five_tasks", _count(bench))


def warm(bench: Bench) -> dict:
    """The clock runs from the first start, so it includes the sender's time."""
    _warm_up(bench)
    numbers = bench.numbers(bench.sized(_count(bench)))
    cpu, began = bench.cpu(), time.time()
    _begin(bench, "five_tasks", numbers)
    ended = _finish(bench, numbers)
    return _figures(bench, "warm", len(numbers), ended - began, cpu)


def alone(bench: Bench) -> dict:
    """Milliseconds from a start to the result in the caller, for one process at a time."""
    _warm_up(bench)

    def run(number: str) -> str:
        if (steps := bench.contender.begin("five_tasks", number).get(timeout=PATIENCE)) != STEPS:
            raise WorkNotDone(f"The result of {number} counts {steps} steps.")
        return number

    numbers = bench.numbers(UNTIMED + bench.sized(bench.trial.options.get("alone", 50)))
    figures = timed(bench, "alone", numbers, run)
    _finish(bench, numbers)
    return figures


def five_queued(bench: Bench) -> dict:
    """DBOS's nearest thing to calling a task: a child workflow on a queue, which is awaited."""
    return _drain(bench, "five_queued", "five_queued", 100)


def five_rows(bench: Bench) -> dict:
    return _drain(bench, "five_rows", "five_rows", _count(bench), rows=STEPS)


def _count(bench: Bench) -> int:
    return bench.trial.options.get("workflows", 300)


def _warm_up(bench: Bench) -> None:
    if not bench.workers:
        bench.start_workers()
        numbers = bench.numbers(bench.sized(50))
        _begin(bench, "five_tasks", numbers)
        _finish(bench, numbers)
        marks.clear()


def _begin(bench: Bench, process: str, numbers: list[str]) -> None:
    for number in numbers:
        bench.contender.begin(process, number)


def _finish(bench: Bench, numbers: list[str], rows: int = 0) -> float:
    ended = bench.finish("done", numbers, finished=len(numbers), rows=rows * len(numbers))
    if (steps := marks.count("step")) < STEPS * len(numbers):
        raise WorkNotDone(f"{len(numbers)} processes ended after only {steps} steps.")
    return ended


def _drain(bench: Bench, name: str, process: str, count: int, rows: int = 0) -> dict:
    """As in the invoices' drain, the clock starts with the first of the user's code to run."""
    bench.stop_workers()
    numbers = bench.numbers(bench.sized(count))
    _begin(bench, process, numbers)
    bench.start_workers()
    bench.wait(lambda: marks.count("begun") or marks.count("step"), lambda: "the first step")
    cpu = bench.cpu()
    ended = _finish(bench, numbers, rows)
    began = min([*marks.times("begun").values(), *marks.times("step").values()])
    return _figures(bench, name, len(numbers), ended - began, cpu)


def _figures(bench: Bench, name: str, count: int, seconds: float, cpu: dict[str, float]) -> dict:
    figures = {name: count / seconds, **bench.cpu_since(cpu, name, count)}
    if bench.trial.contender == "five_calls":
        figures[f"{name}_by_broker_percent"] = 100 * marks.count("received") / (STEPS * count)
    return figures
