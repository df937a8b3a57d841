"""python -m benchmarks: measure, save the figures, and redraw the performance page."""

import argparse
import os
import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import page, servers
from benchmarks.measures import TABLES
from benchmarks.plan import HEADLINE, ONLY_BY_NAME, SUITES, WORKLOADS, narrowed
from benchmarks.released import MissingHistory
from benchmarks.results import Results, this_code
from benchmarks.runner import DBOS_PYTHON, ROOT, Case, TrialFailed, run_case

PUBLISHED = ROOT / "benchmarks" / "results.json"


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"suites ({', '.join(SUITES)}) or cases; default: all but the last two",
    )
    parser.add_argument("--repeats", type=int, default=3, help="0 only redraws the page")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies counts and durations")
    parser.add_argument("--results", type=Path, help="save here, and leave the page alone")
    parser.add_argument("--keep", action="store_true", help="keep the filled databases for reuse")
    parser.add_argument(
        "--headline",
        action="store_true",
        help="run no-op Celery, the release and this code, and leave the page alone",
    )
    parser.add_argument(
        "--workload", choices=WORKLOADS, help="run only this one, and leave the page alone"
    )
    options = parser.parse_args(arguments)
    options.publish = not (options.results or options.headline or options.workload)
    if options.headline and not options.names:
        options.names = HEADLINE
    known = [*SUITES, *(case.name for cases in SUITES.values() for case in cases)]
    if unknown := set(options.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}.")
    if options.scale != 1 and options.publish:
        parser.error("The page describes full-size runs, so --scale needs --results FILE.")
    return options


def describe_machine() -> dict[str, str]:
    if not (servers.url_of("postgresql") and servers.url_of("redis")):
        sys.exit("Set SAGAS_TEST_POSTGRESQL and SAGAS_TEST_REDIS to the URLs of local servers.")
    settings = servers.postgresql_settings()
    cpu = next(x for x in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in x)
    memory = psutil.virtual_memory().total / 2**30
    return {
        "Machine": f"{os.cpu_count()} cores ({cpu.split(': ')[1]}) and {memory:.0f} GiB",
        "PostgreSQL": ", ".join(
            f"{name} {value.split()[0]}" for name, value in settings.items()
        ).removeprefix("server_version "),
        "Python": platform.python_version(),
        "Libraries": ", ".join(
            f"{name} {version(name)}" for name in ("Celery", "SQLAlchemy", "psycopg", "Django")
        ),
    }


def can_run(case: Case) -> bool:
    needs = [f"SAGAS_TEST_{server.upper()}" for server in case.missing_servers()]
    if case.contender == "dbos_workflows" and not DBOS_PYTHON.exists():
        needs.append("the environment that `make bench` creates")
    if needs:
        print(f"{case.name}: left out, as it needs {' and '.join(needs)}")
    return not needs


def measure(case: Case, scale: float, results: Results) -> bool:
    began = time.time()
    try:
        figures = run_case(case, scale)
    except (TrialFailed, MissingHistory) as error:
        print(error, flush=True)
        return False
    results.record(case.name, figures)
    shown = {k: round(v, 1) if isinstance(v, float) else v for k, v in figures.items()}
    print(f"{case.name} ({time.time() - began:.0f} s): {shown}", flush=True)
    return True


def choose(suite: str, options: argparse.Namespace) -> list[Case]:
    names = set(options.names) or SUITES.keys() - ONLY_BY_NAME
    cases = [case for case in SUITES[suite] if {suite, case.name} & names]
    if options.workload:
        cases = [each for case in cases if (each := narrowed(case, options.workload))]
    return [case for case in cases if options.repeats and can_run(case)]


def drop_filled(cases: list[Case], options: argparse.Namespace) -> None:
    for case in cases:
        if case.kept and not options.keep:
            servers.drop_database(case.database, case.kept)


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    results = Results(PUBLISHED if options.publish else options.results, this_code())
    passed = True
    if options.repeats:
        results.machine = describe_machine()
    for suite in SUITES:
        chosen, began = choose(suite, options), time.time()
        # A run that was interrupted may have left one half filled.
        drop_filled(chosen, options)
        for repeat in range(options.repeats):
            for case in chosen:
                if not (repeat and case.once):
                    passed &= measure(case, options.scale, results)
        drop_filled(chosen, options)
        if chosen:
            print(f"The {suite} suite took {time.time() - began:.0f} s.", flush=True)
    for each in (each for measures in TABLES.values() for each in measures):
        if page.judged(results, each) and results.is_new(each.ours.split(".")[0]):
            print("{:44}{:>18}{:>18}{:>8}  {}".format(*page.row(results, each)))
    if options.publish:
        results.save()
        page.redraw(results, ROOT / "docs")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
