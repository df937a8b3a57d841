"""python -m benchmarks: measure, save the figures, and redraw the performance page."""

import argparse
import os
import platform
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import page, servers
from benchmarks.measures import TABLES
from benchmarks.plan import ONLY_BY_NAME, SUITES, WORKLOADS, narrowed
from benchmarks.results import Results, this_commit
from benchmarks.runner import DBOS_PYTHON, Case, TrialFailed, drop_kept, run_case
from benchmarks.trial import ROOT

PUBLISHED = ROOT / "benchmarks" / "results.json"
LEAST_REPEATS = 3


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"Only whole suites, at full size and with {LEAST_REPEATS} repeats or more, change "
        "the page. Any other run just prints its figures.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        help=f"suites ({', '.join(SUITES)}) or cases; default: all but the last two",
    )
    parser.add_argument(
        "--repeats", type=int, default=LEAST_REPEATS, help="0 only redraws the page"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies counts and durations")
    parser.add_argument("--results", type=Path, help="save here, and leave the page alone")
    parser.add_argument("--workload", choices=WORKLOADS, help="run only this one")
    parser.add_argument(
        "--headline", action="store_true", help="print the README's table from the saved results"
    )
    options = parser.parse_args(arguments)
    known = [*SUITES, *(case.name for cases in SUITES.values() for case in cases)]
    if unknown := set(options.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}.")
    if options.repeats < 0 or options.scale <= 0:
        parser.error("--repeats cannot be negative, and --scale must be above 0.")
    return options


def may_publish(suite: str, measured: dict[str, list[dict]], options: argparse.Namespace) -> bool:
    """Whether this run of the suite is complete enough to replace the one on the page."""
    if options.results or options.workload or options.scale != 1:
        return False
    return any(table.suite == suite for table in TABLES.values()) and all(
        len(measured.get(case.name, [])) >= (1 if case.once else LEAST_REPEATS)
        for case in SUITES[suite]
    )


def describe_machine() -> str:
    settings = servers.postgresql_settings()
    cpu = next(x for x in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in x)
    memory = psutil.virtual_memory().total / 2**30
    libraries = (f"{name} {version(name)}" for name in ("Celery", "SQLAlchemy", "psycopg"))
    return (
        f"{os.cpu_count()} cores ({cpu.split(': ')[1]}) and {memory:.0f} GiB, with Python "
        f"{platform.python_version()}, {', '.join(libraries)} and PostgreSQL "
        f"{settings.pop('server_version').split()[0]} "
        f"({', '.join(f'{name} {value}' for name, value in settings.items())})"
    )


def can_run(case: Case) -> bool:
    needs = [f"SAGAS_TEST_{server.upper()}" for server in case.missing_servers()]
    if case.contender == "dbos_workflows" and not DBOS_PYTHON.exists():
        needs.append("the environment that `make bench` creates")
    if needs:
        print(f"{case.name}: left out, as it needs {' and '.join(needs)}")
    return not needs


def choose(suite: str, options: argparse.Namespace) -> list[Case]:
    names = set(options.names) or SUITES.keys() - ONLY_BY_NAME
    cases = [case for case in SUITES[suite] if {suite, case.name} & names]
    if options.workload:
        cases = [each for case in cases if (each := narrowed(case, options.workload))]
    return [case for case in cases if can_run(case)]


def measure(cases: list[Case], options: argparse.Namespace) -> dict[str, list[dict]]:
    """Each case's figures, for each repeat. A case that ever fails has none."""
    measured: dict[str, list[dict]] = {case.name: [] for case in cases}
    for repeat in range(options.repeats):
        for case in cases:
            if case.name not in measured or (repeat and case.once):
                continue
            began = time.time()
            try:
                figures = run_case(case, options.scale)
            except TrialFailed as error:
                print(error, flush=True)
                del measured[case.name]
                continue
            measured[case.name].append(figures)
            shown = {k: round(v, 1) if isinstance(v, float) else v for k, v in figures.items()}
            print(f"{case.name} ({time.time() - began:.0f} s): {shown}", flush=True)
    for case in cases:
        drop_kept(case)
    return measured


def print_rows(suite: str, results: Results) -> None:
    for each in (m for table in TABLES.values() if table.suite == suite for m in table.measures):
        if page.judged(results, each):
            print("{:56}{:>18}{:>18}{:>22}  {}".format(*page.row(results, each)))


def run_suite(suite: str, cases: list[Case], options: argparse.Namespace) -> bool:
    """Returns whether every case did its work."""
    commit, machine, began = this_commit(), describe_machine(), time.time()
    measured = measure(cases, options)
    is_published = may_publish(suite, measured, options)
    results = Results(PUBLISHED if is_published else options.results)
    results.record(suite, commit, machine, measured)
    print_rows(suite, results)
    if is_published:
        page.redraw(results, ROOT / "docs")
    outcome = "is on the page" if is_published else "leaves the page as it was"
    print(f"The {suite} suite took {time.time() - began:.0f} s, and {outcome}.", flush=True)
    return len(measured) == len(cases)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.headline:
        print(page.headline(Results(options.results or PUBLISHED)), end="")
        return 0
    if not options.repeats:
        page.redraw(Results(PUBLISHED), ROOT / "docs")
        return 0
    if not servers.url_of("redis"):
        sys.exit("Set SAGAS_TEST_REDIS to the URL of a local server.")
    passed = True
    with servers.own_postgresql():
        for suite in SUITES:
            if cases := choose(suite, options):
                passed &= run_suite(suite, cases, options)
    return 0 if passed else 1


if __name__ == "__main__":
    # PostgreSQL is in a session of its own, so only `main` can stop it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
