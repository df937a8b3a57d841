"""python -m chaos: run the campaign on each configuration and print the figures."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from chaos import campaign, planted
from chaos.checker import Verdict
from chaos.servers import MariaDB, PostgreSQL, RabbitMQ, Redis

CONFIGURATIONS = {
    "postgresql-redis": (PostgreSQL, Redis),
    "postgresql-rabbitmq": (PostgreSQL, RabbitMQ),
    "mariadb-redis": (MariaDB, Redis),
}


def main() -> int:
    options = _parser().parse_args()
    # Leave through the `with` blocks, which stop the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    plan = campaign.Plan(options.seed, options.deposits, options.faults, rate=options.rate)
    plan = replace(plan, mischief_every=options.mischief_every)
    if options.plant:
        plan = planted.plan(options.plant, options.seed)
    logs = Path(tempfile.mkdtemp(prefix="chaos-logs-"))
    print(f"Seed {plan.seed}. Logs are in {logs}")
    verdicts = [_run(name, plan, logs / name) for name in options.only or CONFIGURATIONS]
    return 0 if all(verdict.is_clean for verdict in verdicts) else 1


def _parser() -> argparse.ArgumentParser:
    plan = campaign.Plan()
    parser = argparse.ArgumentParser("python -m chaos", description="Sizes are per configuration.")
    parser.add_argument("--only", action="append", choices=CONFIGURATIONS)
    parser.add_argument("--seed", type=int, default=plan.seed)
    parser.add_argument("--deposits", type=int, default=plan.deposits, help="each sets a timeout")
    parser.add_argument("--faults", type=int, default=plan.faults)
    parser.add_argument("--rate", type=float, default=plan.rate, help="new messages a second")
    parser.add_argument(
        "--mischief-every",
        type=int,
        default=3,
        metavar="N",
        help="one handler in N hundred hangs, undoes a savepoint or ends the transaction; 0: none",
    )
    parser.add_argument("--plant", choices=planted.BUGS, help="a short run with this bug put in")
    return parser


def _run(name: str, plan: campaign.Plan, folder: Path) -> Verdict:
    print(f"\n{name}")
    folder.mkdir()
    started = time.monotonic()
    make_database, make_broker = CONFIGURATIONS[name]
    with make_database() as database, make_broker() as broker:
        verdict = campaign.run(plan, database, broker, folder)
    print(
        f"{name}: {verdict.messages:,} messages, {verdict.timeouts:,} timeouts and "
        f"{verdict.tasks:,} tasks through {plan.faults} faults "
        f"in {time.monotonic() - started:.0f} s"
    )
    for kind, findings in verdict.findings.items():
        print(f"{len(findings):8,} {kind}", *findings[:5], sep="\n           ")
    return verdict


if __name__ == "__main__":
    sys.exit(main())
