"""Install and test the stacks that docs/supported.md lists, each on servers of its own."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from fnmatch import fnmatchcase

from tests.stacks.installing import ROOT, NotInstalled, python_packages
from tests.stacks.matrix import STACKS
from tests.support.servers import SERVERS, variable


def chosen(patterns):
    """Those that any pattern matches, whole or as a part of the name. No pattern means all."""

    def matching(pattern):
        found = [name for name in STACKS if fnmatchcase(name, f"*{pattern.lower()}*")]
        if not found:
            raise LookupError(f'No stack matches "{pattern}". There are: {", ".join(STACKS)}.')
        return [pattern] if pattern in STACKS else found

    return list(dict.fromkeys(name for each in patterns or [""] for name in matching(each)))


def passes(stack, pytest_arguments):
    # With CI set, a test whose server is missing fails rather than being left out.
    env = {k: v for k, v in os.environ.items() if k not in map(variable, SERVERS)} | {"CI": "true"}
    paths = [*python_packages(stack.pip), *filter(None, [env.get("PYTHONPATH")])]
    env |= {"PYTHONPATH": os.pathsep.join(paths), **stack.env}
    with ExitStack() as running:
        for kind, make in stack.servers.items():
            env[variable(kind)] = running.enter_context(make()).url()
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--every-database",
            *stack.tests,
            *pytest_arguments,
        ]
        return subprocess.run(command, cwd=ROOT, env=env).returncode == 0


def main(arguments):
    ours, for_pytest = arguments, []
    if "--" in arguments:
        ours, for_pytest = (
            arguments[: arguments.index("--")],
            arguments[arguments.index("--") + 1 :],
        )
    parser = argparse.ArgumentParser(
        "make stacks ARGS=...", description=__doc__, epilog="What follows -- is given to pytest."
    )
    parser.add_argument("names", nargs="*", help="stacks, or parts of their names; default: all")
    parser.add_argument("--list", action="store_true", help="name the stacks, and run nothing")
    options = parser.parse_args(ours)
    try:
        names = chosen(options.names)
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        print(*names, sep="\n")
        return 0
    results = {}
    for name in names:
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        try:
            verdict = "passed" if passes(STACKS[name], for_pytest) else "FAILED"
        except (NotInstalled, FileNotFoundError, RuntimeError) as error:
            print(error, flush=True)
            verdict = "NOT RUN"
        results[name] = verdict, time.monotonic() - start
    print()
    for name, (verdict, seconds) in results.items():
        print(f"{name:28}{verdict:8}{seconds:5.0f} s")
    return int(any(verdict != "passed" for verdict, _ in results.values()))


if __name__ == "__main__":
    # The servers are in sessions of their own, so only our clean-up stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
