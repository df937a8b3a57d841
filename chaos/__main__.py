"""python -m chaos: run the campaign on each configuration and print the figures."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from chaos import campaign, planted
from chaos.checker import Verdict
from chaos.load import Mix
from chaos.servers import MariaDB, PostgreSQL, RabbitMQ, Redis

CONFIGURATIONS = {
    "postgresql-redis": (PostgreSQL, Redis),
    "postgresql-rabbitmq": (PostgreSQL, RabbitMQ),
    "mariadb-redis": (MariaDB, Redis),
}
_WORK = "Messages", "Timeouts", "Tasks", "Orders", "Workflows", "Cancels", "Inline"
_COLUMNS = *_WORK, "Faults", "Findings"


def main() -> int:
    options = _parser().parse_args()
    # Leave through the `with` blocks, which stop the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    mix = Mix(
        options.seed, options.deposits, rate=options.rate, mischief_every=options.mischief_every
    )
    plan = campaign.Plan(mix, options.faults)
    if options.plant:
        plan = planted.plan(options.plant, options.seed)
    logs = Path(tempfile.mkdtemp(prefix="chaos-logs-"))
    print(f"Seed {options.seed}. Logs are in {logs}")
    names = dict.fromkeys(options.only or CONFIGURATIONS)
    verdicts = {name: _run(name, plan, logs / name) for name in names}
    print("", *table(verdicts, plan.faults), sep="\n")
    return 0 if all(verdict.is_clean for verdict in verdicts.values()) else 1


def table(verdicts: dict[str, Verdict], faults: int) -> Iterator[str]:
    """The figures, as the lines of a Markdown table."""
    rows = {}
    for name, each in verdicts.items():
        title = ", ".join(server.__name__ for server in CONFIGURATIONS[name])
        work = each.messages, each.timeouts, each.tasks, each.orders, each.workflows
        findings = sum(map(len, each.findings.values()))
        rows[title] = [*work, each.cancels, each.inline, faults, findings]
    rows["Total"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    yield f"| Configuration | {' | '.join(_COLUMNS)} |"
    yield "|---|" + "--:|" * len(_COLUMNS)
    for title, figures in rows.items():
        yield f"| {title} | {' | '.join(f'{figure:,}' for figure in figures)} |"


def _parser() -> argparse.ArgumentParser:
    plan = campaign.Plan()
    parser = argparse.ArgumentParser("python -m chaos", description="Sizes are per configuration.")
    parser.add_argument("--only", action="append", choices=CONFIGURATIONS)
    parser.add_argument("--seed", type=int, default=plan.mix.seed)
    parser.add_argument(
        "--deposits", type=int, default=plan.mix.deposits, help="each sets a timeout"
    )
    parser.add_argument("--faults", type=int, default=plan.faults)
    parser.add_argument("--rate", type=float, default=plan.mix.rate, help="new messages a second")
    parser.add_argument(
        "--mischief-every",
        type=int,
        default=3,
        metavar="N",
        help="one handler in N hundred hangs, undoes a savepoint or ends the transaction; 0: none",
    )
    parser.add_argument(
        "--plant", nargs="+", choices=planted.BUGS, help="a short run with these bugs put in"
    )
    return parser


def _run(name: str, plan: campaign.Plan, folder: Path) -> Verdict:
    print(f"\n{name}")
    folder.mkdir()
    started = time.monotonic()
    make_database, make_broker = CONFIGURATIONS[name]
    with make_database() as database, make_broker() as broker:
        verdict = campaign.run(plan, database, broker, folder)
    print(f"{name} took {time.monotonic() - started:.0f} s, and found:")
    for kind, findings in verdict.findings.items():
        print(f"{len(findings):8,} {kind}", *findings[:5], sep="\n           ")
    return verdict


if __name__ == "__main__":
    sys.exit(main())
