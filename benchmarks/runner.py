"""Runs one case in fresh processes, on a database and queues of its own."""

import json
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import servers
from benchmarks.trial import ROOT, Trial

DBOS_PYTHON = ROOT / ".venv-dbos" / "bin" / "python"
_THIS_RUN = uuid.uuid4().hex[:10]


@dataclass(frozen=True)
class Case:
    name: str
    contender: str
    workloads: list[str]
    options: dict = field(default_factory=dict)
    database: str = "postgresql"
    broker: str = "redis"
    kept: bool = False
    """Its database serves every repeat, because filling it takes long."""
    once: bool = False
    """Not repeated, as it is a series in itself or counts what does not depend on timing."""

    def missing_servers(self) -> list[str]:
        return [server for server in (self.database, self.broker) if not servers.url_of(server)]


class TrialFailed(Exception):
    pass


def _kept_name(case: Case) -> str:
    return f"sagas_bench_{_THIS_RUN}_{case.name}"


def drop_kept(case: Case) -> None:
    if case.kept:
        servers.drop_database(case.database, _kept_name(case))


def _perform(trial: Trial, python: str | Path, name: str) -> None:
    command = [python, "-m", "benchmarks.bench"]
    # In a session of its own, an interrupt reaches it once, and it has time to stop its workers.
    options = {"cwd": ROOT, "env": trial.environment(), "start_new_session": True}
    process = subprocess.Popen(command, **options)
    try:
        if process.wait():
            raise TrialFailed(f"{name} failed, for the reason printed above.")
    finally:
        process.terminate()
        process.wait()


def run_case(case: Case, scale: float = 1.0) -> dict:
    name = _kept_name(case) if case.kept else f"sagas_bench_{uuid.uuid4().hex[:10]}"
    python = DBOS_PYTHON if case.contender == "dbos_workflows" else sys.executable
    with tempfile.TemporaryDirectory(prefix="sagas-bench-") as folder:
        trial = Trial(
            name=name,
            contender=case.contender,
            workloads=case.workloads,
            database_url=servers.ensure_database(case.database, name, Path(folder)),
            broker_url=servers.url_of(case.broker),
            result_backend_url=servers.url_of("redis"),
            folder=folder,
            scale=scale,
            options=case.options,
        )
        try:
            _perform(trial, python, case.name)
            return json.loads(Path(folder, "figures.json").read_text())
        finally:
            # Redis also has the results of chains, whichever the broker is.
            for broker in {case.broker, "redis"}:
                servers.delete_queues(broker, name)
            if not case.kept:
                servers.drop_database(case.database, name)
