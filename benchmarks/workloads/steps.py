"""Backlogs of five-step processes. Rates are whole processes a second."""

from benchmarks import marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders.counting import STEPS


def five_tasks(bench: Bench) -> dict:
    return _drain(bench, "five_tasks", 200)


def five_queued(bench: Bench) -> dict:
    """DBOS's nearest thing to calling a task: a child workflow on a queue, which is awaited."""
    return _drain(bench, "five_queued", 200)


def five_rows(bench: Bench) -> dict:
    """Half as many processes as the case has invoices."""
    return _drain(bench, "five_rows", bench.trial.options.get("invoices", 2000) // 2, STEPS)


def _drain(bench: Bench, process: str, count: int, rows: int = 0) -> dict:
    """As in the invoices' drain, the clock starts with the first of the user's code to run."""
    bench.stop_workers()
    numbers = bench.numbers(bench.sized(count))
    for number in numbers:
        bench.contender.begin(process, number)
    bench.start_workers()
    bench.wait(lambda: marks.count("begun") or marks.count("step"), lambda: "the first step")
    cpu = bench.cpu()
    ended = bench.finish("done", numbers, finished=len(numbers), rows=rows * len(numbers))
    used = bench.cpu_since(cpu, process, len(numbers))
    if (steps := marks.count("step")) < STEPS * len(numbers):
        raise WorkNotDone(f"{len(numbers)} processes ended after only {steps} steps.")
    began = min([*marks.times("begun").values(), *marks.times("step").values()])
    return {process: len(numbers) / (ended - began), **used}
